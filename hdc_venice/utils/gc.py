"""Pausing garbage collection while many small objects are built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc() -> Iterator[None]:
    """Pause garbage collection. Parsing and importing create many objects, but no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def pause_gc_for_startup() -> Iterator[None]:
    """Pause garbage collection while a command imports modules and loads a model.

    The new objects then move to the oldest generation without being traversed. This undoes any
    earlier `gc.freeze()`, so library code must not use it.
    """
    with pause_gc():
        yield
        gc.freeze()
        gc.unfreeze()
