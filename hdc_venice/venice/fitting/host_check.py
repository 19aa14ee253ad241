"""Importing a user's host function, and checking that it has not changed since it began a cache.

A host function maps dataset records to the candidate masks that the Venice re-ranker chooses among.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from pathlib import Path

import torch

from hdc_venice.data import Record
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import StrPath
from hdc_venice.utils.hashing import hash_to_hex
from hdc_venice.venice.candidates import Candidates
from hdc_venice.venice.fitting.cache import read_first_shard
from hdc_venice.venice.samples import Samples

HostFunction = Callable[[list[Record]], Candidates]

# The tolerance on features and IoUs. It is loose, because another device or batch size rounds
# differently.
OUTPUT_TOLERANCE = 0.02


def import_host_function(name: str) -> HostFunction:
    """Import the value of `--host`, which has the form "module:function"."""
    try:
        return pkgutil.resolve_name(name)
    except (ValueError, AttributeError) as error:
        raise InputError(f"--host {name}: {error}") from error


def hash_host_code(host: HostFunction) -> str:
    """Hash the name of `host` and the source file that defines it."""
    host = inspect.unwrap(host)
    while isinstance(host, functools.partial):
        host = inspect.unwrap(host.func)
    definition = host if inspect.isroutine(host) else type(host)
    source_path = Path(getattr(inspect.getmodule(definition), "__file__", None) or "")
    source_code = source_path.read_bytes() if source_path.is_file() else b""
    return hash_to_hex(definition.__qualname__, source_code, length=16)


def require_same_outputs(
    directory: StrPath, produce_first_batch: Callable[[], Samples], source: str
) -> None:
    """Recompute the first samples of the cache in `directory`, and raise if they have changed.

    This detects what `hash_host_code` cannot: changed weights and changed imported modules.
    """
    stored_samples = read_first_shard(directory, source)
    if stored_samples is None:
        return
    current_samples = produce_first_batch()
    if _are_samples_close(current_samples, stored_samples):
        return
    # A mismatch proves nothing if the host is not deterministic.
    if _are_samples_close(current_samples, produce_first_batch()):
        raise InputError(
            f"{directory}: holds the cache of another host, because this one gives different "
            "outputs for its first samples. Use a new directory"
        )


def _are_samples_close(first: Samples, second: Samples) -> bool:
    if first.values.shape[1:] != second.values.shape[1:]:
        return False
    num_samples = min(first.num_samples, second.num_samples)
    return all(
        torch.allclose(
            actual[:num_samples].float(),
            expected[:num_samples].float(),
            rtol=OUTPUT_TOLERANCE,
            atol=OUTPUT_TOLERANCE,
        )
        for actual, expected in ((first.values, second.values), (first.ious, second.ious))
    )
