"""Multi-scale deformable attention (`ms_deform_attn`) on a CPU, in numba.

Each thread processes whole attention heads, so that no two threads write to the same element.

Indices: b batch, q query, m head, p point, d channel. `op.py` gives the shapes.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numba import prange
from torch import Tensor

from hdc_venice.ops.jit import as_array, jit_kernel, run_kernel

Array = np.ndarray
f32 = np.float32
uint64 = np.uint64  # With unsigned indices, numba omits its check for negative ones.


def forward(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    inputs = _convert_inputs(value, shapes, locations, weights)
    out = value.new_empty(*weights.shape[:3], value.shape[3], dtype=_get_compute_dtype(value))
    run_kernel(*_build_forward_kernels(value.shape[3]), inputs, out.numpy())
    return out.flatten(2).to(value.dtype)


def backward(
    grad: Tensor, value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = _get_compute_dtype(value)
    grad_value = value.new_empty(value.shape, dtype=dtype)
    grad_locations = locations.new_empty(locations.shape, dtype=dtype)
    grad_weights = weights.new_empty(weights.shape, dtype=dtype)
    run_kernel(
        _backward_parallel,
        _backward_serial,
        as_array(grad, dtype).reshape(*weights.shape[:3], value.shape[3]),
        _convert_inputs(value, shapes, locations, weights),
        (grad_value.numpy(), grad_locations.numpy(), grad_weights.numpy()),
    )
    return (
        grad_value.to(value.dtype),
        grad_locations.to(locations.dtype),
        grad_weights.to(weights.dtype),
    )


def _get_compute_dtype(value: Tensor) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)


def _convert_inputs(
    value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Array, Array, Array, Array]:
    dtype = _get_compute_dtype(value)
    return (
        as_array(value, dtype),
        as_array(shapes, torch.int64),
        as_array(locations, dtype),
        as_array(weights, dtype),
    )


@jit_kernel()
def _build_padded_layout(shapes: Array) -> tuple[Array, Array]:
    """Lay the levels out with a border of zeros, so that a sample's four corners always exist.

    Returns:
        The (L + 1) start index of each padded level, followed by the total size, and the (S) index
        of each cell in that layout.
    """
    level_starts = np.zeros(len(shapes) + 1, np.int64)
    padded_indices = np.empty((shapes[:, 0] * shapes[:, 1]).sum(), np.int64)
    cell = 0
    for level in range(len(shapes)):
        height = shapes[level, 0]
        width = shapes[level, 1]
        level_starts[level + 1] = level_starts[level] + (height + 2) * (width + 2)
        for y in range(height):
            for x in range(width):
                padded_indices[cell] = level_starts[level] + (y + 1) * (width + 2) + x + 1
                cell += 1
    return level_starts, padded_indices


@jit_kernel()
def _pad_head(value: Array, b: int, m: int, level_starts: Array, padded_indices: Array) -> Array:
    """Copy head `m` of sample `b` to the padded layout. Being contiguous, it stays in the cache."""
    padded = np.zeros((level_starts[-1], value.shape[3]), value.dtype)
    for cell in range(len(padded_indices)):
        padded_index = uint64(padded_indices[cell])
        for d in range(value.shape[3]):
            padded[padded_index, d] = value[b, cell, m, d]
    return padded


@jit_kernel(inline="always")
def _locate_sample(
    u: float, v: float, height: int, width: int, start: int
) -> tuple[bool, np.uint64, np.uint64, np.float32, np.float32]:
    """Locate the sample at normalized coordinates (`u`, `v`) in the padded level at `start`.

    Returns:
        Whether it overlaps the level, the indices of its top left and bottom left corners, and its
        fractional offsets from the top left corner in x and y.
    """
    x = u * f32(width) + f32(0.5)  # In padded coordinates.
    y = v * f32(height) + f32(0.5)
    if not (0 <= x < f32(width + 1) and 0 <= y < f32(height + 1)):  # NaN is rejected too.
        return False, uint64(0), uint64(0), x, y
    left = int(x)
    top = int(y)
    top_left = start + top * (width + 2) + left
    return True, uint64(top_left), uint64(top_left + width + 2), x - f32(left), y - f32(top)


@jit_kernel(inline="always")
def _forward_head(inputs: tuple[Array, ...], out: Array, head: int, channels: int) -> None:
    value, shapes, locations, weights = inputs
    b, m = divmod(np.int64(head), value.shape[2])
    level_starts, padded_indices = _build_padded_layout(shapes)
    padded_value = _pad_head(value, b, m, level_starts, padded_indices).reshape(-1)
    cell_stride = uint64(channels)
    total = np.empty(channels, value.dtype)
    for q in range(weights.shape[1]):
        for d in range(channels):
            total[d] = 0
        for level in range(len(shapes)):
            height = shapes[level, 0]
            width = shapes[level, 1]
            start = level_starts[level]
            for p in range(weights.shape[4]):
                u = locations[b, q, m, level, p, 0]
                v = locations[b, q, m, level, p, 1]
                overlaps, top_left, bottom_left, dx, dy = _locate_sample(u, v, height, width, start)
                if not overlaps:
                    continue
                bottom_weight = weights[b, q, m, level, p] * dy
                top_weight = weights[b, q, m, level, p] - bottom_weight
                w01 = top_weight * dx
                w11 = bottom_weight * dx
                w00 = top_weight - w01
                w10 = bottom_weight - w11
                top_left = top_left * cell_stride
                bottom_left = bottom_left * cell_stride
                for d in range(cell_stride):
                    total[d] += (
                        w00 * padded_value[top_left + d]
                        + w01 * padded_value[top_left + cell_stride + d]
                        + w10 * padded_value[bottom_left + d]
                        + w11 * padded_value[bottom_left + cell_stride + d]
                    )
        for d in range(channels):
            out[b, q, m, d] = total[d]


@jit_kernel()
def _backward_head(
    grad: Array, inputs: tuple[Array, ...], gradients: tuple[Array, ...], head: int
) -> None:
    value, shapes, locations, weights = inputs
    grad_value, grad_locations, grad_weights = gradients
    b, m = divmod(np.int64(head), value.shape[2])
    level_starts, padded_indices = _build_padded_layout(shapes)
    padded_value = _pad_head(value, b, m, level_starts, padded_indices)
    one = uint64(1)
    grad_padded = np.zeros_like(padded_value)
    for q in range(weights.shape[1]):
        query_grad = grad[b, q, m]
        for level in range(len(shapes)):
            height = shapes[level, 0]
            width = shapes[level, 1]
            start = level_starts[level]
            for p in range(weights.shape[4]):
                u = locations[b, q, m, level, p, 0]
                v = locations[b, q, m, level, p, 1]
                overlaps, top_left, bottom_left, dx, dy = _locate_sample(u, v, height, width, start)
                weight = weights[b, q, m, level, p]
                grad_weight = grad_x = grad_y = value.dtype.type(0)
                if overlaps:
                    for d in range(len(query_grad)):
                        top_step = padded_value[top_left + one, d] - padded_value[top_left, d]
                        bottom_step = (
                            padded_value[bottom_left + one, d] - padded_value[bottom_left, d]
                        )
                        top_value = padded_value[top_left, d] + dx * top_step
                        vertical_step = padded_value[bottom_left, d] + dx * bottom_step - top_value
                        grad_weight += query_grad[d] * (top_value + dy * vertical_step)
                        grad_x += query_grad[d] * (top_step + dy * (bottom_step - top_step))
                        grad_y += query_grad[d] * vertical_step
                    for corner, row_weight in (
                        (top_left, weight - weight * dy),
                        (bottom_left, weight * dy),
                    ):
                        for d in range(len(query_grad)):
                            grad_padded[corner, d] += (row_weight - row_weight * dx) * query_grad[d]
                        for d in range(len(query_grad)):
                            grad_padded[corner + one, d] += row_weight * dx * query_grad[d]
                grad_weights[b, q, m, level, p] = grad_weight
                grad_locations[b, q, m, level, p, 0] = grad_x * weight * f32(width)
                grad_locations[b, q, m, level, p, 1] = grad_y * weight * f32(height)
    for cell in range(len(padded_indices)):
        padded_index = uint64(padded_indices[cell])
        for d in range(value.shape[3]):
            grad_value[b, cell, m, d] = grad_padded[padded_index, d]


@functools.cache
def _build_forward_kernels(channels: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Return the parallel and the serial kernel. With `channels` a compile-time constant, a sample
    takes a few vector instructions and no loop."""

    @jit_kernel(parallel=True)
    def forward_parallel(inputs: tuple[Array, ...], out: Array) -> None:
        for head in prange(out.shape[0] * out.shape[2]):
            _forward_head(inputs, out, np.int64(head), channels)

    @jit_kernel()
    def forward_serial(inputs: tuple[Array, ...], out: Array) -> None:
        for head in range(out.shape[0] * out.shape[2]):
            _forward_head(inputs, out, head, channels)

    return forward_parallel, forward_serial


@jit_kernel()
def _backward_serial(grad: Array, inputs: tuple[Array, ...], gradients: tuple[Array, ...]) -> None:
    for head in range(grad.shape[0] * grad.shape[2]):
        _backward_head(grad, inputs, gradients, head)


@jit_kernel(parallel=True)
def _backward_parallel(
    grad: Array, inputs: tuple[Array, ...], gradients: tuple[Array, ...]
) -> None:
    for head in prange(grad.shape[0] * grad.shape[2]):
        _backward_head(grad, inputs, gradients, np.int64(head))
