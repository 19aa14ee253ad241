"""The machine's peak bandwidth and FLOP rate, and the lower bound on the model's time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Job, Measurement, Worker, time_interleaved
from benchmarks.model import TYPICAL_EXPRESSION, prepare_model_and_data
from hdc_venice.acceleration import linear
from hdc_venice.devices import DTYPES

MATRIX_SIZE = 4096
BYTES_PER_COPY = 2**29
NUM_COPIES = 8


def _build_matmul_job(device: str, dtype_name: str) -> Job:
    inputs, weight = torch.randn(
        2, MATRIX_SIZE, MATRIX_SIZE, device=device, dtype=DTYPES[dtype_name]
    )
    return lambda: linear.linear(inputs, weight)


def _build_copy_job(device: str) -> Job:
    source, target = torch.randn(2, BYTES_PER_COPY // torch.float32.itemsize, device=device)
    return lambda: [target.copy_(source) for _ in range(NUM_COPIES)]


def _count_flops(weights: Path, device: str) -> dict[str, float]:
    """Return the FLOPs of a prediction, per expression, and of a training step, by row name."""
    from hdc_venice.d2 import load_model

    linear._ONEDNN_IS_FASTER = False  # `FlopCounterMode` does not count oneDNN's operator.
    sample = {
        "image": torch.zeros(3, 480, 480, dtype=torch.uint8),
        "expression": TYPICAL_EXPRESSION,
        "mask": torch.zeros(480, 480, dtype=torch.bool),
        "categories": [],
    }
    flop_counts = {}
    model = load_model(weights).to(device).requires_grad_(False)
    for name, num_expressions in (("one expression", 1), ("each of eight", 8)):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model([sample] * num_expressions)
        flop_counts[name] = counter.get_total_flops() / num_expressions
    model = load_model(weights).to(device).train()
    with FlopCounterMode(display=False) as counter:
        sum(model([sample]).values()).backward()
    flop_counts["a training step at batch 2"] = 2 * counter.get_total_flops()
    return flop_counts


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    with Worker() as worker:
        worker.set_job(_build_copy_job, device)
        (seconds,) = time_interleaved(worker.time_job, num_rounds=3)
        bytes_per_second = 2 * NUM_COPIES * BYTES_PER_COPY / min(seconds)
        yield Measurement(f"copy, reading and writing {bytes_per_second / 1e9:.0f} GB/s", seconds)
        flop_rates = {}
        for dtype_name in ("bfloat16", "float32"):
            worker.set_job(_build_matmul_job, device, dtype_name)
            (seconds,) = time_interleaved(worker.time_job, num_rounds=3)
            flop_rates[dtype_name] = 2 * MATRIX_SIZE**3 / min(seconds)
            name = f"matrix product in {dtype_name}, {flop_rates[dtype_name] / 1e9:,.0f} GFLOP/s"
            yield Measurement(name, seconds)
        weights = prepare_model_and_data(work_directory)
        for name, flop_count in worker.call_function(_count_flops, weights, device).items():
            min_seconds = flop_count / flop_rates["float32"]
            yield Measurement(f"{name}, {flop_count / 1e9:.0f} GFLOP at that rate", [min_seconds])
