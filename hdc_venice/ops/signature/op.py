"""The registered operator for grid signatures: the features of a mask for the Venice re-ranker.

The kernels are imported on first use, as importing numba is slow and Triton may be missing.
"""

from typing import Any

import torch
from torch import Tensor

from hdc_venice.ops.signature.reference import (
    SIGNATURE_SIZE,
    get_output_dtype,
    grid_signature_reference,
)
from hdc_venice.ops.triton_support import has_triton


@torch.library.custom_op("hdc_venice::grid_signature", mutates_args=(), device_types="cpu")
def grid_signature(logits: Tensor) -> Tensor:
    """Compute the features of each mask in one pass over its pixels.

    Args:
        logits: (..., H, W) mask logits.

    Returns:
        (..., 679) in at least float32. The mean, maximum, area and standard deviation of the
        sigmoid come first. Then, for grids of size 4, 8 and 16: the cell means, the cell maxima
        and the boundary energy, which is the mean absolute difference between adjacent cell means.
    """
    from hdc_venice.ops.signature import cpu

    return cpu.launch_kernel(logits, _allocate_output(logits))


@grid_signature.register_kernel("cuda")
def _forward_cuda(logits: Tensor) -> Tensor:
    if not has_triton():
        return _allocate_output(logits).copy_(grid_signature_reference(logits))
    from hdc_venice.ops.signature import cuda

    with torch.cuda.device(logits.device):
        return cuda.launch_kernel(logits, _allocate_output(logits))


def _allocate_output(logits: Tensor) -> Tensor:
    if logits.dim() < 2 or 0 in logits.shape[-2:]:
        raise ValueError(f"logits must be (..., H, W) with H, W >= 1, got {list(logits.shape)}")
    return logits.new_empty(*logits.shape[:-2], SIGNATURE_SIZE, dtype=get_output_dtype(logits))


def _setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_gradient(ctx: Any, grad_output: Tensor) -> Tensor:
    # Venice trains on cached signatures, so this is not a hot path and needs no kernel.
    _, compute_vjp, *_ = torch.func.vjp(grid_signature_reference, *ctx.saved_tensors)
    (grad_logits,) = compute_vjp(grad_output)
    return grad_logits


grid_signature.register_fake(_allocate_output)
grid_signature.register_autograd(_compute_gradient, setup_context=_setup_context)
