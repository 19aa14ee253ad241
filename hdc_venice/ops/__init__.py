"""Fused operators. Each has a torch reference, a numba kernel (CPU) and a Triton kernel (CUDA)."""

from hdc_venice.ops.deform.op import ms_deform_attn
from hdc_venice.ops.deform.reference import ms_deform_attn_reference
from hdc_venice.ops.signature.op import grid_signature
from hdc_venice.ops.signature.reference import grid_signature_reference

__all__ = [
    "grid_signature",
    "grid_signature_reference",
    "ms_deform_attn",
    "ms_deform_attn_reference",
]
