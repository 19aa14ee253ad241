"""Candidates for a host that detects Q objects in an image, and selects some of them.

The host is the model whose candidate masks the Venice re-ranker chooses among.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.venice.candidates import THRESHOLD_STEP, Candidates, compute_ious_from_areas

DUPLICATE_IOU = 0.6  # Two masks with a higher IoU count as one object.
DUPLICATE_PENALTY = 1e3  # Subtracted from a duplicate's score, so that it ranks last.
NO_TARGET_INDEX = 1  # The index of the no-target candidate.
SINGLE_OBJECT_NAMES = ("the likeliest object", "the second object", "the third object")
UNION_NAMES = ("the two likeliest objects", "the three likeliest objects")


class FoundObjects(NamedTuple):
    """A host's Q objects and its prediction, for B samples."""

    answer: Tensor  # (B, H, W) logits of the host's predicted mask
    no_target: Tensor  # (B) the no-target logit
    masks: Tensor  # (B, Q, H, W) logits of each object's mask
    scores: Tensor  # (B, Q) the logit that the expression refers to each object
    chosen: Tensor  # (B, Q) bool, True on the objects in the predicted mask
    likeliest: Tensor  # (B, 3) object indices, from `rank_distinct_objects`
    traits: Tensor  # (B, Q, C) any features of each object
    sentence: Tensor  # (B, S) any features of the expression


def from_objects(objects: FoundObjects, outlines: Mapping[str, Tensor] | None = None) -> Candidates:
    """Build candidates from a host's objects.

    In order, they are: the predicted mask, "no target", a wider and a narrower mask, the
    `outlines`, each of the three top objects alone, and the unions of the top two and top three.

    Args:
        outlines: further (B, H, W) logits of the selected objects, by candidate name.
    """
    top_indices = objects.likeliest
    device = top_indices.device
    default_logits = objects.answer.float()
    # These candidates all consist of the objects that the host selected.
    default_variants = {
        "the whole mask": default_logits,
        "no target": default_logits,
        "a wider mask": default_logits + THRESHOLD_STEP,
        "a narrower mask": default_logits - THRESHOLD_STEP,
        **(outlines or {}),
    }
    names = (*default_variants, *SINGLE_OBJECT_NAMES, *UNION_NAMES)
    sample_indices = torch.arange(top_indices.shape[0], device=device)[:, None]
    top_logits = objects.masks[sample_indices, top_indices].float()
    union_logits = [top_logits[:, :count].amax(1) for count in (2, 3)]
    logits = torch.stack([*default_variants.values(), *top_logits.unbind(1), *union_logits], 1)

    top_one_hot = F.one_hot(top_indices, objects.scores.shape[1])
    default_membership = objects.chosen[:, None].expand(-1, len(default_variants), -1)
    union_membership = top_one_hot.cumsum(1)[:, 1:] > 0
    membership = torch.cat([default_membership, top_one_hot > 0, union_membership], 1)  # (B, N, Q)

    min_member_scores = torch.where(membership, objects.scores[:, None], torch.inf).amin(2)
    is_no_target = torch.arange(len(names), device=device) == NO_TARGET_INDEX
    is_no_target = is_no_target.expand_as(min_member_scores)
    no_target_probabilities = objects.no_target.sigmoid()[:, None]
    mask_scores = (1 - no_target_probabilities) * min_member_scores.sigmoid()
    return Candidates(
        logits,
        torch.where(is_no_target, no_target_probabilities, mask_scores),
        _build_embeddings(objects, membership, min_member_scores),
        no_target=is_no_target,
        default=objects.no_target > 0,  # 0, or `NO_TARGET_INDEX`.
        objects=membership,
        names=names,
    )


def _build_embeddings(
    objects: FoundObjects, membership: Tensor, min_member_scores: Tensor
) -> Tensor:
    """Return (B, N, D): score statistics, the member objects' mean features, and the expression's.

    Args:
        membership: (B, N, Q) bool, the objects of each candidate.
        min_member_scores: (B, N) the lowest score among them.
    """
    scores = objects.scores[:, None]
    max_excluded_scores = torch.where(membership, scores.amin(2, keepdim=True), scores).amax(2)
    statistics = [
        objects.no_target[:, None].expand_as(min_member_scores),
        membership.sum(2).log(),
        min_member_scores,
        max_excluded_scores,
    ]
    with torch.autocast(membership.device.type, enabled=False):
        probabilities = objects.scores.softmax(1)[..., None]
        object_features = torch.cat([probabilities, objects.traits.float()], 2)
        mean_features = membership / membership.sum(2, keepdim=True) @ object_features
    expression_features = objects.sentence[:, None].expand(-1, membership.shape[1], -1)
    return torch.cat([torch.stack(statistics, 2), mean_features, expression_features], 2)


def rank_distinct_objects(masks: Tensor, scores: Tensor) -> Tensor:
    """Rank objects by score. Duplicates of an object with a higher score rank last.

    Args:
        masks: (B, Q, H, W) logits.
        scores: (B, Q).

    Returns:
        (B, 3) indices of the top objects. If Q < 3, the last index repeats.
    """
    binary_masks = (masks[..., ::2, ::2] > 0).flatten(2).float()
    with torch.autocast(binary_masks.device.type, enabled=False):
        intersections = binary_masks @ binary_masks.mT
        areas = binary_masks.sum(2)
    ious = compute_ious_from_areas(intersections, areas[:, None], areas[..., None])
    is_duplicate = ((ious > DUPLICATE_IOU) & (scores[:, None] > scores[..., None])).any(2)
    num_objects = scores.shape[1]
    num_ranks = len(SINGLE_OBJECT_NAMES)
    ranking = (scores - DUPLICATE_PENALTY * is_duplicate).topk(min(num_objects, num_ranks)).indices
    return ranking[:, torch.arange(num_ranks, device=ranking.device).clamp(max=num_objects - 1)]
