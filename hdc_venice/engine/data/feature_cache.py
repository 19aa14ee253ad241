"""A disk cache of tensors by key. Its shards are written atomically and memory-mapped.

A shard is a safetensors file with several entries, whose tensors are named `<key>/<name>`.
"""

import functools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import open_atomic
from hdc_venice.utils.hashing import hash_to_hex

Entry = dict[str, Tensor]  # The tensors of one cache key, by name.

SHARD_NAME_LENGTH = 24  # In hex digits of the hash of a shard's keys.
MAX_OPEN_SHARDS = 4096


class _EntryLocation(NamedTuple):
    shard_path: Path
    tensor_names: list[str]


class FeatureCache:
    """Entries by key, in a directory that runs may share. A killed run loses at most one shard."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._locations: dict[str, _EntryLocation] = {}
        self.refresh_index()

    def refresh_index(self) -> None:
        """Index all shards again, including those that other processes have added."""
        self._locations.clear()
        for path in sorted(self.directory.glob("*.safetensors")):
            try:
                self._index_shard(path)
            except SafetensorError:  # The shard is damaged. Its entries will be computed again.
                path.unlink(missing_ok=True)

    def __contains__(self, key: str) -> bool:
        return key in self._locations

    def __getitem__(self, key: str) -> Entry:
        location = self._locations[key]
        shard = _open_shard(location.shard_path)
        return {name: shard.get_tensor(f"{key}/{name}") for name in location.tensor_names}

    def add_entries(self, entries: Mapping[str, Entry]) -> None:
        """Write `entries` as one shard."""
        tensors = {
            f"{key}/{name}": tensor.cpu().clone(memory_format=torch.contiguous_format)
            for key, entry in entries.items()
            for name, tensor in entry.items()
        }
        shard_name = hash_to_hex(" ".join(entries), length=SHARD_NAME_LENGTH)
        path = self.directory / f"{shard_name}.safetensors"
        with open_atomic(path) as file:
            file.write(safetensors.torch.save(tensors))
        self._index_shard(path)

    def require_disk_space(self, num_bytes: int) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(self.directory).free
        if num_bytes > free_bytes:
            raise InputError(
                f"{self.directory}: the features need {num_bytes / 1e9:.1f} GB, and "
                f"{free_bytes / 1e9:.1f} GB are free. Set HDC_VENICE_CACHE to a directory on a "
                "larger disk"
            )

    def _index_shard(self, path: Path) -> None:
        for qualified_name in safe_open(path, "numpy").keys():  # noqa: SIM118
            key, name = qualified_name.split("/")
            location = self._locations.setdefault(key, _EntryLocation(path, []))
            if location.shard_path == path:  # Otherwise an earlier shard has the same entry.
                location.tensor_names.append(name)


@functools.lru_cache(maxsize=MAX_OPEN_SHARDS)
def _open_shard(path: Path) -> safe_open:
    return safe_open(path, "pt")
