"""A linear layer with a fused activation, through oneDNN on the CPUs where that is faster."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from hdc_venice.acceleration.int8 import Int8Linear
from hdc_venice.acceleration.int8_rotated import RotatedInt8Linear
from hdc_venice.acceleration.probes import (
    INT8_SYMBOLS,
    ONEDNN_LINEAR_SYMBOLS,
    PACKED_WEIGHT_SYMBOLS,
    has_torch_symbols,
    supports_bfloat16,
)
from hdc_venice.utils.errors import InputError

Activation = Literal["none", "relu", "gelu"]

# On x86, oneDNN multiplies float32 up to three times as fast as the BLAS behind `F.linear`.
_ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_MULTIPLICATIONS = 2**23  # Below this, oneDNN's setup costs more than it saves.
_MIN_PACKED_ELEMENTS = 2**13  # `pack_linears` skips weight matrices with fewer elements.
# With at least this many input rows, `sum_outer_products` computes the weight gradient.
_MIN_ROWS_FOR_CONV_GRADIENT = 512


class FastLinear(nn.Linear):
    """`nn.Linear` through oneDNN, with an optional fused activation."""

    # Applies the packed copy of the weights, if `pack_linears` has made one.
    packed: Callable[[Tensor, Activation], Tensor] | None = None

    def forward(self, x: Tensor, activation: Activation = "none") -> Tensor:
        if self.packed is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return linear(x, self.weight, self.bias, activation)
        return self.packed(x, activation)

    def train(self, mode: bool = True) -> "FastLinear":
        if mode:
            self.packed = None
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> "FastLinear":
        self.packed = None
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.packed = None
        super()._load_from_state_dict(*args)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"packed": None}  # oneDNN's tensors cannot be copied.


def apply_with_activation(layer: nn.Module, x: Tensor, activation: Activation) -> Tensor:
    """Compute `activation(layer(x))`, where `activation` is "relu" or "gelu".

    The two are fused for a `FastLinear`, unless a forward hook expects the layer's own output.
    `layer` may be any module, such as a plain `nn.Linear` or a LoRA wrapper.
    """
    if type(layer) is FastLinear and not layer._forward_hooks:
        return layer(x, activation)
    return F.gelu(layer(x)) if activation == "gelu" else layer(x).relu()


@torch.no_grad()
def pack_linears(model: nn.Module, dtype: torch.dtype, *, has_outliers: bool = False) -> None:
    """Copy the weights of each large `FastLinear` into oneDNN's layout, for inference in `dtype`.

    Layers with few input rows, such as BERT's, then run 2.5 times as fast. Training, loading,
    moving or copying a layer drops its packed weights. Editing the weights in place does not.
    A floating-point `dtype` that this CPU or torch release cannot pack is skipped.

    Args:
        has_outliers: with int8, use the slower and more accurate `RotatedInt8Linear`.
    """
    if dtype == torch.int8:
        require_int8(torch.device("cpu"))
    elif not _can_pack_weights(dtype):
        return
    for layer in model.modules():
        if not isinstance(layer, FastLinear):
            continue
        if not layer.weight.is_cpu or layer.weight.numel() < _MIN_PACKED_ELEMENTS:
            continue
        if dtype == torch.int8 and has_outliers:
            rotated_layer = RotatedInt8Linear(layer.weight, layer.bias)
            layer.packed = functools.partial(_apply_rotated_layer, rotated_layer)
        elif dtype == torch.int8:
            layer.packed = Int8Linear(layer.weight, layer.bias)
        else:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to(dtype))
            bias = None if layer.bias is None else layer.bias.to(dtype)
            layer.packed = functools.partial(_apply_packed_weight, weight, bias)


def require_int8(device: torch.device) -> None:
    """Raise `InputError` unless int8 inference can run on `device` with this torch release."""
    if device.type != "cpu" or not _ONEDNN_IS_FASTER:
        raise InputError(
            "int8 runs only on an x86 CPU with AVX2. Choose the device cpu, or on a GPU bfloat16"
        )
    missing_symbols = [f"torch.{path}" for path in INT8_SYMBOLS if not has_torch_symbols(path)]
    if missing_symbols:
        raise InputError(
            f"int8 needs {', '.join(missing_symbols)}, which torch {torch.__version__} lacks. "
            "Choose float32, or install another torch release"
        )


def _can_pack_weights(dtype: torch.dtype) -> bool:
    if not _ONEDNN_IS_FASTER or not has_torch_symbols(*PACKED_WEIGHT_SYMBOLS):
        return False
    if dtype == torch.bfloat16:
        return supports_bfloat16()
    return dtype != torch.float16


def _apply_packed_weight(
    weight: Tensor, bias: Tensor | None, x: Tensor, activation: Activation
) -> Tensor:
    return _run_onednn(x.to(weight.dtype), weight, bias, activation)


def _apply_rotated_layer(layer: RotatedInt8Linear, x: Tensor, activation: Activation) -> Tensor:
    return _apply_activation(layer(x), activation)


def batched_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.mT`: (B, M, K) and (B, N, K) -> (B, M, N)."""
    if not _should_use_onednn(x[0], weight[0]):
        return torch.bmm(x, weight.mT)
    products = [linear(*pair) for pair in zip(x.unbind(), weight.unbind(), strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
) -> Tensor:
    """Compute `activation(F.linear(x, weight, bias))`, through oneDNN where that is faster."""
    if not _should_use_onednn(x, weight):
        return _apply_activation(F.linear(x, weight, bias), activation)
    if not torch.is_grad_enabled():
        return _run_onednn(x, weight, bias, activation)
    if activation == "gelu":  # Its gradient needs the pre-activation value, so it cannot be fused.
        return F.gelu(_run_differentiable_onednn(x, weight, bias, False))
    return _run_differentiable_onednn(x, weight, bias, activation == "relu")


def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        _ONEDNN_IS_FASTER
        and not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * len(weight) >= _MIN_MULTIPLICATIONS
        and has_torch_symbols(*ONEDNN_LINEAR_SYMBOLS)
    )


def _apply_activation(x: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return x
    return F.gelu(x) if activation == "gelu" else x.relu_()


def _run_onednn(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "none")


@torch.library.custom_op("hdc_venice::linear", mutates_args=(), device_types="cpu")
def _run_differentiable_onednn(
    x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool
) -> Tensor:
    return _run_onednn(x, weight, bias, "relu" if relu else "none")


def sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left.T @ right`: (N, A) and (N, B) -> (A, B).

    With AVX-512, this is fastest as the weight gradient of a 1 x 1 convolution in oneDNN, with the
    operand that has more columns as the convolution's output.
    """
    if not _HAS_AVX512:
        return left.T @ right
    if left.shape[1] < right.shape[1]:
        return sum_outer_products(right, left).T.contiguous()
    conv_grad_output = left[None, None].permute(0, 3, 1, 2)
    conv_input = right[None, None].permute(0, 3, 1, 2)
    weight_shape = (left.shape[1], right.shape[1], 1, 1)
    # Dilation has no effect on a 1 x 1 kernel, but makes torch use oneDNN on a single thread too.
    return conv2d_weight(conv_input, weight_shape, conv_grad_output, dilation=2).flatten(1)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, relu = inputs
    ctx.save_for_backward(x, weight, output if relu else None)


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, relu_output = ctx.saved_tensors
    needs_grad_x, needs_grad_weight, needs_grad_bias, _ = ctx.needs_input_grad
    if relu_output is not None:
        grad_output = torch.ops.aten.threshold_backward(grad_output, relu_output, 0)
    grad_rows = grad_output.reshape(-1, len(weight))
    grad_x = grad_weight = grad_bias = None
    if needs_grad_x:
        grad_x = _run_onednn(grad_rows, weight.T, None, "none").view(x.shape)
    if needs_grad_weight:
        input_rows = x.reshape(len(grad_rows), -1)
        if len(grad_rows) < _MIN_ROWS_FOR_CONV_GRADIENT:
            # On a slice of a wider tensor, oneDNN would fall back to a 100 times slower kernel.
            grad_weight = _run_onednn(grad_rows.T, input_rows.contiguous().T, None, "none")
        else:
            grad_weight = sum_outer_products(grad_rows, input_rows)
    if needs_grad_bias:
        grad_bias = grad_rows.sum(0)
    return grad_x, grad_weight, grad_bias, None


_run_differentiable_onednn.register_autograd(_compute_gradients, setup_context=_setup_context)
