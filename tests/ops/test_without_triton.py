"""The CUDA operators fall back to plain torch if Triton has no C compiler."""

import pytest
import torch
from torch.testing import assert_close

from hdc_venice.ops import grid_signature, ms_deform_attn, triton_support
from hdc_venice.ops.deform import op as deform
from hdc_venice.ops.signature import op as signature
from tests.support import NEEDS_GPU


@pytest.fixture
def compiler_warnings(monkeypatch):
    """Hide the C compiler from Triton, and collect the warnings that are logged."""
    messages = []
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(triton_support.logger, "warning", messages.append)
    triton_support.has_triton.cache_clear()
    yield messages
    triton_support.has_triton.cache_clear()


def make_inputs(device="cpu"):
    torch.manual_seed(0)
    value = torch.randn(2, 16, 2, 8)
    locations = 3 * torch.rand(2, 5, 2, 2, 3, 2) - 1
    locations[0, 0, 0, 0, :, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    float_inputs = (
        x.to(device).requires_grad_() for x in (value, locations, torch.rand(2, 5, 2, 2, 3))
    )
    value, locations, weights = float_inputs
    return value, torch.tensor([[3, 4], [2, 2]]), locations, weights


def run_with_gradients(value, shapes, *samples):
    output = ms_deform_attn(value, shapes, *samples)
    return output, torch.autograd.grad(output, (value, *samples), output.detach())


def test_operators_fall_back_to_references_with_one_warning(compiler_warnings):
    output, gradients = run_with_gradients(*make_inputs())
    assert_close(deform._forward_cuda(*make_inputs()), output)
    assert_close(deform._backward_fallback(output, *make_inputs()), gradients, atol=1e-4, rtol=1e-4)
    logits = torch.randn(3, 20, 30)
    assert_close(signature._forward_cuda(logits), grid_signature(logits))
    assert len(compiler_warnings) == 1 and "C compiler" in compiler_warnings[0]


@NEEDS_GPU
def test_ms_deform_attn_runs_on_cuda_without_compiler(compiler_warnings):
    gpu_result = run_with_gradients(*make_inputs("cuda"))
    cpu_result = run_with_gradients(*make_inputs("cpu"))
    assert_close(gpu_result, cpu_result, atol=1e-4, rtol=1e-4, check_device=False)
    assert len(compiler_warnings) == 1
