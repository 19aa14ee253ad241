"""Interleaved timing. Each compared job has its own process, so that they share no allocator.

A job is a function without arguments whose calls are timed. A round measures each of the compared
jobs once, in turn, so that a change in the machine's load affects them alike.
"""

import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

# `make gpu DEVICE=cpu` sets this. The benchmarks that it runs then use tiny inputs and one round.
IS_SMOKE_TEST = bool(os.environ.get("HDC_VENICE_SMOKE_TEST"))
MIN_ROUND_SECONDS = 0.2  # A round repeats a short job for at least this long.
# The pause before a job is timed, as the previous job's OpenMP threads busy-wait for 0.2 s.
COOLDOWN_SECONDS = 0.25
CUDA_WARMUP_CALLS = 3  # The second call records a CUDA graph.
MAX_LOG_CHARACTERS = 3000
# The fork server imports these once, so that each worker starts quickly.
PRELOADED_MODULES = [
    "hdc_venice.predictor",
    "hdc_venice.engine.pipeline",
    "transformers.models.bert.modeling_bert",
    "transformers.models.mask2former.modeling_mask2former",
]

Job = Callable[[], object]

_job: Job  # Set in each worker process.


class Measurement(NamedTuple):
    """One row of a benchmark table."""

    name: str
    seconds: Sequence[float]  # One value for each round.
    reference_seconds: Sequence[float] = ()  # The same rounds of the job to compare with, if any.
    peak_bytes: int = 0

    def format_cells(self) -> list[str]:
        memory = f"{self.peak_bytes / 1e9:.2f} GB" if self.peak_bytes else ""
        median = _format_duration(statistics.median(self.seconds))
        if not self.reference_seconds:
            if len(self.seconds) > 1:
                fastest = _format_duration(min(self.seconds))
                slowest = _format_duration(max(self.seconds))
                median += f" ({fastest} to {slowest})"
            return [self.name, median, "", "", memory]
        reference_median = _format_duration(statistics.median(self.reference_seconds))
        pairs = zip(self.seconds, self.reference_seconds, strict=True)
        ratios = [reference / seconds for seconds, reference in pairs]
        ratio = f"{statistics.median(ratios):.3g}x ({min(ratios):.3g} to {max(ratios):.3g})"
        return [self.name, median, reference_median, ratio, memory]


class ProcessUsage(NamedTuple):
    seconds: float
    peak_bytes: int


def _format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def describe_machine(device: str) -> str:
    cpu_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = cpu_match[1] if cpu_match else platform.machine()
    details = [
        cpu_name,
        torch.backends.cpu.get_cpu_capability(),
        f"{torch.get_num_threads()} threads",
    ]
    if device != "cpu":
        details.append(torch.cuda.get_device_name())
    if IS_SMOKE_TEST:
        details.append("a smoke test with tiny inputs")
    return ", ".join([*details, f"torch {torch.__version__}"])


def select_size[Size](full_size: Size, *, smoke_test: Size) -> Size:
    """Return `smoke_test` in a smoke test, and `full_size` otherwise."""
    return smoke_test if IS_SMOKE_TEST else full_size


def runs_gpu_cases(device: str) -> bool:
    """Return whether to run the cases meant for a GPU. A smoke test runs them on the CPU."""
    return device != "cpu" or IS_SMOKE_TEST


def _get_process_context() -> multiprocessing.context.BaseContext:
    """Return "spawn" for a CPU benchmark, and otherwise the faster "forkserver".

    Preloaded imports would distort a worker's resident memory, which only CPU benchmarks report.
    """
    if not torch.cuda.is_available() and not IS_SMOKE_TEST:
        return multiprocessing.get_context("spawn")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that no import initializes CUDA.
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    return multiprocessing.get_context("forkserver")


class Worker(ProcessPoolExecutor):
    """A subprocess that holds one job to time."""

    def __init__(self) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        super().__init__(1, _get_process_context())

    def call_function(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.submit(function, *args, **kwargs).result()

    def set_job(self, build_job: Callable[..., Job], *args: Any, **kwargs: Any) -> Self:
        """Call `build_job` in the subprocess, and warm up the job that it returns."""
        self.call_function(_set_job, build_job, args, kwargs)
        return self

    def time_job(self) -> float:
        """Run one round, and return the median seconds of a call."""
        time.sleep(0 if torch.cuda.is_available() or IS_SMOKE_TEST else COOLDOWN_SECONDS)
        return self.call_function(_time_job)

    def get_peak_memory(self) -> int:
        return self.call_function(get_peak_memory)


def _set_job(build_job: Callable[..., Job], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    global _job
    _job = build_job(*args, **kwargs)
    for _ in range(CUDA_WARMUP_CALLS if torch.cuda.is_initialized() else 1):
        _job()


def _time_job() -> float:
    durations: list[float] = []
    while not durations or sum(durations) < select_size(MIN_ROUND_SECONDS, smoke_test=0):
        start = _read_synchronized_clock()
        _job()
        durations.append(_read_synchronized_clock() - start)
    return statistics.median(durations)


def _read_synchronized_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def read_proc_bytes(field_name: str, path: str = "/proc/self/status") -> int:
    """Read a field that a file under /proc gives in kB."""
    return 1024 * int(Path(path).read_text().split(f"{field_name}:")[1].split()[0])


def get_peak_memory() -> int:
    """Return this process's peak bytes: on the GPU if it uses one, and otherwise resident."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return read_proc_bytes("VmHWM")


def time_interleaved(*timers: Callable[[], float], num_rounds: int = 7) -> list[list[float]]:
    """Call all `timers` in each round, and return each timer's list of seconds."""
    results: list[list[float]] = [[] for _ in timers]
    for _ in range(select_size(num_rounds, smoke_test=1)):
        for timer, seconds in zip(timers, results, strict=True):
            seconds.append(timer())
    return results


def flatten_settings(settings: Mapping[str, object]) -> list[object]:
    """Return config overrides as alternating keys and values."""
    return [item for key_and_value in settings.items() for item in key_and_value]


def run_python(*arguments: object) -> ProcessUsage:
    """Run a new Python process. If it fails, raise an error with the end of its output."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read()[-MAX_LOG_CHARACTERS:])
    return ProcessUsage(time.perf_counter() - start, 1024 * usage.ru_maxrss)


def run_command(*arguments: object) -> ProcessUsage:
    return run_python("-m", "hdc_venice", *arguments)
