"""Progress bars on standard error, which appear only after a delay."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_MIN_DELAY_SECONDS = 2
_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_FILE_INTERVAL_SECONDS = 30  # Each update adds a line to a log file.


class _ProgressBar(tqdm):
    def __del__(self) -> None:
        # A stop signal can interrupt `tqdm.__init__`, which leaves attributes unset.
        with contextlib.suppress(AttributeError):
            self.close()


def show_progress(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """Return a progress bar over `items`. `options` are passed to `tqdm`."""
    interval = _TERMINAL_INTERVAL_SECONDS if sys.stderr.isatty() else _LOG_FILE_INTERVAL_SECONDS
    delay = max(_MIN_DELAY_SECONDS, interval)
    return _ProgressBar(items, label, delay=delay, mininterval=interval, leave=False, **options)
