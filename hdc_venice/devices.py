"""Choosing the device, the precision and the number of loader workers."""

import logging
import os
import shutil
import sys
from contextlib import AbstractContextManager

import torch

from hdc_venice.utils.errors import InputError, format_list

logger = logging.getLogger(__name__)

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int8")}
# The bounds of the default number of data loader workers.
MIN_WORKERS = 2
MAX_WORKERS = 8  # Each holds two batches in shared memory.


def describe_unusable_gpu() -> str:
    """Explain why torch cannot use this machine's GPU. Empty if it can, or if there is no GPU."""
    if not shutil.which("nvidia-smi"):
        return ""
    if torch.version.cuda:
        is_gpu_disabled = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if is_gpu_disabled or torch.cuda.is_available():
            return ""
        return (
            f"This machine has an NVIDIA driver, but torch's build for CUDA {torch.version.cuda} "
            "cannot use a GPU. Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists a GPU and "
            "at least that CUDA version"
        )
    return (
        "This machine has an NVIDIA driver, but torch was built for the CPU only. "
        'The README\'s section "On a GPU" says how to get a CUDA build'
    )


def choose_device(requested_device: torch.device | str | None = None) -> torch.device:
    """Validate `requested_device`. For None, return a GPU if there is one, or else the CPU."""
    if requested_device is None:
        if reason := describe_unusable_gpu():
            logger.warning(f"{reason}. Running on the CPU.")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(requested_device)
    except RuntimeError as error:
        raise InputError(
            f"{requested_device!r} is not a device: use cpu, cuda or cuda:N"
        ) from error
    is_existing_gpu = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
    if device.type != "cpu" and not is_existing_gpu:
        message = f"the device {requested_device} is not available. {describe_unusable_gpu()}"
        raise InputError(message.strip())
    return device


def choose_num_workers() -> int:
    """Return the default number of loader workers: all but one of the cores for each GPU."""
    if not torch.cuda.device_count():
        return MIN_WORKERS  # The network needs the cores, and takes far longer than loading.
    # A scheduler such as Slurm may grant only some of the machine's cores.
    num_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(max(num_cores // torch.cuda.device_count() - 1, MIN_WORKERS), MAX_WORKERS)


def copy_to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Copy a tensor to a device. Pinning it avoids a wait for the GPU's queued work."""
    use_pinned_memory = tensor.is_cpu and torch.device(device).type == "cuda"
    if use_pinned_memory:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=use_pinned_memory)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype of a name.

    "auto" is half precision on a GPU, and float32 on a CPU, where half precision can be several
    times slower.
    """
    if name == "auto" and device.type == "cuda":
        return torch.bfloat16 if has_fast_bfloat16(device) else torch.float16
    if name not in ("auto", *DTYPES):
        raise InputError(f"the precision must be one of auto, {format_list(DTYPES)}, not {name!r}")
    return DTYPES.get(name, torch.float32)


def precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    """Return an autocast context for a half-precision `dtype`. Other dtypes disable autocast."""
    is_mixed = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)
