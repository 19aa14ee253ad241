"""Locks between processes that share a directory."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

from hdc_venice.utils.files import remove_partial_files

logger = logging.getLogger(__name__)

_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def lock_directory(lock_path: Path, timeout: float = -1) -> Iterator[bool]:
    """Hold the lock file `lock_path`, which guards the directory that it is in.

    Args:
        timeout: the seconds until `filelock.Timeout` is raised. If negative, wait forever.

    Yields:
        False if the caller already held the lock, and otherwise True.
    """
    lock = create_file_lock(lock_path)
    if lock.is_locked:
        yield False
        return
    try:
        acquired = lock.acquire(timeout=0)
    except filelock.Timeout:
        logger.info(f"Waiting for another process to finish with {lock_path.parent}")
        acquired = lock.acquire(timeout)
    with acquired:
        remove_partial_files(lock_path.parent)
        yield True


def create_file_lock(path: Path) -> filelock.BaseFileLock:
    """Return this process's lock for `path`, which is reentrant within a thread.

    Some network file systems do not support `flock`. There, the lock is a marker file, which is
    reclaimed once the process that created it has exited.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.resolve(), is_singleton=True)
    try:
        with contextlib.suppress(filelock.Timeout), lock.acquire(timeout=0):
            pass
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        return filelock.SoftFileLock(f"{path.resolve()}.owner", is_singleton=True)
    return lock
