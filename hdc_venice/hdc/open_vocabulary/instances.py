"""Splitting a mask into instances, and selecting among instances by their geometry.

Everything but `compute_instance_logits` can be exported. As an exported graph has static shapes,
a stack of instances may include empty masks as padding, which never affect a result.

An anchor is the mask of the object that a position refers to, as in "next to the sofa".
"""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor

MAX_INSTANCES = 32  # The limit for each noun phrase of an expression.
MIN_OBJECT_PRECISION = 0.6  # The fraction of an object proposal that must lie in the mask.
# A proposal needs a higher estimated IoU than this to split a connected component.
MIN_OBJECT_QUALITY = 0.4
# A fragment below this fraction of the largest instance's area is not an instance.
MIN_RELATIVE_AREA = 0.08
MAX_OVERLAP = 0.5  # A mask is a duplicate, or excluded, if more than this fraction is covered.
SORT_KEY_RESOLUTION = 1e-5  # Keys are rounded to this, so that rounding errors do not break ties.


class _SortKey(NamedTuple):
    """The weights of an instance's measurements. The lowest weighted sum ranks first."""

    x: float = 0
    y: float = 0
    size: float = 0
    middle_distance: float = 0
    anchor_distance: float = 0


_SORT_KEYS = {
    "left": _SortKey(x=1),
    "right": _SortKey(x=-1),
    "top": _SortKey(y=1),
    "bottom": _SortKey(y=-1),
    "front": _SortKey(y=-1, size=-2),
    "back": _SortKey(y=1, size=2),
    "large": _SortKey(size=-1),
    "small": _SortKey(size=1),
    "middle": _SortKey(middle_distance=1),
    "near": _SortKey(anchor_distance=1),
}


def drop_padding(values: Tensor, is_valid: Tensor) -> Tensor:
    """Return the valid rows of `values`, to save time. An export keeps all rows."""
    return values if torch.compiler.is_exporting() else values[is_valid]


def filter_instances(instances: Tensor, is_kept: Tensor) -> Tensor:
    """Return the (N, H, W) bool `instances` for which `is_kept`. An export empties the others."""
    return drop_padding(instances & is_kept[:, None, None], is_kept)


def pad_instances(instances: Tensor, count: int) -> Tensor:
    """(N, H, W) bool -> (count, H, W), by appending empty masks."""
    return F.pad(instances, (0, 0, 0, 0, 0, count - len(instances)))


def find_nonempty(masks: Tensor) -> Tensor:
    """(N, H, W) bool -> (N) bool."""
    return masks.flatten(1).any(1)


def find_covered(masks: Tensor, region: Tensor) -> Tensor:
    """(N, H, W) and (H, W) bool -> (N) bool: the masks that lie mostly in `region`."""
    return (masks & region).sum((1, 2)) > MAX_OVERLAP * masks.sum((1, 2))


def suppress_duplicates(masks: Tensor, scores: Tensor, is_valid: Tensor) -> Tensor:
    """Return (Q) bool: the valid (Q, H, W) `masks` that those with higher scores do not cover."""
    is_valid = is_valid & find_nonempty(masks)
    order = scores.argsort(descending=True)
    order = drop_padding(order, is_valid[order])
    if len(order) <= 1:
        return is_valid
    sorted_masks = masks[order]
    max_overlaps = (MAX_OVERLAP * sorted_masks.sum((1, 2))).long().masked_fill(~is_valid[order], -1)
    occupied = masks.new_zeros(masks.shape[1:])
    is_kept = []
    for mask, max_overlap in zip(sorted_masks, max_overlaps, strict=True):
        is_kept.append((mask & occupied).sum() <= max_overlap)
        occupied = occupied | (mask & is_kept[-1])
    return is_valid.scatter(0, order, torch.stack(is_kept))


def partition_objects(logits: Tensor, scores: Tensor) -> Tensor:
    """Return (N, H, W) bool: the distinct objects, which partition the union of the proposals.

    Args:
        logits, scores: (Q, H, W) and (Q), of the proposals.
    """
    masks = logits > 0
    is_distinct = suppress_duplicates(masks, scores, find_nonempty(masks))
    owners = logits.masked_fill(~is_distinct[:, None, None], -torch.inf).max(0).indices
    indices = torch.arange(len(logits), device=logits.device)
    instances = (owners == indices[:, None, None]) & masks.any(0)
    return drop_padding(instances, find_nonempty(instances))


def split_instances(components: Tensor, object_logits: Tensor, object_quality: Tensor) -> Tensor:
    """Return the (N, H, W) bool instances of a mask, in descending order of area.

    An instance is a connected component, unless object proposals cover most of that component.
    Then each of its pixels joins the proposal with the highest logit.

    Args:
        components: (H, W) the mask's labels from `connected_components`.
        object_logits: (Q, H, W) the masks of the proposals.
        object_quality: (Q) the logits of their estimated IoUs.
    """
    mask = components > 0
    objects = object_logits > 0
    precision = (objects & mask).sum((1, 2)) / objects.sum((1, 2)).clamp(min=1)
    is_valid = (precision > MIN_OBJECT_PRECISION) & (object_quality.sigmoid() > MIN_OBJECT_QUALITY)
    is_valid = suppress_duplicates(objects, object_quality, is_valid)
    best = object_logits.masked_fill(~is_valid[:, None, None], -torch.inf).max(0)
    first_object_label = mask.numel() + 1
    num_labels = first_object_label + len(objects)
    component_areas = _sum_per_label(components, mask, num_labels)
    covered_areas = _sum_per_label(components, best.values > 0, num_labels)
    is_split = (2 * covered_areas > component_areas)[components] & mask
    labels = torch.where(is_split, first_object_label + best.indices, components)
    areas = _sum_per_label(labels, mask, num_labels)
    # Equal areas are ordered by position, as an export has other label values.
    pixel_indices = torch.arange(mask.numel(), device=mask.device).view_as(mask)
    index_sums = _sum_per_label(labels, mask * pixel_indices, num_labels)
    largest = (areas * mask.numel() ** 2 - index_sums).topk(min(MAX_INSTANCES, num_labels)).indices
    is_large = areas[largest] > MIN_RELATIVE_AREA * areas.max()
    return filter_instances(labels == largest[:, None, None], is_large)


def rank_instances(
    instances: Tensor, directions: Iterable[str], anchor: Tensor | None = None
) -> Tensor:
    """Return the (N) ranks of (N, H, W) bool `instances` along `directions`. Padding ranks last.

    Args:
        anchor: (H, W) bool, which the direction "near" requires.
    """
    is_valid = find_nonempty(instances)
    centers = _compute_centers(instances)
    middle = centers.sum(0) / is_valid.sum().clamp(min=1)  # The center of padding is 0.
    anchor_center = middle if anchor is None else _compute_centers(anchor[None])
    measurements = [
        *centers.unbind(1),
        instances.float().mean((1, 2)).sqrt(),
        (centers - middle).norm(dim=1),
        (centers - anchor_center).norm(dim=1),
    ]
    weights = centers.new_tensor([_SORT_KEYS[direction] for direction in directions]).sum(0)
    keys = (torch.stack(measurements, 1) @ weights / SORT_KEY_RESOLUTION).round()
    keys = keys.masked_fill(~is_valid, torch.inf)
    indices = torch.arange(len(keys), device=keys.device)
    is_earlier_tie = (keys == keys[:, None]) & (indices < indices[:, None])
    return ((keys < keys[:, None]) | is_earlier_tie).sum(1)


def find_on_side(instances: Tensor, side: str, anchor: Tensor) -> Tensor:
    """Return (N) bool: the (N, H, W) `instances` whose center is on `side` of that of `anchor`."""
    offsets = _compute_centers(instances) - _compute_centers(anchor[None])
    return offsets @ offsets.new_tensor([_SORT_KEYS[side].x, _SORT_KEYS[side].y]) < 0


def compute_instance_logits(instances: Tensor) -> Tensor:
    """(N, H, W) bool -> (N, H, W) logits whose argmax over N is the nearest instance."""
    logits = torch.empty(instances.shape)
    for index, background in enumerate((~instances).byte().cpu().numpy()):
        logits[index] = 0.5 - torch.from_numpy(cv2.distanceTransform(background, cv2.DIST_L2, 3))
    return logits.to(instances.device)


def dilate_mask(mask: Tensor, radius: int) -> Tensor:
    return F.max_pool2d(mask[None].float(), 2 * radius + 1, 1, radius).squeeze(0) > 0


def _sum_per_label(labels: Tensor, weights: Tensor, num_labels: int) -> Tensor:
    """Return (num_labels) the sum of the bool or integer `weights` for each of `labels`."""
    return labels.new_zeros(num_labels).scatter_add(0, labels.flatten(), weights.flatten().long())


def _compute_centers(masks: Tensor) -> Tensor:
    """(N, H, W) bool -> (N, 2) x and y, from 0 to 1."""
    profiles = [F.normalize(masks.sum(dim).float(), p=1, dim=1) for dim in (1, 2)]
    return torch.stack([x @ torch.linspace(0, 1, x.shape[1], device=x.device) for x in profiles], 1)
