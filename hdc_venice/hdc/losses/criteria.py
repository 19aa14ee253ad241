"""The training criterion of each network.

All share the mask, count and existence losses (equations 10 to 12 of the HDC paper). Existence is
the prediction of whether an expression has a target.

Shapes: B expressions, I images, G ground-truth objects of an image, K categories.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.hdc.layers import resize_bilinear
from hdc_venice.hdc.losses.instance_losses import instance_loss
from hdc_venice.hdc.losses.mask_losses import (
    dice_loss,
    downsample_masks,
    get_supervised_pixels,
    mask_ignored_logits,
)
from hdc_venice.hdc.losses.object_losses import InstanceTargets, compute_object_losses
from hdc_venice.hdc.network import Output, to_log_odds

# If `LossWeights.dice` is 0, samples with box annotations still get a Dice loss, whose weight is
# this multiple of `LossWeights.mask`.
BOX_DICE_WEIGHT = 0.25


class Targets(NamedTuple):
    masks: Tensor  # (B, H, W) 0 on the background. On a target, 1 or its instance id.
    counts: Tensor  # (B, K) the number of targets in each category
    no_target: Tensor  # (B) bool
    is_box: Tensor | None = None  # (B) whether the mask is a bounding box. None without boxes.
    objects: InstanceTargets | None = None  # Each image's objects, for `ObjectCriterion`.
    ignored: Tensor | None = None  # (B, H, W) bool: background pixels that have no loss


@dataclass(frozen=True)
class LossWeights:
    mask: float
    count: float
    existence: float
    mask_classes: Sequence[float]  # For the background and the target.
    existence_classes: Sequence[float]  # For "a target exists" and "no target".
    instances: float = 0.0
    dice: float = 0.0


class Criterion(nn.Module, ABC):
    """Computes the mask, count and existence losses. A subclass adds those of its heads.

    Args:
        count_weights: one for each of the K categories.
        deep_supervision: also apply the mask loss to each level's mask (HDC paper, table 6).
    """

    count_weights: Tensor

    def __init__(
        self, *, weights: LossWeights, count_weights: Sequence[float], deep_supervision: bool
    ) -> None:
        super().__init__()
        self.weights = weights
        self.deep_supervision = deep_supervision
        self.register_buffer("count_weights", torch.tensor(count_weights), persistent=False)

    @abstractmethod
    def get_supervised_mask(self, output: Output) -> Tensor:
        """Return the (B, 2, H, W) logits to which `loss_mask` applies."""

    @abstractmethod
    def compute_head_losses(self, output: Output, targets: Targets) -> dict[str, Tensor]:
        """Return the weighted losses of the architecture's additional heads."""

    def forward(
        self, output: Output, targets: Targets, positive_fractions: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the weighted losses by name.

        Args:
            positive_fractions: (2) the fractions of target pixels and of no-target samples in the
                whole batch, if this is a micro-batch or one rank's shard. The mean of their losses
                then equals the loss of the whole batch.
        """
        gt_masks = targets.masks.bool().float()
        no_target = targets.no_target.float()
        if positive_fractions is None:
            pixel_fraction = gt_masks.mean()
            no_target_fraction = no_target.mean()
        else:
            pixel_fraction, no_target_fraction = positive_fractions
        if targets.objects is not None:
            gt_masks = _compute_target_coverage(targets.objects)

        def supervise_mask(two_class_logits: Tensor) -> Tensor:
            logits = to_log_odds(two_class_logits)
            return self.compute_mask_loss(logits, gt_masks, targets, pixel_fraction)

        losses = {"loss_mask": supervise_mask(self.get_supervised_mask(output))}
        losses |= self.compute_head_losses(output, targets)
        if self.deep_supervision:
            level_losses = [supervise_mask(mask) for mask in output.level_masks]
            losses["loss_levels"] = torch.stack(level_losses).mean()
        if len(self.count_weights):
            count_errors = F.smooth_l1_loss(output.counts, targets.counts, reduction="none")
            losses["loss_count"] = self.weights.count * (self.count_weights * count_errors).mean()
        losses["loss_existence"] = self.weights.existence * _weighted_cross_entropy(
            to_log_odds(output.no_target_logits),
            no_target,
            self.weights.existence_classes,
            no_target_fraction,
        )
        return losses

    def compute_mask_loss(
        self, logits: Tensor, gt_masks: Tensor, targets: Targets, pixel_fraction: Tensor
    ) -> Tensor:
        """Return the weighted loss of (B, h, w) `logits` against (B, H, W) `gt_masks`."""
        if targets.objects is None:
            logits = resize_bilinear(logits[:, None], gt_masks.shape[1:])[:, 0]
        else:  # `gt_masks` is soft here. Downsampling it is cheaper than upsampling `logits`.
            gt_masks = downsample_masks(gt_masks, logits)
        logits = mask_ignored_logits(logits, targets.ignored)
        is_supervised = None
        if targets.is_box is not None:
            is_supervised = get_supervised_pixels(logits, gt_masks, targets.is_box)
        cross_entropy = self.weights.mask * _weighted_cross_entropy(
            logits, gt_masks, self.weights.mask_classes, pixel_fraction, is_supervised
        )
        dice_weights: Tensor | float = self.weights.dice
        if not self.weights.dice:
            if targets.is_box is None:
                return cross_entropy
            # A box has few supervised foreground pixels, and only Dice gives them enough weight.
            dice_weights = self.weights.mask * BOX_DICE_WEIGHT * targets.is_box
        if is_supervised is not None:
            is_supervised = is_supervised.flatten(1)
        dice = dice_loss(logits.flatten(1), gt_masks.flatten(1), is_supervised)
        return cross_entropy + (dice_weights * dice * ~targets.no_target).mean()


class DenseCriterion(Criterion):
    """The criterion of `DenseNetwork`."""

    def get_supervised_mask(self, output: Output) -> Tensor:
        return output.aggregated[-1]

    def compute_head_losses(self, output: Output, targets: Targets) -> dict[str, Tensor]:
        num_queries = output.instances.scores.shape[1]
        if num_queries == 0:
            return {}
        logits = mask_ignored_logits(output.instances.logits, targets.ignored)
        loss = instance_loss(
            output.instances._replace(logits=logits), targets.masks, targets.is_box
        )
        return {"loss_instances": self.weights.instances * loss}


class ObjectCriterion(Criterion):
    """The criterion of `ObjectNetwork`."""

    def get_supervised_mask(self, output: Output) -> Tensor:
        # Supervise the semantic decoder's mask. The last item of `aggregated` is the union of the
        # selected objects, which is not differentiable.
        return output.aggregated[len(output.level_masks) - 1]

    def compute_head_losses(self, output: Output, targets: Targets) -> dict[str, Tensor]:
        if not output.objects or targets.objects is None:
            raise ValueError("ObjectCriterion requires `output.objects` and `targets.objects`")
        return compute_object_losses(
            output.objects,
            targets.objects,
            has_boxes=targets.is_box is not None,
            ignored=targets.ignored,
        )


def _compute_target_coverage(objects: InstanceTargets) -> Tensor:
    """Return (B, H, W): the fraction of each pixel that an expression's targets cover."""
    num_images, num_objects = objects.is_box.shape
    is_on_image = F.one_hot(objects.image_indices, num_images)
    is_referred = is_on_image[..., None] * objects.is_referred[:, None]  # (B, I, G)
    with torch.autocast(is_referred.device.type, enabled=False):
        coverage = is_referred.flatten(1).float() @ objects.masks.view(num_images * num_objects, -1)
    return coverage.clamp(max=1).unflatten(1, objects.masks.shape[2:])


def _weighted_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    class_weights: Sequence[float],
    positive_fraction: Tensor,
    is_supervised: Tensor | None = None,
) -> Tensor:
    """Return the class-weighted binary cross-entropy, divided by the mean weight.

    Args:
        class_weights: for the labels 0 and 1.
        positive_fraction: the mean of the labels, from which the mean weight follows.
        is_supervised: 0 on the elements that have no loss, and 1 elsewhere.
    """
    negative_weight, positive_weight = class_weights
    weight_difference = positive_weight - negative_weight
    weights = negative_weight + weight_difference * labels
    if is_supervised is not None:
        weights = weights * is_supervised
    loss = F.binary_cross_entropy_with_logits(logits, labels, weights)
    return loss / (negative_weight + weight_difference * positive_fraction)
