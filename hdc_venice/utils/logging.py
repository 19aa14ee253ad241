"""Progress goes to standard error and to the run's log. Standard output is for results."""

import logging
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hdc_venice.utils.errors import InputError

_LOGGER_NAMES = ("hdc_venice", "detectron2", "fvcore")
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        return f"[{self.formatTime(record, '%H:%M:%S')}] {prefix}{super().format(record).strip()}"


def _build_exception_filter(*hidden_types: type[Exception]) -> Callable[[logging.LogRecord], bool]:
    """Return a filter that drops the log records of exceptions of `hidden_types`.

    detectron2's training loop logs a traceback for every error, but an input error needs none.
    """

    def should_log(record: logging.LogRecord) -> bool:
        if not record.exc_info:
            return True
        _, exception, _ = record.exc_info
        return not isinstance(exception, hidden_types)

    return should_log


def set_up_logging(*, quiet: bool = False) -> None:
    """Log to standard error. This replaces existing handlers, so library code must not call it."""
    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(_build_exception_filter(InputError, OSError))
    handler.setFormatter(_Formatter())
    for logger in map(logging.getLogger, _LOGGER_NAMES):
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.ERROR if quiet else logging.INFO)


@contextmanager
def log_to_file(file: Path) -> Iterator[None]:
    """Also write the log to `file` within the block."""
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    # Unlike the filter for standard error, this one keeps the traceback of an `OSError`.
    handler.addFilter(_build_exception_filter(InputError))
    handler.setFormatter(_Formatter())
    loggers = [logging.getLogger(name) for name in _LOGGER_NAMES]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    except OSError:
        logging.getLogger("hdc_venice").exception("The run failed.")
        raise
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.close()


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect file descriptor 1 to standard error, so that Gloo's logs stay out of the results."""
    sys.stdout.flush()
    original_stdout = os.dup(_STDOUT_DESCRIPTOR)
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
    try:
        yield
    finally:
        os.dup2(original_stdout, _STDOUT_DESCRIPTOR)
        os.close(original_stdout)


def silence_closed_pipes() -> bool:
    """Discard further output to pipes that were closed, as by `head`. Returns whether any was."""
    poller = select.poll()
    for descriptor in (_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR):
        poller.register(descriptor, select.POLLERR | select.POLLHUP)
    closed_pipes = poller.poll(0)
    for descriptor, _ in closed_pipes:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return bool(closed_pipes)
