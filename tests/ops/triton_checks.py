"""Checks of the Triton kernels that need no GPU.

test_triton.py runs them in a subprocess, as Triton reads `TRITON_INTERPRET` when first imported.
"""

import sys

import torch
from torch.testing import assert_close

from hdc_venice.ops import (
    grid_signature_reference,
    ms_deform_attn_reference,
)
from hdc_venice.ops.deform import cuda as deform_cuda
from hdc_venice.ops.signature import cuda as signature_cuda
from tests.ops import cases


def check_in_interpreter():
    for shape in cases.MASK_SHAPES:
        for dtype in (torch.float32, torch.bfloat16):
            logits = (6 * cases.make_strided_tensor(shape, 0)).to(dtype)
            expected = grid_signature_reference(logits)
            actual = signature_cuda.launch_kernel(logits, torch.full_like(expected, torch.nan))
            assert_close(actual, expected, atol=1e-5, rtol=0)
    constant_logits = torch.full((480, 480), 3.0)
    expected = grid_signature_reference(constant_logits)
    actual = signature_cuda.launch_kernel(constant_logits, torch.empty_like(expected))
    assert_close(actual[:4], expected[:4], atol=1e-6, rtol=0)
    input_pairs = [[cases.make_attention_inputs(size)] * 2 for size in cases.ATTENTION_SIZES]
    input_pairs.append(
        cases.insert_extreme_locations(cases.make_attention_inputs(cases.ATTENTION_SIZES[0]))
    )
    for kernel_inputs, reference_inputs in input_pairs:
        output, grad, gradients = cases.run_with_gradients(
            ms_deform_attn_reference, reference_inputs
        )
        actual = deform_cuda.forward(*kernel_inputs), deform_cuda.backward(grad, *kernel_inputs)
        assert_close(actual, (output, gradients), atol=2e-4, rtol=1e-4)
    value, *other_inputs = cases.make_attention_inputs(cases.ATTENTION_SIZES[0])
    expected = ms_deform_attn_reference(value.half().float(), *other_inputs).half()
    assert_close(deform_cuda.forward(value.half(), *other_inputs), expected)


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    def compile_kernel(kernel, types, constants):
        signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
        for architecture in (80, 90):
            target = GPUTarget("cuda", architecture, 32)
            assert triton.compile(ASTSource(kernel, signature, constants), target=target).asm[
                "cubin"
            ]

    attention_constants = {
        "HEADS": 8,
        "CHANNELS": 32,
        "LEVELS": 3,
        "POINTS": 4,
        "QUERY_BLOCK": 32,
        "CHANNEL_BLOCK": 32,
    }
    signature_constants = {"SIZE": 679, "OWNED_STEPS": 7, "STEPS": 8, "CHUNK": 4}
    gradients = "grad_value", "grad_locations", "grad_weights"
    for dtype in ("*fp32", "*fp16", "*bf16"):
        types = {"logits": dtype, "out": "*fp32", "height": "i32", "width": "i32"}
        compile_kernel(signature_cuda.grid_signature_kernel, types, signature_constants)
        types = {"value": dtype, "out": dtype, "weights": dtype, "locations": "*fp32"}
        types |= {"shapes": "*i64", "num_cells": "i32", "num_queries": "i32"}
        compile_kernel(
            deform_cuda.ms_deform_attn_kernel,
            types,
            attention_constants | {"BACKWARD": False} | dict.fromkeys(gradients),
        )
        compile_kernel(
            deform_cuda.ms_deform_attn_kernel,
            types | dict.fromkeys(gradients, "*fp32"),
            attention_constants | {"BACKWARD": True},
        )
    # At launch, Triton turns an argument that is 1 into a constant.
    constants = signature_constants | {"height": 1, "width": 1}
    compile_kernel(
        signature_cuda.grid_signature_kernel, {"logits": "*fp32", "out": "*fp32"}, constants
    )


if __name__ == "__main__":
    {"interpret": check_in_interpreter, "compile": compile_for_gpus}[sys.argv[1]]()
