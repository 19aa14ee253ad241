"""Partitioning a mask among the queries that predict its objects.

A query is one of the model's object predictions, with its own mask logits and score.
"""

import cv2
import numpy as np

from hdc_venice.postprocessing.cleaning import select_large_components
from hdc_venice.utils.components import label_mask_components

DUPLICATE_IOU = 0.4  # Two queries with a higher IoU predict one object.
# A query owns the foreground pixels where its logit is the highest. It is kept if it owns more than
# this fraction of its own mask.
MIN_OWNED_FRACTION = 0.5
# `_penalize_fragments` clips a query's logits to `MAX_LOGIT`. It then subtracts `DISTANCE_PENALTY`
# per pixel of distance from the query's large components, beyond `FREE_DISTANCE`.
MAX_LOGIT = 30.0
DISTANCE_PENALTY = 4 * MAX_LOGIT  # Large enough that distance outweighs any logit.
FREE_DISTANCE = 1.5  # Adjacent pixels get no penalty, so shared edges interpolate smoothly.


def resize_logits(logits: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize (h, w) float32 `logits` bilinearly to the height and width `size`."""
    # Resize the transpose, so that the result is column-major, as run-length encoding reads it.
    return cv2.resize(np.ascontiguousarray(logits.T), size, interpolation=cv2.INTER_LINEAR).T


def partition_mask(
    mask: np.ndarray, mask_logits: np.ndarray, query_logits: np.ndarray, scores: np.ndarray
) -> dict[int, np.ndarray]:
    """Assign each pixel of `mask` to one query.

    Args:
        mask: (H, W) bool.
        mask_logits: the logits that `mask` was thresholded from, at any size.
        query_logits: (Q, h, w) each query's mask.
        scores: (Q) each query's score.

    Returns:
        The non-empty (H, W) bool masks by query index, in descending order of score.
    """
    if len(scores) == 0 or not mask.any():
        return {}
    coarse_mask = resize_logits(mask_logits, query_logits.shape[1:]) > 0
    query_indices = _select_distinct_queries(coarse_mask, query_logits, scores)
    if len(query_indices) == 1:
        return {query_indices[0]: mask.copy()}
    affinities = _penalize_fragments(coarse_mask, query_logits[query_indices])
    pixel_labels = np.argmax([resize_logits(x, mask.shape)[mask] for x in affinities], 0)
    masks = {}
    for label in np.flatnonzero(np.bincount(pixel_labels)):
        instance_mask = np.zeros(mask.shape, bool)
        instance_mask[mask] = pixel_labels == label
        masks[query_indices[label]] = instance_mask
    return masks


def _select_distinct_queries(
    mask: np.ndarray, query_logits: np.ndarray, scores: np.ndarray
) -> list[int]:
    """Select at least one query, and at most one for each object, in descending order of score.

    A query is judged by the pixels where its logit is the highest. So it is kept even if the mask
    of a touching object with a higher score extends over it.
    """
    query_masks = query_logits > 0
    areas = query_masks.sum((1, 2))
    is_inside = (query_masks & mask).sum((1, 2)) > MIN_OWNED_FRACTION * areas
    order = np.argsort(-scores, kind="stable")
    indices: list[int] = []
    for index in order[is_inside[order]].tolist():
        intersections = (query_masks[indices] & query_masks[index]).sum((1, 2))
        if (intersections <= DUPLICATE_IOU * (areas[indices] + areas[index] - intersections)).all():
            indices.append(index)
    while len(indices) > 1:
        owners = query_logits[indices].argmax(0)[mask & query_masks[indices].any(0)]
        owned_fractions = np.bincount(owners, minlength=len(indices)) / areas[indices]
        if owned_fractions.min() > MIN_OWNED_FRACTION:
            break
        del indices[owned_fractions.argmin()]
    return indices or [int(order[0])]


def _penalize_fragments(mask: np.ndarray, query_logits: np.ndarray) -> np.ndarray:
    """Return (Q, h, w) logits whose argmax gives a query's small fragments to the nearest object.

    A fragment inside another object would otherwise extend the query's bounding box.
    """
    owners = query_logits.argmax(0)
    affinities = query_logits.clip(-MAX_LOGIT, MAX_LOGIT)
    for index, affinity in enumerate(affinities):
        owned_mask = mask & (owners == index)
        core = select_large_components(label_mask_components(owned_mask), owned_mask)
        distances = cv2.distanceTransform((~core).astype(np.uint8), cv2.DIST_L2, 3)
        affinity -= DISTANCE_PENALTY * np.maximum(distances - FREE_DISTANCE, 0)
    return affinities
