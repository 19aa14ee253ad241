"""Estimating the duration of a run before it starts."""

import time
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode

from hdc_venice.d2.meta_arch import HDC
from hdc_venice.devices import precision
from hdc_venice.engine.data.loader import BatchDataset
from hdc_venice.utils.seeding import fork_torch_rng

# A trial is one timed forward and backward pass. Its batch size grows by TRIAL_GROWTH_FACTOR until
# it takes MIN_TRIAL_SECONDS. A longer trial hardly improves the estimate.
MIN_TRIAL_SECONDS = 0.5
TRIAL_GROWTH_FACTOR = 4
SECONDS_PER_UNIT = {"days": 86400, "hours": 3600, "minutes": 60}


def measure_seconds_per_sample(
    cfg: CfgNode,
    model: HDC,
    batch_dataset: BatchDataset,
    record_indices: Sequence[int],
    dtype: torch.dtype,
) -> float:
    """Time forward and backward passes on growing prefixes of one batch. The model is unchanged.

    Args:
        record_indices: this process's records of one training step.
    """
    train_cfg = cfg.MODEL.HDC.TRAIN
    max_batch_size = len(record_indices) // train_cfg.ACCUMULATION
    saved_buffers = [buffer.clone() for buffer in model.buffers()]

    def time_trial(batch_size: int) -> float:
        inputs = model.collate_inputs(batch_dataset.load_uncached(record_indices[:batch_size]))
        if batch_dataset.features:
            inputs = batch_dataset.features.encode_batch(model, inputs)
        start_time = time.perf_counter()
        with precision(model.device, dtype):
            loss = sum(model(inputs).values())
        loss.backward()
        loss.item()  # Waits for the GPU.
        return time.perf_counter() - start_time

    model.train()
    with fork_torch_rng(model.device, 0):
        batch_size = min(max(train_cfg.SENTENCES_PER_IMAGE, train_cfg.RUN_LENGTH), max_batch_size)
        time_trial(batch_size)  # A warm-up, which also compiles kernels.
        seconds = time_trial(batch_size)
        while seconds < MIN_TRIAL_SECONDS and batch_size < max_batch_size:
            batch_size = min(TRIAL_GROWTH_FACTOR * batch_size, max_batch_size)
            seconds = time_trial(batch_size)
    model.zero_grad()
    for buffer, saved_buffer in zip(model.buffers(), saved_buffers, strict=True):
        buffer.copy_(saved_buffer)
    return seconds / batch_size


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that gives a value of at least 2."""
    for unit, unit_seconds in SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"
