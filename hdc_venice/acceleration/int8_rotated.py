"""An int8 linear layer for inputs with outliers, which is slower than `Int8Linear`.

In a pretrained ViT, a few rows and channels can be over 100 times as large as the rest. So each row
gets its own scale, after a Hadamard transform H that spreads each channel over up to 16. The
weights get the same transform, which cancels: (Hx) . (Hw) = n x . w, for H of order n.
"""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from hdc_venice.acceleration.int8 import Int8Linear
from hdc_venice.ops.jit import as_array, jit_kernel, run_kernel

_MAX_LEVEL = 127
_ZERO_POINT = 128
_MAX_HADAMARD_ORDER = 16
_MIN_MAGNITUDE = np.float32(1e-12)  # Keeps the scale of an all-zero row positive.
_MAGNITUDE_BITS = np.int32(0x7FFFFFFF)
_ROWS_PER_CHUNK = 16


class RotatedInt8Linear:
    """A row's output depends on no other row."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.hadamard_order = math.gcd(weight.shape[1], _MAX_HADAMARD_ORDER)
        rotated_weight = weight.detach().float().contiguous() / self.hadamard_order
        _transform_rows(rotated_weight.numpy(), self.hadamard_order)
        self.product = Int8Linear(rotated_weight, None)
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach().float()

    def __call__(self, x: Tensor) -> Tensor:
        """(..., in_features) -> (..., out_features) float32. A row with NaN gives NaN."""
        rows = as_array(x.reshape(-1, x.shape[-1]), torch.float32)
        levels = torch.empty(rows.shape, dtype=torch.uint8)
        scales = torch.empty(len(rows))
        arrays = (rows, levels.numpy(), scales.numpy())
        run_kernel(_quantize_parallel, _quantize_serial, *arrays, self.hadamard_order)
        output = self.product.multiply_quantized(levels, 1.0, _ZERO_POINT, "none")
        torch.addcmul(self.bias, output, scales[:, None], out=output)
        return output.view(*x.shape[:-1], len(self.bias))


@jit_kernel(inline="always")
def _transform_row(row: np.ndarray, hadamard_order: int) -> None:
    """Apply the fast Walsh-Hadamard transform, in place, across `hadamard_order` equal blocks."""
    half_length = len(row)
    while half_length * hadamard_order > len(row):
        half_length //= 2
        for start in range(0, len(row), 2 * half_length):
            left = row[start : start + half_length]
            right = row[start + half_length : start + 2 * half_length]
            for index in range(half_length):
                left[index], right[index] = left[index] + right[index], left[index] - right[index]


@jit_kernel()
def _transform_rows(rows: np.ndarray, hadamard_order: int) -> None:
    for row_index in range(len(rows)):
        _transform_row(rows[row_index], hadamard_order)


@jit_kernel()
def _quantize_serial(
    rows: np.ndarray, levels: np.ndarray, scales: np.ndarray, hadamard_order: int
) -> None:
    row = np.empty(rows.shape[1], np.float32)
    row_bits = row.view(np.int32)
    for row_index in range(len(rows)):
        for index in range(len(row)):
            row[index] = rows[row_index, index]
        _transform_row(row, hadamard_order)
        # Magnitudes order as their bits do. Integers vectorize, and NaN is the largest of them.
        max_bits = np.int32(0)
        for index in range(len(row)):
            max_bits = max(max_bits, np.int32(row_bits[index] & _MAGNITUDE_BITS))
        magnitude = np.int32(max_bits).view(np.float32) + _MIN_MAGNITUDE
        scales[row_index] = magnitude / _MAX_LEVEL
        inverse_scale = np.float32(_MAX_LEVEL) / magnitude
        for index in range(len(row)):
            levels[row_index, index] = np.int32(np.rint(row[index] * inverse_scale)) + _ZERO_POINT


@jit_kernel(parallel=True)
def _quantize_parallel(
    rows: np.ndarray, levels: np.ndarray, scales: np.ndarray, hadamard_order: int
) -> None:
    for chunk_index in prange(-(-len(rows) // _ROWS_PER_CHUNK)):
        chunk = slice(chunk_index * _ROWS_PER_CHUNK, (chunk_index + 1) * _ROWS_PER_CHUNK)
        _quantize_serial(rows[chunk], levels[chunk], scales[chunk], hadamard_order)
