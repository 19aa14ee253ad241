"""Caches of labeled samples, so that the host runs once and Venice can be fitted many times.

On disk, a cache is a directory with `cache.json` and safetensors shards of `SHARD_SIZE` samples.

The host is the model whose candidate masks Venice re-ranks, and the default is its own prediction.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hdc_venice.data.fields import get_field
from hdc_venice.devices import copy_to_device
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import StrPath, open_atomic, read_json, write_json
from hdc_venice.utils.progress import show_progress
from hdc_venice.venice.baselines import ScalarFeatures
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.features import SCALAR_COLUMNS, Features
from hdc_venice.venice.model import Host
from hdc_venice.venice.samples import Samples
from hdc_venice.weights import build_format_header, check_format, read_tensors

SHARD_SIZE = 512
MANIFEST_FILE = "cache.json"
CACHE_FORMAT = "feature cache"
# After this many samples are read, the shards are memory-mapped again to release their pages.
MAX_READS_PER_MAPPING = 16_384
SCALAR_BATCH_SIZE = 4096
# `Cache.copy_features_to_gpu` uses at most this fraction of the free GPU memory.
MAX_GPU_MEMORY_FRACTION = 0.25


def build_cache(
    directory: StrPath,
    num_samples: int,
    produce_samples: Callable[[range], Iterable[Samples]],
    *,
    host: str = "",
    source: str = "",
    process: tuple[int, int] = (0, 1),
) -> None:
    """Write a cache for `Cache.open`. Existing shards are kept, so an interrupted job resumes.

    Args:
        directory: where to write it.
        num_samples: the total number of samples.
        produce_samples: maps a range of sample indices to those samples, in order, as batches of
            any size from `label`.
        host: the fingerprint of the host's weights.
        source: any text that identifies the data.
        process: the rank of this process, and the number of processes that share the shards.

    Raises:
        InputError: if `directory` holds a cache with another `num_samples`, `host` or `source`.
    """
    directory = Path(directory)
    rank, world_size = process
    manifest_path = directory / MANIFEST_FILE
    manifest = {
        **build_format_header(CACHE_FORMAT),
        "samples": num_samples,
        "shard_size": SHARD_SIZE,
        "host": host,
        "source": source,
    }
    if manifest_path.exists() and read_json(manifest_path) != manifest:
        raise InputError(
            f"{directory}: holds the cache of another host, dataset or protocol. Use a new "
            "directory"
        )
    if rank == 0:
        write_json(manifest_path, manifest)
    shard_indices = range(rank, math.ceil(num_samples / SHARD_SIZE), world_size)
    for shard_index in show_progress(shard_indices, "Caching", unit="shard", disable=rank > 0):
        path = _get_shard_path(directory, shard_index)
        if path.exists():
            continue
        start = shard_index * SHARD_SIZE
        sample_indices = range(start, min(start + SHARD_SIZE, num_samples))
        batches = list(produce_samples(sample_indices))
        num_produced = sum(batch.num_samples for batch in batches)
        if num_produced != len(sample_indices):
            raise InputError(
                f"{path}: expected the {len(sample_indices)} samples of {sample_indices}, got "
                f"{num_produced}. The host must return one result for each sample"
            )
        _require_same_shapes(batches)
        tensors = {name: _concatenate_field(batches, name) for name in Samples._fields}
        with open_atomic(path) as file:
            file.write(safetensors.torch.save(tensors))


def read_first_shard(directory: StrPath, source: str) -> Samples | None:
    """Return the first shard in `directory`, if it exists and was made from `source`."""
    shard_path = _get_shard_path(Path(directory), 0)
    manifest_path = Path(directory, MANIFEST_FILE)
    if not (shard_path.exists() and manifest_path.exists()):
        return None
    if get_field(read_json(manifest_path), "source", str) != source:
        return None
    return _map_shard(shard_path)


def _get_shard_path(directory: Path, shard_index: int) -> Path:
    return directory / f"shard_{shard_index:05}.safetensors"


def _map_shard(path: Path) -> Samples:
    tensors = read_tensors(path)
    if tensors.keys() != set(Samples._fields):
        raise InputError(f"{path}: is not a shard of a feature cache")
    return Samples(**tensors)


def _concatenate_field(batches: Sequence[Samples], name: str) -> Tensor:
    return torch.cat([getattr(batch, name) for batch in batches])


def _require_same_shapes(batches: Sequence[Samples]) -> None:
    first_host = Host.from_features(batches[0].features)
    with prefix_errors("the first samples"):
        for batch in batches:
            first_host.require_compatible(Host.from_features(batch.features))


class Cache:
    """M labeled samples of one host, for `fit`. `len(cache)` is M.

    Construct it from batches in memory, or use `Cache.open` for a directory from `build_cache`.
    Features stay in their shards until they are gathered.

    Args:
        shards: batches from `label`.
        host: the fingerprint of the host's weights. A Venice that is fitted with one rejects a
            host with other weights.

    Attributes:
        no_target, valid, default, ious, images: those fields of `Samples`, for all M samples.
        gt_gains: (M, N) each candidate's IoU minus the default's. 0 on padding.
        source_names: the directories that were opened together.
        source_indices: (M) each sample's index into `source_names`.
    """

    def __init__(self, shards: Iterable[Samples], host: str = "") -> None:
        self.shards = list(shards)
        shard_sizes = [shard.num_samples for shard in self.shards]
        if sum(shard_sizes) == 0:
            raise InputError("a cache needs at least one sample")
        _require_same_shapes(self.shards)
        self.host = Host.from_features(self.shards[0].features, host)
        self.no_target = _concatenate_field(self.shards, "no_target")
        self.valid = _concatenate_field(self.shards, "valid")
        self.default = _concatenate_field(self.shards, "default")
        self.ious = _concatenate_field(self.shards, "ious")
        self.images = _concatenate_field(self.shards, "images")
        default_ious = gather_candidates(self.ious, self.default)
        self.gt_gains = (self.ious - default_ious[:, None]) * self.valid
        self.source_names = ["samples"]
        self.source_indices = torch.zeros_like(self.default)
        self._shard_starts = np.cumsum([0, *shard_sizes])
        self._shard_paths: list[Path] = []  # Empty for a cache in memory.
        self._reads_since_mapping = 0

    @classmethod
    def open(cls, *directories: StrPath) -> "Cache":
        """Memory-map one cache directory, or several of the same host as one cache.

        Raises:
            InputError: if a cache is incomplete or damaged, or if the hosts differ.
        """
        caches = [cls._open_directory(Path(directory)) for directory in directories]
        host = max(cache.host for cache in caches)  # A known fingerprint sorts after "".
        shards = []
        shard_paths = []
        for directory, cache in zip(directories, caches, strict=True):
            with prefix_errors(directory):
                cache.host.require_compatible(host)
            shards += cache.shards
            shard_paths += cache._shard_paths
        merged = cls(shards, host.fingerprint)
        merged._shard_paths = shard_paths
        merged.source_names = [str(directory) for directory in directories]
        cache_sizes = torch.tensor([len(cache) for cache in caches])
        merged.source_indices = torch.repeat_interleave(cache_sizes)
        return merged

    @classmethod
    def _open_directory(cls, directory: Path) -> "Cache":
        manifest_path = directory / MANIFEST_FILE
        manifest = read_json(manifest_path)
        with prefix_errors(manifest_path):
            num_samples = get_field(manifest, "samples", int)
            shard_size = get_field(manifest, "shard_size", int)
            fingerprint = get_field(manifest, "host", str)
        check_format(manifest_path, manifest, CACHE_FORMAT)
        shard_paths = []
        for shard_index, _ in enumerate(range(0, num_samples, max(shard_size, 1))):
            path = _get_shard_path(directory, shard_index)
            if not path.exists():
                raise InputError(
                    f"{directory}: {path.name} is missing. Run the caching again to finish it"
                )
            shard_paths.append(path)
        shards = [_map_shard(path) for path in shard_paths]
        with prefix_errors(directory):
            cache = cls(shards, fingerprint)
        cache._shard_paths = shard_paths
        return cache

    def __len__(self) -> int:
        return len(self.default)

    def gather_field(self, name: str, indices: Tensor, columns: slice = slice(None)) -> Tensor:
        """Gather `columns` of the last axis of the `Samples` field `name`, for (B) `indices`."""
        self._reads_since_mapping += len(indices)
        if self._shard_paths and self._reads_since_mapping > MAX_READS_PER_MAPPING:
            # A page that was read counts as resident memory until its file is unmapped.
            self.shards = [_map_shard(path) for path in self._shard_paths]
            self._reads_since_mapping = len(indices)
        shard_indices = np.searchsorted(self._shard_starts, indices.numpy(), side="right") - 1
        offsets = indices.numpy() - self._shard_starts[shard_indices]
        arrays = [getattr(shard, name).numpy() for shard in self.shards]
        if arrays[0].ndim > 1:
            arrays = [array[..., columns] for array in arrays]
        locations = zip(shard_indices.tolist(), offsets.tolist(), strict=True)
        rows = [arrays[shard_index][offset] for shard_index, offset in locations]
        return torch.from_numpy(np.array(rows))

    def gather_features(self, indices: Tensor, device: torch.device | str = "cpu") -> Features:
        return Features(
            values=copy_to_device(self.gather_field("values", indices), device).float(),
            no_target=copy_to_device(self.no_target[indices], device),
            valid=copy_to_device(self.valid[indices], device),
            default=copy_to_device(self.default[indices], device),
        )

    def copy_features_to_gpu(self, device: torch.device) -> Features | None:
        """Return all features on `device` in float16, or None if it is no GPU or lacks the memory.

        On a GPU, gathering a batch from the shards takes longer than a training step.
        """
        if device.type != "cuda":
            return None
        free_bytes, _ = torch.cuda.mem_get_info(device)
        if sum(shard.values.nbytes for shard in self.shards) > MAX_GPU_MEMORY_FRACTION * free_bytes:
            return None
        return Features(
            values=torch.cat([shard.values.to(device) for shard in self.shards]),
            no_target=self.no_target.to(device),
            valid=self.valid.to(device),
            default=self.default.to(device),
        )

    def gather_flags(self, indices: Tensor) -> Features:
        """Return `Features` with empty `values`, which is all that a `Gate` reads."""
        return Features(
            torch.empty(0), self.no_target[indices], self.valid[indices], self.default[indices]
        )

    def gather_scalars(self, indices: Tensor) -> ScalarFeatures:
        chunks = indices.split(SCALAR_BATCH_SIZE)
        scalars = torch.cat(
            [self.gather_field("values", chunk, SCALAR_COLUMNS) for chunk in chunks]
        )
        return ScalarFeatures.from_features(self.gather_flags(indices), scalars.float())

    def find_failures(self, margin: float) -> Tensor:
        """Return (M) whether an alternative's IoU exceeds the default's by more than `margin`."""
        return self.gt_gains.amax(1) > margin
