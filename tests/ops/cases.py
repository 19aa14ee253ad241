"""Edge-case inputs, shared by the tests of the CPU and CUDA kernels."""

from typing import NamedTuple

import torch

MASK_SHAPES = [(2, 3, 32, 48), (2, 37, 53), (3, 5, 3), (1, 1), (1, 17, 150), (0, 8, 8)]
MASK_SHAPES += [(18, 301), (3, 531)]  # On a GPU, several threads share each row of these.
EXTREME_COORDINATES = [float("nan"), float("inf"), -float("inf"), 1e30, -1e30, 3e9, -3e9, 2.5, -1.5]
OUTSIDE_COORDINATE = 5.0


class AttentionSize(NamedTuple):
    batch_size: int
    num_queries: int
    num_heads: int
    channels: int
    num_points: int
    level_shapes: list[tuple[int, int]]


ATTENTION_SIZES = [
    AttentionSize(2, 5, 2, 32, 2, [(3, 4), (7, 5)]),
    AttentionSize(1, 35, 3, 5, 1, [(1, 1), (1, 6), (2, 1)]),
    AttentionSize(0, 3, 2, 4, 2, [(2, 2)]),
    AttentionSize(2, 0, 2, 4, 2, [(2, 2)]),
]


def make_strided_tensor(shape, seed, dtype=torch.float32):
    """Return normally distributed values with reversed strides, so they are not contiguous."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape[::-1], generator=generator, dtype=torch.float64)
    return values.to(dtype).permute(*reversed(range(len(shape))))


def make_attention_inputs(size, dtype=torch.float32, device="cpu", seed=0):
    """Return the four arguments of `ms_deform_attn`. Many locations lie outside the levels."""
    batch_size, num_queries, num_heads, channels, num_points, level_shapes = size
    num_cells = sum(height * width for height, width in level_shapes)
    weights_shape = (batch_size, num_queries, num_heads, len(level_shapes), num_points)
    value = make_strided_tensor((batch_size, num_cells, num_heads, channels), seed, dtype)
    locations = 0.5 + 0.45 * make_strided_tensor((*weights_shape, 2), seed + 1, dtype)
    weights = make_strided_tensor(weights_shape, seed + 2, dtype)
    inputs = (value, torch.tensor(level_shapes), locations, weights)
    return [x.to(device).requires_grad_(x.is_floating_point()) for x in inputs]


def run_with_gradients(function, inputs):
    """Return the output, a fixed output gradient, and the three resulting input gradients."""
    value, _, locations, weights = inputs
    output = function(*inputs)
    grad_output = make_strided_tensor(output.shape, 9).to(output)
    gradients = torch.autograd.grad(output, [value, locations, weights], grad_output)
    return output, grad_output, gradients


def insert_extreme_locations(inputs):
    """Return two copies of `inputs`, on which `ms_deform_attn` must give the same result.

    The first has `EXTREME_COORDINATES` among its sampling locations. The second has
    `OUTSIDE_COORDINATE` at the same indices.
    """
    value, shapes, locations, weights = inputs
    extreme = locations.detach().contiguous().clone()
    outside = extreme.clone()
    replaced = slice(0, 3 * len(EXTREME_COORDINATES), 3)
    extreme.view(-1)[replaced] = torch.tensor(EXTREME_COORDINATES)
    outside.view(-1)[replaced] = OUTSIDE_COORDINATE
    return [[value, shapes, x.requires_grad_(), weights] for x in (extreme, outside)]
