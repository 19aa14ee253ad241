"""A dynamically quantized linear layer, through oneDNN. The input's range is measured at each
call, so it needs no calibration."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from hdc_venice.acceleration.probes import supports_vnni
from hdc_venice.ops.jit import jit_kernel, run_kernel

_UINT8_MAX = 255
_MIN_RANGE = 1e-12  # Keeps the scale of an all-zero tensor positive.


class Int8Linear:
    """The packed int8 weights of a linear layer, with one scale for each output channel."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # A CPU without the VNNI instructions sums pairs of products in 16 bits, which overflows
        # unless the weights are limited to 7 bits.
        max_level = 127 if supports_vnni() else 63
        self.scales = weight.float().abs().amax(1).clamp(min=_MIN_RANGE) / max_level
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        quantized_weight = (weight / self.scales[:, None]).round().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(quantized_weight, None)
        self.bias = None if bias is None else bias.detach().float()

    def __call__(self, x: Tensor, activation: str) -> Tensor:
        """Apply the layer and `activation`: (..., in_features) -> (..., out_features) float32."""
        x = x.float().contiguous()
        minimum, maximum = (value.item() for value in x.aminmax())
        scale = max(max(maximum, 0) - min(minimum, 0), _MIN_RANGE) / _UINT8_MAX
        if not scale < torch.inf:  # Propagate NaN, which uint8 cannot represent.
            return x.new_full((*x.shape[:-1], len(self.scales)), torch.nan)
        zero_point = round(-min(minimum, 0) / scale)
        quantized = torch.empty(x.shape, dtype=torch.uint8)
        run_kernel(
            _quantize_parallel,
            _quantize_serial,
            x.detach().view(-1, x.shape[-1]).numpy(),
            quantized.view(-1, x.shape[-1]).numpy(),
            np.float32(1 / scale),
            np.float32(zero_point),
        )
        return self.multiply_quantized(quantized, scale, zero_point, activation)

    def multiply_quantized(
        self, quantized: Tensor, scale: float, zero_point: int, activation: str
    ) -> Tensor:
        """Like a call with the input `scale * (quantized - zero_point)`, for uint8 `quantized`."""
        return torch.ops.onednn.qlinear_pointwise(
            quantized,
            scale,
            zero_point,
            self.weight,
            self.scales,
            self.zero_points,
            self.bias,
            1.0,  # The output's scale, zero point and dtype: it is not quantized.
            0,
            torch.float32,
            activation,
            [],  # The activation's arguments and algorithm.
            "none",
        )


@jit_kernel(inline="always")
def _quantize_row(
    row: np.ndarray, out: np.ndarray, inverse_scale: float, zero_point: float
) -> None:
    for index in range(len(row)):
        level = np.rint(row[index] * inverse_scale) + zero_point
        out[index] = np.int32(min(max(level, np.float32(0)), np.float32(_UINT8_MAX)))


@jit_kernel()
def _quantize_serial(
    rows: np.ndarray, out: np.ndarray, inverse_scale: float, zero_point: float
) -> None:
    for index in range(len(rows)):
        _quantize_row(rows[index], out[index], inverse_scale, zero_point)


@jit_kernel(parallel=True)
def _quantize_parallel(
    rows: np.ndarray, out: np.ndarray, inverse_scale: float, zero_point: float
) -> None:
    for index in prange(len(rows)):
        _quantize_row(rows[index], out[index], inverse_scale, zero_point)
