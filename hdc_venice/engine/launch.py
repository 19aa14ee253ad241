"""Launching a job whose processes communicate through detectron2's `comm`."""

import functools
import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from detectron2.utils import comm

from hdc_venice.utils.distributed import Cluster, run_distributed
from hdc_venice.utils.logging import redirect_stdout_to_stderr


def launch_job(
    job: Callable[[], None], cluster: Cluster, device: torch.device, modules: Sequence[str] = ()
) -> None:
    """Run `job` in every process of `cluster`, after importing `modules`."""
    run_distributed(cluster, functools.partial(_run_with_local_group, job), device, modules)


def _run_with_local_group(job: Callable[[], None]) -> None:
    # detectron2 0.6 lacks `comm.create_local_process_group`, so set the group directly.
    if dist.is_initialized():
        with redirect_stdout_to_stderr():
            comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(int(os.environ["LOCAL_WORLD_SIZE"]))
    job()
