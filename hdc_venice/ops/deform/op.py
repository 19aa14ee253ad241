"""The registered operator for multi-scale deformable attention, as in Deformable DETR.

The kernels are imported on first use, as importing numba is slow and Triton may be missing.

Shapes: B batch, S cells of all levels, Q queries, M heads, D channels, L levels, P points.
"""

from typing import Any

import torch
from torch import Tensor

from hdc_venice.ops.deform.reference import ms_deform_attn_reference
from hdc_venice.ops.triton_support import has_triton


@torch.library.custom_op("hdc_venice::ms_deform_attn", mutates_args=(), device_types="cpu")
def ms_deform_attn(
    value: Tensor, spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """Sum bilinear samples of several feature maps.

    Args:
        value: (B, S, M, D) the levels, flattened row by row and concatenated.
        spatial_shapes: (L, 2) each level's height and width.
        sampling_locations: (B, Q, M, L, P, 2) x and y, from 0 to 1 across a level. A location
            outside the level, or one that is not finite, samples zeros.
        attention_weights: (B, Q, M, L, P).

    Returns:
        (B, Q, M D), in the dtype of `value`.
    """
    from hdc_venice.ops.deform import cpu

    _check_shapes(value, spatial_shapes, sampling_locations, attention_weights)
    return cpu.forward(value, spatial_shapes, sampling_locations, attention_weights)


@ms_deform_attn.register_kernel("cuda")
def _forward_cuda(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    _check_shapes(value, shapes, locations, weights)
    if not has_triton():
        return _forward_fallback(value, shapes, locations, weights)
    from hdc_venice.ops.deform import cuda

    with torch.cuda.device(value.device):
        return cuda.forward(value, shapes, locations, weights)


@torch.library.custom_op("hdc_venice::ms_deform_attn_backward", mutates_args=(), device_types="cpu")
def _ms_deform_attn_backward(
    grad: Tensor, value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `value`, `locations` and `weights`, given that of the output."""
    from hdc_venice.ops.deform import cpu

    return cpu.backward(grad, value, shapes, locations, weights)


@_ms_deform_attn_backward.register_kernel("cuda")
def _backward_cuda(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from hdc_venice.ops.deform import cuda

    with torch.cuda.device(grad.device):
        return cuda.backward(grad, *inputs)


def _forward_fallback(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Run the reference with the kernels' precision, and with zeros for non-finite locations."""
    compute_dtype = torch.promote_types(value.dtype, torch.float32)
    locations = locations.to(compute_dtype).nan_to_num(-1).clamp(-1, 2)
    with torch.autocast(value.device.type, enabled=False):
        output = ms_deform_attn_reference(
            value.to(compute_dtype), shapes, locations, weights.to(compute_dtype)
        )
    return output.to(value.dtype).contiguous()


def _backward_fallback(
    grad: Tensor, value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    value = value.detach().requires_grad_()
    locations = locations.detach().requires_grad_()
    weights = weights.detach().requires_grad_()
    with torch.enable_grad():
        output = _forward_fallback(value, shapes, locations, weights)
        return torch.autograd.grad(output, (value, locations, weights), grad)


def _check_shapes(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> None:
    if not (
        value.dim() == 4
        and weights.dim() == 5
        and locations.shape == (*weights.shape, 2)
        and shapes.shape == (weights.shape[3], 2)
        and (value.shape[0], value.shape[2]) == (weights.shape[0], weights.shape[2])
    ):
        actual_shapes = [list(tensor.shape) for tensor in (value, shapes, locations, weights)]
        raise ValueError(
            "expected value (B, S, M, D), shapes (L, 2), locations (B, Q, M, L, P, 2) and "
            f"weights (B, Q, M, L, P), got {actual_shapes}"
        )
    # Reading a CUDA tensor would synchronize the GPU, so the CUDA kernel masks its loads instead.
    if shapes.is_cpu:
        level_shapes = shapes.tolist()
        num_cells = sum(height * width for height, width in level_shapes)
        if any(min(shape) < 1 for shape in level_shapes) or num_cells != value.shape[1]:
            raise ValueError(
                f"spatial_shapes {level_shapes} do not add up to {value.shape[1]} cells"
            )


@ms_deform_attn.register_fake
def _forward_fake(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return value.new_empty(value.shape[0], locations.shape[1], value.shape[2] * value.shape[3])


@_ms_deform_attn_backward.register_fake
def _backward_fake(
    grad: Tensor, value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (value, locations, weights))


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
    backward = _ms_deform_attn_backward if grad.is_cpu or has_triton() else _backward_fallback
    grad_value, grad_locations, grad_weights = backward(grad, *ctx.saved_tensors)
    return grad_value, None, grad_locations, grad_weights


ms_deform_attn.register_autograd(_compute_gradients, setup_context=_setup_context)
