"""Functions that the mask losses share: downsampling, Dice, ignored pixels and box supervision."""

import torch
import torch.nn.functional as F
from torch import Tensor

DICE_SMOOTHING_PIXELS = 1
IGNORED_LOGIT = -20.0  # A confident background, which is the label of every ignored pixel.


def downsample_masks(masks: Tensor, reference: Tensor) -> Tensor:
    """Average-pool (..., H, W) `masks` to the height and width of `reference`."""
    height, width = reference.shape[-2:]
    return F.adaptive_avg_pool2d(masks, (height, width))


def mask_ignored_logits(logits: Tensor, ignored: Tensor | None) -> Tensor:
    """Replace logits by a constant, so that the ignored pixels have no loss or gradient.

    Args:
        logits: (B, h, w) or (B, Q, h, w).
        ignored: (B, H, W) bool.
    """
    if ignored is None:
        return logits
    is_ignored = downsample_masks(ignored.float(), logits) > 0.5
    if logits.dim() == 4:
        is_ignored = is_ignored[:, None]
    return logits.masked_fill(is_ignored, IGNORED_LOGIT)


def dice_loss_from_areas(intersection: Tensor, total_area: Tensor, smoothing: float) -> Tensor:
    """Return one minus the Dice coefficient. `total_area` is the sum of both masks' areas."""
    return 1 - (2 * intersection + smoothing) / (total_area + smoothing)


def dice_loss(logits: Tensor, gt_masks: Tensor, is_supervised: Tensor | None = None) -> Tensor:
    """(..., P) -> (...) the Dice loss over the pixels where `is_supervised` is 1."""
    probabilities = logits.sigmoid()
    if is_supervised is not None:
        probabilities = probabilities * is_supervised
        gt_masks = gt_masks * is_supervised
    intersection = (probabilities * gt_masks).sum(-1)
    total_area = probabilities.sum(-1) + gt_masks.sum(-1)
    return dice_loss_from_areas(intersection, total_area, DICE_SMOOTHING_PIXELS)


@torch.no_grad()
def get_supervised_pixels(logits: Tensor, gt_masks: Tensor, is_box: Tensor) -> Tensor:
    """Return (..., H, W): 1 on the pixels whose value in `gt_masks` is a valid label, else 0.

    A mask annotation labels every pixel. A box implies only that its exterior is background, and
    that each of its rows and columns has some foreground. The pixel with the highest logit in each
    row and column is taken as that foreground.

    Args:
        logits, gt_masks: (..., H, W).
        is_box: (...) bool, True where `gt_masks` is a filled box.
    """
    is_inside = gt_masks > 0.5
    inside_logits = torch.where(is_inside, logits, -torch.inf)
    row_maxima = inside_logits.amax(-1, keepdim=True)
    column_maxima = inside_logits.amax(-2, keepdim=True)
    is_peak = inside_logits >= row_maxima.minimum(column_maxima)
    return ((is_peak & is_inside) | (gt_masks == 0) | ~is_box[..., None, None]).float()
