"""Tuning glibc's allocator. Its settings affect the whole process, so only commands change them."""

import ctypes
import functools
import os
import platform

# The parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@functools.cache
def reuse_freed_memory() -> None:
    """Make glibc keep freed memory for reuse by this process.

    By default it returns each large block to the system, and a network on a CPU then spends much
    of its time on page faults. This does nothing if `MALLOC_*` or `GLIBC_TUNABLES` is set.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never trim the heap.


def release_freed_memory() -> None:
    """Return the memory that glibc has kept to the system, once. This changes no setting."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
