"""The set-prediction loss of `InstanceHead`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.hdc.heads.instance import InstanceLogits
from hdc_venice.hdc.losses.mask_losses import dice_loss_from_areas, downsample_masks
from hdc_venice.hdc.losses.matcher import solve_assignment

DICE_SMOOTHING = 1e-3  # As a fraction of the image's area.
# The weights of the mask's cross-entropy and of the score's, relative to the Dice loss.
CROSS_ENTROPY_WEIGHT = 2
SCORE_WEIGHT = 0.25


def instance_loss(
    instances: InstanceLogits, label_maps: Tensor, is_box: Tensor | None = None
) -> Tensor:
    """Match each target to a query at the minimum total loss, and return that loss.

    The score of a matched query has the label 1, and that of any other query has the label 0.

    Args:
        label_maps: (B, H, W) instance ids from 1, and 0 on the background. Ids above the number of
            queries are merged into the last instance.
        is_box: (B) True on samples with box annotations, which have no loss.
    """
    batch_size, num_queries, height, width = instances.logits.shape
    instance_ids = torch.arange(1, num_queries + 1, device=label_maps.device)[:, None, None]
    scores = instances.scores
    with torch.autocast(label_maps.device.type, enabled=False):
        gt_masks = (label_maps.clamp(max=num_queries)[:, None] == instance_ids).float()
        gt_masks = downsample_masks(gt_masks, instances.logits).flatten(2)  # (B, targets, pixels)
        logits = instances.logits.flatten(2)
        gt_areas = gt_masks.mean(2, keepdim=True)
        probabilities = logits.sigmoid()
        pixel_weights = gt_masks / (height * width)
        # These are (B, targets, queries).
        cross_entropy = F.softplus(logits).mean(2)[:, None] - pixel_weights @ logits.mT
        intersections = pixel_weights @ probabilities.mT
        total_areas = gt_areas + probabilities.mean(2)[:, None]
        dice = dice_loss_from_areas(intersections, total_areas, DICE_SMOOTHING)
        # softplus(score), added below, is the cross-entropy for the label 0. Subtracting the score
        # of a matched query turns it into that for the label 1.
        costs = dice + CROSS_ENTROPY_WEIGHT * cross_entropy - SCORE_WEIGHT * scores[:, None]
        costs = costs * (gt_areas > 0)
        matched_costs = costs.gather(2, solve_assignment(costs.detach())[..., None])
    losses = matched_costs.sum((1, 2)) + SCORE_WEIGHT * F.softplus(scores).sum(1)
    if is_box is not None:
        losses = losses * ~is_box
    return losses.sum() / batch_size
