"""Multi-scale deformable attention (`ms_deform_attn`) in Triton, computed in float32.

Each program processes `QUERY_BLOCK` queries of one attention head. `op.py` gives the shapes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

QUERY_BLOCK = 32


def forward(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    out = value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])
    _launch_kernel(value, shapes, locations, weights, out)
    return out


def backward(
    grad: Tensor, value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    # Accumulate in float32: sums in half precision lose accuracy.
    grad_value = value.new_zeros(value.shape, dtype=torch.float32)
    grad_locations = locations.new_empty(locations.shape)
    grad_weights = weights.new_empty(weights.shape)
    _launch_kernel(
        value,
        shapes,
        locations,
        weights,
        grad.contiguous(),
        grad_value,
        grad_locations,
        grad_weights,
    )
    return grad_value.to(value.dtype), grad_locations, grad_weights


def _launch_kernel(
    value: Tensor,
    shapes: Tensor,
    locations: Tensor,
    weights: Tensor,
    out: Tensor,
    grad_value: Tensor | None = None,
    grad_locations: Tensor | None = None,
    grad_weights: Tensor | None = None,
) -> None:
    batch_size, num_queries, num_heads, num_levels, num_points = weights.shape
    num_cells = value.shape[1]
    channels = value.shape[3]
    num_programs = batch_size * num_heads * triton.cdiv(num_queries, QUERY_BLOCK)
    if num_programs:
        ms_deform_attn_kernel[(num_programs,)](
            value.contiguous(),
            shapes.to(value.device, torch.int64).contiguous(),
            locations.contiguous(),
            weights.contiguous(),
            out,
            grad_value,
            grad_locations,
            grad_weights,
            num_cells,
            num_queries,
            HEADS=num_heads,
            CHANNELS=channels,
            LEVELS=num_levels,
            POINTS=num_points,
            QUERY_BLOCK=QUERY_BLOCK,
            CHANNEL_BLOCK=triton.next_power_of_2(max(channels, 1)),
            BACKWARD=grad_weights is not None,
        )


@triton.jit
def ms_deform_attn_kernel(
    value: tl.tensor,
    shapes: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    grad_value: tl.tensor,
    grad_locations: tl.tensor,
    grad_weights: tl.tensor,
    num_cells: tl.tensor,
    num_queries: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Write `out`. With BACKWARD, read the output's gradient from it, and write `grad_*`."""
    program = tl.program_id(0).to(tl.int64)
    num_blocks = tl.cdiv(num_queries, QUERY_BLOCK)
    head = program // num_blocks % HEADS
    batch = program // num_blocks // HEADS
    query = program % num_blocks * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    channel = tl.arange(0, CHANNEL_BLOCK)[None, :]
    is_query = query < num_queries
    is_channel = channel < CHANNELS
    query_offset = (batch * num_queries + query) * HEADS + head
    out += query_offset[:, None] * CHANNELS + channel
    total = tl.zeros((QUERY_BLOCK, CHANNEL_BLOCK), tl.float32)
    if BACKWARD:
        grad = tl.load(out, is_query[:, None] & is_channel, 0.0).to(tl.float32)
    level_start = tl.zeros((), tl.int64)
    for level in range(LEVELS):
        height = tl.load(shapes + 2 * level)
        width = tl.load(shapes + 2 * level + 1)
        for point in range(POINTS):
            sample = (query_offset * LEVELS + level) * POINTS + point
            weight = tl.load(weights + sample, is_query, 0.0).to(tl.float32)
            x = tl.load(locations + 2 * sample, is_query, 0.0).to(tl.float32) * width - 0.5
            y = tl.load(locations + 2 * sample + 1, is_query, 0.0).to(tl.float32) * height - 0.5
            # Whether the sample overlaps the level. It is False for a NaN location.
            overlaps = is_query & (x >= -1) & (x < width) & (y >= -1) & (y < height)
            x = tl.where(overlaps, x, 0.0)
            y = tl.where(overlaps, y, 0.0)
            left = tl.floor(x)
            top = tl.floor(y)
            grad_weight = tl.zeros((QUERY_BLOCK,), tl.float32)
            grad_x = grad_weight
            grad_y = grad_weight
            for corner in tl.static_range(4):
                column = left.to(tl.int64) + corner % 2
                row = top.to(tl.int64) + corner // 2
                weight_x = x - left if corner % 2 else 1 - (x - left)
                weight_y = y - top if corner // 2 else 1 - (y - top)
                cell = level_start + row * width + column
                is_inside = (
                    overlaps & (column >= 0) & (column < width) & (row >= 0) & (row < height)
                )
                load_mask = (is_inside & (cell >= 0) & (cell < num_cells))[:, None] & is_channel
                offset = ((batch * num_cells + cell) * HEADS + head)[:, None] * CHANNELS + channel
                values = tl.load(value + offset, load_mask, 0.0).to(tl.float32)
                corner_weight = (weight * weight_x * weight_y)[:, None]
                if BACKWARD:
                    tl.atomic_add(
                        grad_value + offset, corner_weight * grad, load_mask, sem="relaxed"
                    )
                    product = tl.sum(values * grad, 1)
                    grad_weight += product * weight_x * weight_y
                    grad_x += product * weight_y * (2 * (corner % 2) - 1)
                    grad_y += product * weight_x * (2 * (corner // 2) - 1)
                else:
                    total += corner_weight * values
            if BACKWARD:
                tl.store(grad_weights + sample, grad_weight, is_query)
                tl.store(grad_locations + 2 * sample, grad_x * weight * width, is_query)
                tl.store(grad_locations + 2 * sample + 1, grad_y * weight * height, is_query)
        level_start += height * width
    if not BACKWARD:
        tl.store(out, total, is_query[:, None] & is_channel)
