"""Probes for the private torch symbols that the fast paths call. Any release may remove one."""

import functools
import operator

import torch

# Attribute paths below `torch`, for each fast path.
ONEDNN_LINEAR_SYMBOLS = ("ops.mkldnn._linear_pointwise", "ops.aten.threshold_backward")
PACKED_WEIGHT_SYMBOLS = (*ONEDNN_LINEAR_SYMBOLS, "ops.mkldnn._reorder_linear_weight")
INT8_SYMBOLS = (
    *ONEDNN_LINEAR_SYMBOLS,
    "ops.onednn.qlinear_prepack",
    "ops.onednn.qlinear_pointwise",
)
CUDA_GRAPH_SYMBOLS = ("_foreach_copy_",)


@functools.cache
def has_torch_symbols(*paths: str) -> bool:
    """Return whether `torch` has every attribute in `paths`, such as "cpu._is_vnni_supported"."""
    try:
        operator.attrgetter(*paths)(torch)
    except AttributeError:
        return False
    return True


def supports_bfloat16() -> bool:
    """Return whether oneDNN has bfloat16 kernels for this CPU. False if torch cannot tell."""
    return (
        has_torch_symbols("ops.mkldnn._is_mkldnn_bf16_supported")
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def supports_vnni() -> bool:
    """Return whether this CPU has the VNNI int8 instructions. False if torch cannot tell."""
    return has_torch_symbols("cpu._is_vnni_supported") and torch.cpu._is_vnni_supported()
