"""The time of a training step of the HDC authors' Swin-T architecture, with generated weights."""

import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.baseline import build_baseline_job
from benchmarks.harness import (
    Measurement,
    Worker,
    flatten_settings,
    get_peak_memory,
    run_python,
    runs_gpu_cases,
    select_size,
)
from benchmarks.model import CONFIG_FILE, get_model_overrides, prepare_model_and_data
from hdc_venice.devices import DTYPES

RUN_DIRECTORY_NAME = "trained"
PAPER_BATCH_SIZE = 48  # That of the HDC paper.
NUM_CPU_STEPS = select_size(7, smoke_test=5)
NUM_GPU_STEPS = 60
GPU_BATCH_SIZE = 12


class TrainingCase(NamedTuple):
    entry_point: str  # "train_net.py" runs the script, and "pipeline.train" calls the function.
    batch_size: int
    dtype_name: str
    settings: Mapping[str, object] = {}

    def describe_step(self) -> str:
        details = [f"a step at batch {self.batch_size}", self.dtype_name]
        details += [f"{key} {value}" for key, value in self.settings.items()]
        return ", ".join([self.entry_point, *details])


EAGER_CASE = TrainingCase("pipeline.train", GPU_BATCH_SIZE, "bfloat16")
COMPILED_CASE = EAGER_CASE._replace(settings={"MODEL.HDC.TRAIN.COMPILE": True})


class TrainingUsage(NamedTuple):
    step_seconds: list[float]  # The mean seconds per step in each half of the run.
    peak_bytes: int


def _train_in_process(config_file: str, overrides: list[object], cache_directory: Path) -> int:
    from hdc_venice import reuse_freed_memory
    from hdc_venice.d2 import load_config
    from hdc_venice.engine import pipeline
    from hdc_venice.utils.logging import set_up_logging

    os.environ["HDC_VENICE_CACHE"] = str(cache_directory)
    set_up_logging(quiet=True)
    reuse_freed_memory()
    pipeline.train(load_config(config_file, [str(item) for item in overrides]))
    return get_peak_memory()


def run_training(
    case: TrainingCase,
    work_directory: Path,
    device: str,
    config_file: str,
    model_overrides: list[object],
) -> TrainingUsage:
    """Train in a new process, on the images of `prepare_model_and_data`."""
    run_directory = work_directory / RUN_DIRECTORY_NAME
    shutil.rmtree(run_directory, ignore_errors=True)
    settings = {
        "MODEL.DEVICE": device,
        "SOLVER.AMP.ENABLED": True,
        "MODEL.HDC.TRAIN.AMP_DTYPE": case.dtype_name,
        "DATASETS.TRAIN": work_directory / "distinct.jsonl",
        "DATASETS.TEST": (),
        "SOLVER.IMS_PER_BATCH": select_size(case.batch_size, smoke_test=2),
        "SOLVER.MAX_ITER": NUM_CPU_STEPS if device == "cpu" else NUM_GPU_STEPS,
        "OUTPUT_DIR": run_directory,
        **case.settings,
    }
    overrides = [*model_overrides, *flatten_settings(settings)]
    if case.entry_point == "train_net.py":
        usage = run_python("tools/train_net.py", "--config-file", config_file, *overrides)
        peak_bytes = usage.peak_bytes
    else:
        with Worker() as worker:
            peak_bytes = worker.call_function(
                _train_in_process, config_file, overrides, work_directory / "cache"
            )
    return TrainingUsage(_read_step_seconds(run_directory), peak_bytes)


def _train_released_model(case: TrainingCase, work_directory: Path, device: str) -> TrainingUsage:
    weights = prepare_model_and_data(work_directory)
    overrides = [*get_model_overrides(work_directory), "MODEL.WEIGHTS", weights]
    return run_training(case, work_directory, device, CONFIG_FILE, overrides)


def _read_step_seconds(run_directory: Path) -> list[float]:
    """Return the mean seconds per step in each half of a run."""
    # The first event includes the startup, and the last includes saving the checkpoint.
    events = EventAccumulator(str(run_directory)).Reload().Scalars("total_loss")[1:-1]
    boundaries = [events[0], events[len(events) // 2], events[-1]]
    return [
        (end.wall_time - start.wall_time) / (end.step - start.step)
        for start, end in itertools.pairwise(boundaries)
    ]


def _compare_with_baseline(case: TrainingCase, work_directory: Path, device: str) -> Measurement:
    seconds = []
    baseline_seconds = []
    with Worker() as baseline_worker:
        dtype = DTYPES[case.dtype_name]
        batch_size = select_size(case.batch_size, smoke_test=1)
        baseline_worker.set_job(build_baseline_job, device, batch_size, dtype)
        for _ in range(1 if runs_gpu_cases(device) else 2):
            # Each half of the run is paired with the baseline timing next to it.
            baseline_seconds.append(baseline_worker.time_job())
            usage = _train_released_model(case, work_directory, device)
            baseline_seconds.append(baseline_worker.time_job())
            seconds += usage.step_seconds
    return Measurement(case.describe_step(), seconds, baseline_seconds, usage.peak_bytes)


def benchmark_steps(work_directory: Path, device: str) -> Iterator[Measurement]:
    """Time a training step against that of `benchmarks.baseline`, in the same precision."""
    if runs_gpu_cases(device):
        cases = [EAGER_CASE]
    else:
        cases = [
            TrainingCase("train_net.py", 2, "float32"),
            TrainingCase("pipeline.train", 4, "float32"),
        ]
    for case in cases:
        yield _compare_with_baseline(case, work_directory, device)


def benchmark_compilation(work_directory: Path, device: str) -> Iterator[Measurement]:
    """Time a short run that compiles the blocks, and then a compiled step against the baseline."""
    prepare_model_and_data(work_directory)
    start_time = time.perf_counter()
    _train_released_model(COMPILED_CASE, work_directory, device)
    yield Measurement("a short run that compiles its blocks", [time.perf_counter() - start_time])
    yield _compare_with_baseline(COMPILED_CASE, work_directory, device)


def benchmark_end_to_end(work_directory: Path, device: str) -> Iterator[Measurement]:
    """Time `train_net.py` at the HDC paper's batch size.

    There is no comparison, as the baseline would not fit in GPU memory at the same time.
    """
    case = TrainingCase("train_net.py", PAPER_BATCH_SIZE, "bfloat16")
    usage = _train_released_model(case, work_directory, device)
    yield Measurement(f"train_net.py, a step at batch {case.batch_size}", usage.step_seconds)
    log = (work_directory / RUN_DIRECTORY_NAME / "log.txt").read_text()
    # detectron2 logs the mean of the last 20 steps. TensorBoard has the median, which hides bursts.
    data_seconds = float(re.findall(r"\bdata_time: ([\d.]+)", log)[-1])
    yield Measurement("of which it waits for data", [data_seconds])
