"""The losses of the object proposal and object selection heads.

Each cell of the feature map predicts a dense proposal: the mask of the object that it lies on. The
proposals of Q seed cells are refined. A proposal's quality is its predicted IoU with its object.

Shapes: I images, B expressions, G ground-truth objects of an image, Q proposals, K classes, P cells
at stride 16.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.hdc.heads.object_proposal import (
    DenseProposals,
    ObjectProposals,
    compute_box_features,
    compute_proposal_masks,
)
from hdc_venice.hdc.heads.object_selection import ObjectSelection
from hdc_venice.hdc.layers import gather_rows
from hdc_venice.hdc.losses.mask_losses import (
    dice_loss,
    downsample_masks,
    get_supervised_pixels,
    mask_ignored_logits,
)
from hdc_venice.hdc.network import ObjectOutput

NUM_SAMPLED_CELLS = 64  # Per image, for the mask, class and center losses.
MIN_BOX_IOU = 0.4  # A proposal matches a box annotation above this IoU.
# A proposal's selection label rises linearly from 0 to 1 between these IoUs with a target.
NEGATIVE_IOU = 0.2
POSITIVE_IOU = 0.8
MIN_POSITIVE_QUALITY = 0.25  # The quality label of a cell on an object whose mask has an IoU of 0.

MASK_CROSS_ENTROPY_WEIGHT = 4.0
MASK_DICE_WEIGHT = 2
CLASS_WEIGHT = 0.5
CELL_QUALITY_WEIGHT = 2
# A positive cell's quality loss has the weight 1 + this / sqrt(its object's area in cells).
SMALL_OBJECT_QUALITY_WEIGHT = 4
SELECTION_SCORE_WEIGHT = 0.25
SELECTION_CATEGORY_WEIGHT = 0.25

# A cell is assigned to the object with the highest coverage / (area + 1) ** this, so the smaller of
# two overlapping objects is preferred.
SMALL_OBJECT_PRIORITY_EXPONENT = 0.1
# A refined proposal's loss is weighted by its target's area ** this, because tiny objects are hard
# to learn and are rarely referred to.
AREA_WEIGHT_EXPONENT = 0.25
CENTER_SIZE_OFFSET = 0.1  # The center loss is the L1 error / (the object's size + this).
EPSILON = 1e-3

# Indices into the output of `compute_box_features`.
_BOX_CENTER = slice(0, 4, 3)
_BOX_SIZE = -1


class InstanceTargets(NamedTuple):
    """Every object that any expression on an image refers to. Padding has empty masks."""

    masks: Tensor  # (I, G, H, W) the fraction of each pixel at stride 4 that the object covers
    is_box: Tensor  # (I, G) bool
    classes: Tensor  # (I, G)
    image_indices: Tensor  # (B) each expression's image
    is_referred: Tensor  # (B, G) bool: whether each object of its image is the expression's target


class _CellAssignment(NamedTuple):
    coverage: Tensor  # (I, G, P) each object's mask over the cells, scaled to a maximum of 1
    gt_indices: Tensor  # (I, P) each cell's object, where `is_positive`
    is_positive: Tensor  # (I, P) bool
    is_ambiguous: Tensor  # (I, P) bool: in a box or an ignored region, so not surely background


def compute_object_losses(
    output: ObjectOutput,
    targets: InstanceTargets,
    *,
    has_boxes: bool,
    ignored: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return the losses of the dense proposals, of the refined proposals and of the selection.

    Args:
        has_boxes: whether any annotation in the batch is a box.
        ignored: (B, H, W) bool, the pixels that each expression ignores.
    """
    with torch.autocast(targets.masks.device.type, enabled=False):
        if ignored is not None:
            ignored = _merge_ignored_regions(ignored, targets)
        mask_logits = mask_ignored_logits(output.proposals.masks, ignored)
        proposals = output.proposals._replace(masks=mask_logits)
        binary_masks = (mask_logits > 0).float()
        ious = _compute_pairwise_ious(binary_masks, targets)
        assignment = _assign_cells(output.dense_proposals, binary_masks, ious, targets, ignored)
        return {
            "loss_cells": _dense_proposal_loss(output.dense_proposals, targets, assignment),
            "loss_objects": _proposal_loss(proposals, targets, ious, assignment, has_boxes),
            "loss_choice": _selection_loss(output.selection, targets, ious),
        }


def _merge_ignored_regions(ignored: Tensor, targets: InstanceTargets) -> Tensor:
    """(B, H, W) -> (I, H, W) the pixels that any expression ignores and no object covers."""
    ignore_counts = torch.zeros_like(targets.masks[:, 0]).index_add(
        0, targets.image_indices, ignored.float()
    )
    return (ignore_counts > 0) & (targets.masks.amax(1) < 0.5)


def _compute_pairwise_ious(masks: Tensor, targets: InstanceTargets) -> Tensor:
    """Return (I, Q, G) IoUs of (I, Q, H, W) binary `masks` with the targets.

    For a box annotation, a mask is replaced by the product of the rows and columns that it covers.
    """

    def compute_ious(intersections: Tensor, areas: Tensor, gt_areas: Tensor) -> Tensor:
        unions = areas[..., None] + gt_areas[:, None] - intersections
        return intersections / unions.clamp(min=EPSILON)

    columns = masks.amax(2)
    rows = masks.amax(3)
    gt_columns = targets.masks.amax(2)
    gt_rows = targets.masks.amax(3)
    box_ious = compute_ious(
        (columns @ gt_columns.mT) * (rows @ gt_rows.mT),
        columns.sum(2) * rows.sum(2),
        gt_columns.sum(2) * gt_rows.sum(2),
    )
    pixels = masks.flatten(2)
    gt_pixels = targets.masks.flatten(2)
    mask_ious = compute_ious(pixels @ gt_pixels.mT, pixels.sum(2), gt_pixels.sum(2))
    return torch.where(targets.is_box[:, None], box_ious, mask_ious)


def _assign_cells(
    dense_proposals: DenseProposals,
    proposal_masks: Tensor,
    ious: Tensor,
    targets: InstanceTargets,
    ignored: Tensor | None,
) -> _CellAssignment:
    """Assign each cell to the ground-truth object that it lies on.

    Args:
        proposal_masks: (I, Q, H, W) binary.
        ious: (I, Q, G).
        ignored: (I, H, W) bool.
    """
    cell_grid = dense_proposals.quality
    coverage = downsample_masks(targets.masks, cell_grid).flatten(2)
    is_box = targets.is_box[..., None]
    is_ambiguous = (coverage * is_box).amax(1) > 0
    if ignored is not None:
        is_ambiguous |= downsample_masks(ignored.float(), cell_grid).flatten(1) > 0.5
    # Inside a box, the proposal with the highest IoU serves as the pseudo-label.
    best_ious, best_indices = ious.max(1)
    pseudo_masks = gather_rows(downsample_masks(proposal_masks, cell_grid).flatten(2), best_indices)
    is_matched = best_ious[..., None] > MIN_BOX_IOU
    coverage = torch.where(is_box, coverage * pseudo_masks * is_matched, coverage)
    # Rescale, so that an object smaller than a cell still has a positive cell.
    coverage = coverage / coverage.amax(2, keepdim=True).clamp(min=EPSILON)
    size_penalties = (coverage.sum(2, keepdim=True) + 1) ** SMALL_OBJECT_PRIORITY_EXPONENT
    priorities, gt_indices = ((coverage > 0.5) * coverage / size_penalties).max(1)
    return _CellAssignment(coverage, gt_indices, priorities > 0, is_ambiguous)


def _dense_proposal_loss(
    dense_proposals: DenseProposals, targets: InstanceTargets, assignment: _CellAssignment
) -> Tensor:
    """Return the quality loss of all cells, plus the mask, class and center losses of a random
    sample of the positive cells. Ambiguous cells that are not positive have no loss."""
    coverage = assignment.coverage
    is_positive = assignment.is_positive
    gt_areas = coverage.sum(2).gather(1, assignment.gt_indices).clamp(min=1)
    with torch.no_grad():
        masks = (compute_proposal_masks(dense_proposals.kernels, dense_proposals.keys) > 0).float()
        intersections = (masks @ coverage.mT).gather(2, assignment.gt_indices[..., None])[..., 0]
        unions = masks.sum(2) + gt_areas - intersections
        ious = is_positive * intersections / unions.clamp(min=1)
        # Small objects have few cells, so each of those gets a higher weight.
        sampling_weights = is_positive * gt_areas**-0.5
        # The offset keeps the distribution valid for an image without positive cells.
        cell_indices = torch.multinomial(
            sampling_weights + 1e-9, NUM_SAMPLED_CELLS, replacement=True
        )
    quality_weights = torch.where(
        is_positive,
        1 + SMALL_OBJECT_QUALITY_WEIGHT * sampling_weights,
        (~assignment.is_ambiguous).float(),
    )
    quality_labels = is_positive * (MIN_POSITIVE_QUALITY + (1 - MIN_POSITIVE_QUALITY) * ious)
    quality_loss = F.binary_cross_entropy_with_logits(
        dense_proposals.quality.flatten(1), quality_labels, quality_weights
    )

    kernels = gather_rows(dense_proposals.kernels, cell_indices)
    mask_logits = compute_proposal_masks(kernels, dense_proposals.keys)
    gt_indices = assignment.gt_indices.gather(1, cell_indices)
    mask_losses = _mask_loss(mask_logits, gather_rows(coverage, gt_indices))
    class_losses = _class_loss(
        gather_rows(dense_proposals.classes, cell_indices), targets.classes.gather(1, gt_indices)
    )
    losses = mask_losses + class_losses
    gt_boxes = compute_box_features(coverage.unflatten(2, dense_proposals.quality.shape[1:]))
    gt_boxes = gather_rows(gt_boxes, gt_indices)
    centers = gather_rows(dense_proposals.centers, cell_indices)
    center_errors = (centers - gt_boxes[..., _BOX_CENTER]).abs().sum(2)
    losses = losses + center_errors / (gt_boxes[..., _BOX_SIZE] + CENTER_SIZE_OFFSET)
    sample_weights = is_positive.gather(1, cell_indices)
    return CELL_QUALITY_WEIGHT * quality_loss + _weighted_mean(losses, sample_weights)


def _proposal_loss(
    proposals: ObjectProposals,
    targets: InstanceTargets,
    ious: Tensor,
    assignment: _CellAssignment,
    has_boxes: bool,
) -> Tensor:
    """Return the quality, mask and class losses of the refined proposals.

    A proposal's target is the object at its seed cell, or else the box with the highest IoU.
    """
    box_ious, box_indices = (ious * targets.is_box[:, None]).max(2)
    has_positive_seed = assignment.is_positive.gather(1, proposals.seeds)
    seed_gt_indices = assignment.gt_indices.gather(1, proposals.seeds)
    gt_indices = torch.where(has_positive_seed, seed_gt_indices, box_indices)
    image_indices = torch.arange(len(gt_indices), device=gt_indices.device)[:, None]
    gt_masks = targets.masks[image_indices, gt_indices]
    is_supervised = None
    if has_boxes:
        is_box = targets.is_box.gather(1, gt_indices)
        is_supervised = get_supervised_pixels(proposals.masks, gt_masks, is_box).flatten(2)
    losses = _mask_loss(proposals.masks.flatten(2), gt_masks.flatten(2), is_supervised)
    losses = losses + _class_loss(proposals.classes, targets.classes.gather(1, gt_indices))
    quality_loss = F.binary_cross_entropy_with_logits(proposals.quality, ious.amax(2))
    # Proposals that match the same object share its weight.
    is_matched = has_positive_seed | (box_ious > MIN_BOX_IOU)
    has_same_target = gt_indices[..., None] == gt_indices[:, None]
    duplicate_counts = (has_same_target & is_matched[:, None]).sum(2)
    area_weights = gt_masks.sum((2, 3)) ** AREA_WEIGHT_EXPONENT
    weights = is_matched * area_weights / duplicate_counts.clamp(min=1)
    return quality_loss + _weighted_mean(losses, weights)


def _selection_loss(selection: ObjectSelection, targets: InstanceTargets, ious: Tensor) -> Tensor:
    """Return the sum of the score, ranking, multi-target and category losses."""
    target_ious = (ious[targets.image_indices] * targets.is_referred[:, None]).amax(2)
    labels = ((target_ious - NEGATIVE_IOU) / (POSITIVE_IOU - NEGATIVE_IOU)).clamp(0, 1)
    score_losses = _binary_cross_entropy(selection.scores, labels).sum(1)
    # The ranking loss moves the highest score onto a positive proposal.
    max_labels = labels.amax(1)
    expected_labels = (selection.scores.softmax(1) * labels).sum(1) / max_labels.clamp(min=EPSILON)
    ranking_loss = _weighted_mean(-(expected_labels + 1e-4).log(), max_labels)
    target_counts = targets.is_referred.sum(1)
    category_counts = torch.zeros_like(selection.category_logits).scatter_add(
        1, targets.classes[targets.image_indices], targets.is_referred.float()
    )
    multi_target_losses = _binary_cross_entropy(selection.multi_target_logits, target_counts > 1)
    category_losses = _binary_cross_entropy(selection.category_logits, category_counts > 0)
    return (
        SELECTION_SCORE_WEIGHT * score_losses.mean()
        + ranking_loss
        + _weighted_mean(
            multi_target_losses + SELECTION_CATEGORY_WEIGHT * category_losses.sum(1),
            target_counts > 0,
        )
    )


def _binary_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, labels.float(), weights, reduction="none")


def _mask_loss(logits: Tensor, gt_masks: Tensor, is_supervised: Tensor | None = None) -> Tensor:
    """(..., pixels) -> (...) cross-entropy plus Dice."""
    cross_entropy = _binary_cross_entropy(logits, gt_masks, is_supervised).mean(-1)
    weighted_cross_entropy = MASK_CROSS_ENTROPY_WEIGHT * cross_entropy
    return weighted_cross_entropy + MASK_DICE_WEIGHT * dice_loss(logits, gt_masks, is_supervised)


def _class_loss(logits: Tensor, class_ids: Tensor) -> Tensor:
    """Return the (I, Q) weighted cross-entropy of (I, Q, K) `logits` and (I, Q) `class_ids`."""
    losses = F.cross_entropy(logits.float().flatten(0, 1), class_ids.flatten(), reduction="none")
    return CLASS_WEIGHT * losses.view_as(class_ids)


def _weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    return (losses * weights).sum() / weights.sum().clamp(min=1)
