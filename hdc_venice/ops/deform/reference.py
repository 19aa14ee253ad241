"""The definition of multi-scale deformable attention, in plain torch.

Shapes: B batch, S cells of all levels, Q queries, M heads, D channels, L levels, P points.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def ms_deform_attn_reference(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[tuple[int, int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Compute `ms_deform_attn` in plain torch. The arguments and the result are the same."""
    batch_size, _, num_heads, channels = value.shape
    shapes = [(int(height), int(width)) for height, width in spatial_shapes]
    levels = value.split([height * width for height, width in shapes], dim=1)
    grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1)  # (B M, Q, L, P, 2)
    samples = [
        F.grid_sample(
            level.permute(0, 2, 3, 1).reshape(batch_size * num_heads, channels, *shape),
            grids[:, :, index],
            align_corners=False,
        )
        for index, (level, shape) in enumerate(zip(levels, shapes, strict=True))
    ]
    weights = attention_weights.transpose(1, 2).flatten(0, 1).flatten(2)  # (B M, Q, L P)
    output = (torch.cat(samples, dim=3) * weights[:, None]).sum(3)  # (B M, D, Q)
    return output.reshape(batch_size, num_heads * channels, output.shape[2]).transpose(1, 2)
