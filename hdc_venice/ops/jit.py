"""Compiling numba kernels, and running them alongside torch's own threads."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

_PARALLEL_LOCK = threading.Lock()
_IMPORTING_PID = os.getpid()

# Not "nnan" or "ninf": the kernels' bounds checks must still detect NaN and infinity.
_FAST_MATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}


def jit_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Like `numba.njit`, with the machine code cached on disk if a directory is writable."""
    options |= {"nogil": True, "fastmath": _FAST_MATH_FLAGS, "error_model": "numpy"}

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:
            return numba.njit(**options)(function)

    return compile_function


def run_kernel(
    parallel_kernel: Callable[..., None], serial_kernel: Callable[..., None], *arguments: Any
) -> None:
    """Run a kernel on as many threads as torch uses.

    Some of numba's threading layers crash in a forked child, which therefore runs `serial_kernel`.
    Some crash when two threads enter at once, hence the lock. One changes torch's thread count,
    which is therefore restored.
    """
    num_threads = torch.get_num_threads()
    if num_threads == 1 or os.getpid() != _IMPORTING_PID:
        serial_kernel(*arguments)
        return
    with _PARALLEL_LOCK:
        numba.set_num_threads(min(num_threads, numba.config.NUMBA_NUM_THREADS))
        if torch.get_num_threads() != num_threads:
            torch.set_num_threads(num_threads)
        parallel_kernel(*arguments)


def as_array(tensor: Tensor, dtype: torch.dtype) -> np.ndarray:
    """Return a CPU tensor as a contiguous array of `dtype`, without a copy if it is one already."""
    return tensor.detach().to(dtype).contiguous().numpy()
