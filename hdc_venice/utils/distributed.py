"""Running a job in one process or many: on GPUs or CPUs, by itself or under torchrun."""

import argparse
import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

from hdc_venice.utils.allocator import reuse_freed_memory
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.logging import redirect_stdout_to_stderr, set_up_logging
from hdc_venice.utils.modules import import_modules
from hdc_venice.utils.signals import StopRequested, defer_signals, handle_stop_signals, raise_stop

# The timeout of collective operations. It is long because the other ranks wait while rank 0 fits
# the Venice re-ranker, or while a slower rank finishes a test.
TIMEOUT = timedelta(hours=6)


class Cluster(NamedTuple):
    """The processes of a job, as detectron2's launch flags describe them."""

    processes_per_machine: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> "Cluster":
        return cls(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather[Value](value: Value) -> list[Value]:
    """Return the `value` of every process, in the order of their ranks."""
    values = [value] * get_world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def run_distributed(
    cluster: Cluster, job: Callable[[], None], device: torch.device, modules: Sequence[str] = ()
) -> None:
    """Run `job`, which must be picklable, in every process, after importing `modules`."""
    job = functools.partial(_set_up_process_and_run, job, modules)
    if device.index is not None and device.type == "cuda":
        if cluster.processes_per_machine > 1 or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
            raise InputError(
                f"{device} is one GPU, but each process needs its own. Use cuda, and choose the "
                "GPUs with CUDA_VISIBLE_DEVICES"
            )
        torch.cuda.set_device(device)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _run_in_process_group(int(os.environ["LOCAL_RANK"]), job, _read_torchrun_cluster(), device)
    elif cluster.processes_per_machine < 1 or not 0 <= cluster.machine_rank < cluster.num_machines:
        raise InputError("--num-gpus must be at least 1, and --machine-rank below --num-machines")
    elif cluster.processes_per_machine * cluster.num_machines == 1:
        job()
    else:
        _spawn_workers(job, cluster, device)


def _read_torchrun_cluster() -> Cluster:
    local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
    return Cluster(
        processes_per_machine=local_world_size,
        num_machines=int(os.environ["WORLD_SIZE"]) // local_world_size,
        machine_rank=int(os.environ["RANK"]) // local_world_size,
        dist_url="env://",
    )


def _set_up_process_and_run(job: Callable[[], None], modules: Sequence[str]) -> None:
    set_up_logging(quiet=get_rank() > 0)
    reuse_freed_memory()
    import_modules(modules)
    job()


def _run_in_process_group(
    local_rank: int, job: Callable[[], None], cluster: Cluster, device: torch.device
) -> None:
    local_world_size = cluster.processes_per_machine
    if device.type == "cuda":
        torch.cuda.set_device(local_rank)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_world_size))
    with redirect_stdout_to_stderr():
        dist.init_process_group(
            backend="nccl" if device.type == "cuda" else "gloo",
            init_method=cluster.dist_url,
            timeout=TIMEOUT,
            world_size=cluster.num_machines * local_world_size,
            rank=cluster.machine_rank * local_world_size + local_rank,
        )
    os.environ["LOCAL_WORLD_SIZE"] = str(local_world_size)  # As torchrun sets it.
    job()
    # Synchronize with a barrier, not `all_gather`: Gloo's thread would free the gathered tensors
    # during interpreter exit, which aborts the process.
    dist.barrier()
    dist.destroy_process_group()


class _WorkerFailure(NamedTuple):
    """An expected exception in a worker, which the parent raises again without a traceback."""

    message: str
    is_stop_request: bool


def _spawn_workers(job: Callable[[], None], cluster: Cluster, device: torch.device) -> None:
    num_workers = cluster.processes_per_machine
    if cluster.dist_url == "auto" and cluster.num_machines > 1:
        raise InputError("several machines need --dist-url tcp://HOST:PORT, naming the first")
    if device.type == "cuda" and num_workers > torch.cuda.device_count():
        raise InputError(
            f"--num-gpus is {num_workers}, but there are {torch.cuda.device_count()} GPUs. "
            "Lower it, or check CUDA_VISIBLE_DEVICES"
        )
    received_signals: list[int] = []

    def forward_signal(signal_number: int) -> None:
        received_signals.append(signal_number)
        for child in multiprocessing.active_children():
            child.terminate()

    failures: list[_WorkerFailure] = []
    with tempfile.TemporaryDirectory() as directory, handle_stop_signals(forward_signal):
        if cluster.dist_url == "auto":
            cluster = cluster._replace(dist_url=Path(directory, "rendezvous").as_uri())
        try:
            with _open_failure_queue(failures) as queue:
                worker_job = functools.partial(_run_and_report_failure, job, queue)
                arguments = (worker_job, cluster, device)
                torch.multiprocessing.spawn(_run_in_process_group, arguments, num_workers)
        except ProcessException as error:
            _raise_reported_failure(failures, received_signals)
            raise ChildProcessError(
                f"a process of the job ended, so the others were stopped: {error}"
            ) from error


@contextmanager
def _open_failure_queue(failures: list[_WorkerFailure]) -> Iterator[SimpleQueue]:
    """Yield a queue whose items are appended to `failures` by the end of the block.

    A thread reads it meanwhile, because a message longer than the pipe's buffer blocks its sender.
    """
    queue: SimpleQueue = multiprocessing.get_context("spawn").SimpleQueue()
    reader = threading.Thread(target=failures.extend, args=(iter(queue.get, None),), daemon=True)
    reader.start()
    try:
        yield queue
    finally:
        queue.put(None)
        reader.join()
        queue.close()


def _run_and_report_failure(job: Callable[[], None], queue: SimpleQueue) -> None:
    try:
        with handle_stop_signals(raise_stop):
            job()
    except (InputError, OSError, StopRequested) as error:
        # Being terminated during `put` would leave the queue locked, with half a message in it.
        with defer_signals():
            queue.put(_WorkerFailure(str(error), isinstance(error, StopRequested)))
        sys.exit(1)


def _raise_reported_failure(
    failures: Sequence[_WorkerFailure], received_signals: Sequence[int]
) -> None:
    """Raise the first error that a worker reported, or else the first stop request.

    Errors take precedence, because one worker's error makes the others report stop requests.
    """
    for failure in failures:
        if not failure.is_stop_request:
            raise InputError(failure.message)
    if failures:
        signal_number = received_signals[0] if received_signals else signal.SIGTERM
        raise StopRequested(failures[0].message, signal_number)
