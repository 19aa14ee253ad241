"""Stopping cleanly on SIGTERM and on Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SIGNAL_EXIT_STATUS_BASE = 128  # Shells add the signal number to this.


class StopRequested(BaseException):
    """A signal stopped the run, which has saved its state. Like `SystemExit`, it is no error."""

    def __init__(self, message: str, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.exit_status = _SIGNAL_EXIT_STATUS_BASE + signal_number


def raise_stop(signal_number: int) -> NoReturn:
    """Raise `StopRequested`. This suits work that saves incrementally or is quick to repeat."""
    raise StopRequested("Stopped. Every file that was written is complete.", signal_number)


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Within the block, call `handler` with the signal number on SIGTERM and on Ctrl-C."""
    previous_handlers = {}
    # Only the main thread may set signal handlers.
    if threading.current_thread() is threading.main_thread():
        for stop_signal in _STOP_SIGNALS:
            previous_handlers[stop_signal] = signal.signal(
                stop_signal, lambda signal_number, _: handler(signal_number)
            )
    try:
        yield
    finally:
        for stop_signal, previous_handler in previous_handlers.items():
            signal.signal(stop_signal, previous_handler)


@contextmanager
def collect_signals(on_first_signal: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """Collect stop signals in a list instead of exiting. A second Ctrl-C stops immediately."""
    received_signals: list[int] = []

    def record_signal(signal_number: int) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise_stop(signal_number)
        received_signals.append(signal_number)
        if len(received_signals) == 1:
            on_first_signal()

    with handle_stop_signals(record_signal):
        yield received_signals


@contextmanager
def defer_signals() -> Iterator[None]:
    """Delay stop signals until the block ends. Processes started inside it have them blocked."""
    with collect_signals() as received_signals:
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    for signal_number in received_signals:
        signal.raise_signal(signal_number)
