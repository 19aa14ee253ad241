"""The definition of a mask's grid signature, in plain torch.

The signature is four statistics of the mask's probabilities, and their average and maximum pooling
on each of three grids (equations 1 to 5 of the Venice-H1 paper).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

GRID_SIZES = (4, 8, 16)
NUM_STATISTICS = 4  # The mean, maximum, area and standard deviation.
# Each grid adds its cell means, its cell maxima and its boundary energy, which is the mean absolute
# difference between the means of adjacent cells.
SIGNATURE_SIZE = NUM_STATISTICS + sum(2 * size**2 + 1 for size in GRID_SIZES)


def get_output_dtype(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def grid_signature_reference(logits: Tensor) -> Tensor:
    """Compute `grid_signature` in plain torch: (..., H, W) logits -> (..., 679)."""
    masks = logits.reshape(-1, 1, *logits.shape[-2:]).to(get_output_dtype(logits))
    probabilities = masks.sigmoid()
    pixel_dims = (1, 2, 3)
    area = (masks > 0).to(probabilities.dtype).mean(pixel_dims)
    mean = probabilities.mean(pixel_dims)
    maximum = probabilities.amax(pixel_dims)
    std = probabilities.std(pixel_dims, correction=0)
    features = [torch.stack([mean, maximum, area, std], 1)]
    for grid_size in GRID_SIZES:
        cell_means = F.adaptive_avg_pool2d(probabilities, grid_size)
        horizontal_energy = cell_means.diff(dim=3).abs().mean(pixel_dims)
        vertical_energy = cell_means.diff(dim=2).abs().mean(pixel_dims)
        cell_maxima = F.adaptive_max_pool2d(probabilities, grid_size)
        features += [
            cell_means.flatten(1),
            cell_maxima.flatten(1),
            (horizontal_energy + vertical_energy)[:, None] / 2,
        ]
    return torch.cat(features, 1).reshape(*logits.shape[:-2], SIGNATURE_SIZE)
