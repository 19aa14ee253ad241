"""A 3 x 3 convolution with a quarter of the multiplications: Winograd's F(4, 3) (Lavin and Gray,
2016).

Each tile of 4 x 4 outputs reads 6 x 6 inputs. These are transformed to 36 points, and the
convolution is then one matrix product for each point.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor, nn

from hdc_venice.acceleration.linear import linear, sum_outer_products
from hdc_venice.ops.jit import as_array, jit_kernel, run_kernel

Array = np.ndarray

_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6
_NUM_POINTS = _INPUT_TILE_SIZE**2
_MIN_IMAGE_ELEMENTS = 2**19  # Below this, the transforms cost more than they save.

# Lavin and Gray's matrices B^T, G (multiplied by `_WEIGHT_DENOMINATOR`) and A, in that order.
_INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)
_WEIGHT_TRANSFORM = np.array(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], np.float32
)
_WEIGHT_DENOMINATOR = 24
_OUTPUT_TRANSFORM = np.array(
    [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]],
    np.float32,
)


class WinogradConv2d(nn.Conv2d):
    """A 3 x 3 `nn.Conv2d` with stride 1, padding 1 and no bias, for channels-last inputs.

    It uses `winograd_conv3x3` for large float32 inputs on a CPU.
    """

    def forward(self, x: Tensor) -> Tensor:
        if (
            x.is_cpu
            and x.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and not torch.compiler.is_compiling()
            and x[0].numel() >= _MIN_IMAGE_ELEMENTS
        ):
            return winograd_conv3x3(x.permute(0, 2, 3, 1), self.weight).permute(0, 3, 1, 2)
        return super().forward(x)


@torch.library.custom_op("hdc_venice::winograd", mutates_args=(), device_types="cpu")
def winograd_conv3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve with padding 1: (B, H, W, C) and (D, C, 3, 3) -> (B, H, W, D)."""
    weight_points = linear(_build_weight_transform(), weight.reshape(-1, 9))
    weight_points = weight_points.view(_NUM_POINTS, *weight.shape[:2])
    outputs = x.new_empty(*x.shape[:3], len(weight))
    for image, output in zip(x, outputs, strict=True):
        input_points = _transform_to_points(image, _INPUT_TRANSFORM)
        output_points = torch.stack(list(map(linear, input_points, weight_points)))
        run_kernel(
            _to_tiles_parallel,
            _to_tiles_serial,
            output_points.numpy(),
            _OUTPUT_TRANSFORM.T.copy(),
            output.numpy(),
        )
    return outputs


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    grad_weight_points = weight.new_zeros(_NUM_POINTS, *weight.shape[:2])
    for image, image_grad in zip(x, grad_output, strict=True):
        grad_points = _transform_to_points(image_grad, _OUTPUT_TRANSFORM)
        input_points = _transform_to_points(image, _INPUT_TRANSFORM)
        grad_weight_points += torch.stack(list(map(sum_outer_products, grad_points, input_points)))
    grad_weight = (grad_weight_points.flatten(1).T @ _build_weight_transform()).view(weight.shape)
    grad_x = winograd_conv3x3(grad_output, weight.transpose(0, 1).flip(2, 3))
    return grad_x, grad_weight


winograd_conv3x3.register_autograd(_compute_gradients, setup_context=_setup_context)


def _build_weight_transform() -> Tensor:
    """Return the (36, 9) transform of a flattened 3 x 3 kernel."""
    return torch.from_numpy(np.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM) / _WEIGHT_DENOMINATOR**2)


def _transform_to_points(image: Tensor, transform: Array) -> Tensor:
    """Transform each tile of an (H, W, C) `image` to its points, and return (36, tiles, C).

    `transform` is (6, 6) for the convolution's input, or (6, 4) for the gradient of its output.
    """
    height, width, channels = image.shape
    num_tiles = -(-height // _TILE_SIZE) * -(-width // _TILE_SIZE)
    margin = (transform.shape[1] - _TILE_SIZE) // 2
    # The kernels always read 6 x 6 tiles, so the image and the transform are padded to fit.
    overlap = _INPUT_TILE_SIZE - _TILE_SIZE
    right_padding = overlap - margin + -width % _TILE_SIZE
    bottom_padding = overlap - margin + -height % _TILE_SIZE
    padded = F.pad(image, (0, 0, margin, right_padding, margin, bottom_padding))
    square_transform = np.pad(transform, ((0, 0), (0, overlap - 2 * margin)))
    points = image.new_empty(_NUM_POINTS, num_tiles, channels)
    run_kernel(
        _to_points_parallel,
        _to_points_serial,
        as_array(padded, torch.float32),
        square_transform,
        points.numpy(),
    )
    return points


@jit_kernel(inline="always")
def _sum_six_slices(
    out: Array, coefficients: Array, source: Array, start: int, stride: int
) -> None:
    """Set `out` to the weighted sum of the six slices of `source` at `start + k * stride`."""
    c0 = coefficients[0]
    c1 = coefficients[1]
    c2 = coefficients[2]
    c3 = coefficients[3]
    c4 = coefficients[4]
    c5 = coefficients[5]
    for offset in range(len(out)):
        # With unsigned indices, numba omits its check for negative ones.
        index0 = np.uint64(start + offset)
        step = np.uint64(stride)
        index2 = index0 + step + step
        index4 = index0 + step + step + step + step
        out[offset] = (c0 * source[index0] + c1 * source[index0 + step]) + (
            c2 * source[index2]
            + c3 * source[index2 + step]
            + c4 * source[index4]
            + c5 * source[index4 + step]
        )


@jit_kernel()
def _transform_row_to_points(tile_row: int, padded: Array, transform: Array, points: Array) -> None:
    """Transform one row of tiles of the image `padded`: vertically, and then horizontally."""
    _, width, channels = padded.shape
    num_columns = width // _TILE_SIZE
    row_stride = width * channels
    pixels = padded.reshape(-1)
    vertical_sums = np.empty(row_stride, np.float32)
    row_start = tile_row * _TILE_SIZE * row_stride
    for i in range(_INPUT_TILE_SIZE):
        _sum_six_slices(vertical_sums, transform[i], pixels, row_start, row_stride)
        for j in range(_INPUT_TILE_SIZE):
            for column in range(num_columns):
                point = points[_INPUT_TILE_SIZE * i + j, tile_row * num_columns + column]
                column_start = column * _TILE_SIZE * channels
                _sum_six_slices(point, transform[j], vertical_sums, column_start, channels)


@jit_kernel()
def _transform_row_to_tiles(tile_row: int, points: Array, transform: Array, image: Array) -> None:
    """Write one row of tiles of `image` from `points`: vertically, and then horizontally."""
    height, width, channels = image.shape
    row_stride = -(-width // _TILE_SIZE) * channels
    point_stride = points[0].size
    values = points.reshape(-1)
    vertical_sums = np.empty(_INPUT_TILE_SIZE * row_stride, np.float32)
    for y in range(min(_TILE_SIZE, height - tile_row * _TILE_SIZE)):
        for j in range(_INPUT_TILE_SIZE):
            _sum_six_slices(
                vertical_sums[j * row_stride : (j + 1) * row_stride],
                transform[y],
                values,
                j * point_stride + tile_row * row_stride,
                _INPUT_TILE_SIZE * point_stride,
            )
        for x in range(width):
            _sum_six_slices(
                image[tile_row * _TILE_SIZE + y, x],
                transform[x % _TILE_SIZE],
                vertical_sums,
                x // _TILE_SIZE * channels,
                row_stride,
            )


@jit_kernel(parallel=True)
def _to_points_parallel(padded: Array, transform: Array, points: Array) -> None:
    for tile_row in prange(len(padded) // _TILE_SIZE):
        _transform_row_to_points(np.int64(tile_row), padded, transform, points)


@jit_kernel()
def _to_points_serial(padded: Array, transform: Array, points: Array) -> None:
    for tile_row in range(len(padded) // _TILE_SIZE):
        _transform_row_to_points(tile_row, padded, transform, points)


@jit_kernel(parallel=True)
def _to_tiles_parallel(points: Array, transform: Array, image: Array) -> None:
    for tile_row in prange(-(-len(image) // _TILE_SIZE)):
        _transform_row_to_tiles(np.int64(tile_row), points, transform, image)


@jit_kernel()
def _to_tiles_serial(points: Array, transform: Array, image: Array) -> None:
    for tile_row in range(-(-len(image) // _TILE_SIZE)):
        _transform_row_to_tiles(tile_row, points, transform, image)
