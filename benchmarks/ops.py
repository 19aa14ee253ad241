"""The fused operators against their reference implementations in eager torch.

`grid_signature` computes the Venice re-ranker's features of a mask. `ms_deform_attn` is the
multi-scale deformable attention of HDC's pixel decoder.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import (
    Job,
    Measurement,
    Worker,
    runs_gpu_cases,
    select_size,
    time_interleaved,
)
from hdc_venice import ops

# The total size of a large case's masks. It saturates a GPU, so that bandwidth limits the time.
LARGE_INPUT_BYTES = select_size(4 * 10**9, smoke_test=5 * 10**6)

# The sizes of the pixel decoder.
LEVEL_STRIDES = (32, 16, 8)
NUM_HEADS = 8
HEAD_DIM = 32
NUM_POINTS = 4


def _build_signature_job(device: str, num_masks: int, mask_size: int, *, is_fused: bool) -> Job:
    logits = 4 * torch.randn(num_masks, mask_size, mask_size, device=device)
    compute_signature = ops.grid_signature if is_fused else ops.grid_signature_reference
    return lambda: compute_signature(logits)


def _build_attention_job(
    device: str, batch_size: int, image_size: int, with_backward: bool, *, is_fused: bool
) -> Job:
    """Return a job of deformable attention on random inputs.

    Each query samples a few cells away from its own location, as in the pixel decoder.
    """
    image_size = select_size(image_size, smoke_test=64)
    level_sizes = [image_size // stride for stride in LEVEL_STRIDES]
    spatial_shapes = torch.tensor([[size, size] for size in level_sizes])
    centers = torch.cat([_compute_cell_centers(size) for size in level_sizes])
    num_queries = len(centers)
    weight_shape = (batch_size, num_queries, NUM_HEADS, len(LEVEL_STRIDES), NUM_POINTS)
    offsets = 2 * torch.randn(*weight_shape, 2) / spatial_shapes[:, None]
    cpu_inputs = (
        torch.randn(batch_size, num_queries, NUM_HEADS, HEAD_DIM),
        centers[:, None, None, None] + offsets,
        torch.rand(weight_shape),
    )
    inputs = [tensor.to(device).requires_grad_(with_backward) for tensor in cpu_inputs]
    value, locations, weights = inputs
    output_gradient = torch.randn_like(value).flatten(2)
    device_shapes = spatial_shapes.to(device)

    def run_attention() -> object:
        if is_fused:
            output = ops.ms_deform_attn(value, device_shapes, locations, weights)
        else:
            output = ops.ms_deform_attn_reference(value, spatial_shapes, locations, weights)
        return torch.autograd.grad(output, inputs, output_gradient) if with_backward else output

    return run_attention


def _compute_cell_centers(size: int) -> torch.Tensor:
    """Return the (size², 2) normalized x and y of a square grid's cells."""
    return (torch.cartesian_prod(torch.arange(size), torch.arange(size)).flip(1) + 0.5) / size


def _generate_cases(device: str) -> Iterator[tuple[str, Callable[..., Job]]]:
    """Yield each case's name, and a function that takes `is_fused` and returns the case's job."""
    for num_masks, mask_size in ((10, 120), (320, 120), (10, 480), (3, 250)):
        name = f"grid_signature, {num_masks} x {mask_size}²"
        yield name, partial(_build_signature_job, device, num_masks, mask_size)
    attention_sizes = [(1, 480), (4, 320)]
    if runs_gpu_cases(device):
        attention_sizes.append((16, 480))
        for mask_size in (64, 120, 160, 250, 480, 1024):
            num_masks = LARGE_INPUT_BYTES // (torch.float32.itemsize * mask_size**2)
            name = f"grid_signature, {num_masks} x {mask_size}², {LARGE_INPUT_BYTES / 1e9:.0f} GB"
            yield name, partial(_build_signature_job, device, num_masks, mask_size)
    for batch_size, image_size in attention_sizes:
        for mode, with_backward in (("forward", False), ("with backward", True)):
            name = f"ms_deform_attn, {mode}, {batch_size} x {image_size}²"
            yield name, partial(_build_attention_job, device, batch_size, image_size, with_backward)


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    num_rounds = 5 if device == "cpu" else 3
    with Worker() as fused_worker, Worker() as reference_worker:
        for name, build_job in _generate_cases(device):
            fused_worker.set_job(build_job, is_fused=True)
            reference_worker.set_job(build_job, is_fused=False)
            timers = (fused_worker.time_job, reference_worker.time_job)
            yield Measurement(name, *time_interleaved(*timers, num_rounds=num_rounds))
