"""The optional file of a cache directory that names each sample's image, for the galleries.

The galleries are the example images that `venice analyze` draws.
"""

from collections.abc import Iterable
from pathlib import Path

from hdc_venice.data import Record
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import StrPath, read_json, write_json
from hdc_venice.venice.fitting.cache import Cache

IMAGE_PATHS_FILE = "images.json"


def write_image_paths(cache_directory: StrPath, records: Iterable[Record]) -> None:
    """Store the image path of each of `records`, which are in the order of the cache."""
    write_json(Path(cache_directory, IMAGE_PATHS_FILE), [record.image for record in records])


def read_image_paths(cache: Cache) -> list[str | None]:
    """Return each sample's image path, which is None if its directory does not list it."""
    image_paths: list[str | None] = []
    sample_counts = cache.source_indices.bincount().tolist()
    for directory, sample_count in zip(cache.source_names, sample_counts, strict=True):
        path = Path(directory, IMAGE_PATHS_FILE)
        entries = read_json(path) if path.exists() else [None] * sample_count
        is_list = isinstance(entries, list) and len(entries) == sample_count
        if not (is_list and all(isinstance(entry, str | None) for entry in entries)):
            raise InputError(f"{path}: must list {sample_count} paths. Delete it, or cache again")
        image_paths += entries
    return image_paths
