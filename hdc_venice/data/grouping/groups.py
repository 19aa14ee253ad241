"""Grouping the images that must be in the same split.

A group holds the copies of an image, neighboring video frames, and images with one `split_group`.
Each image is compared with a bounded number of others, so the time is near-linear.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

import cv2
import numpy as np

from hdc_venice import __version__
from hdc_venice.data.grouping.neighbors import find_nearest_neighbors
from hdc_venice.data.grouping.similarity import Thumbnail, is_copy, is_neighboring_frame
from hdc_venice.data.images import count_pixels, read_image
from hdc_venice.data.record import Dataset
from hdc_venice.data.survey import LARGE_IMAGE_PIXELS, NUM_THREADS
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import get_cache_directory, read_json, write_json
from hdc_venice.utils.hashing import hash_to_hex
from hdc_venice.utils.progress import show_progress

DESCRIPTOR_SIZE = 32  # An image's descriptor is an RGB copy of this height and width.
NUM_COPY_CANDIDATES = 6  # The nearest neighbors, by descriptor, that are tested as copies.
# Two images are tested as video frames if each is among this many nearest neighbors of the other.
# With 2, a video is linked into a chain, but the many similar images of a fixed camera do not all
# merge into one group.
NUM_FRAME_CANDIDATES = 2
# Their distance must also be at most this fraction of the distance to the farthest copy candidate.
MAX_FRAME_DISTANCE_RATIO = 0.65
# Two cheap tests on the descriptors come before a comparison of thumbnails. Copies differ by at
# most this many gray levels at any pixel, and frames have at least this correlation.
MAX_COPY_DESCRIPTOR_DIFFERENCE = 48
MIN_FRAME_CORRELATION = 0.5
MAX_CACHED_THUMBNAILS = 2048  # They take 100 MB.


class DisjointSets:
    """Union-find. The root of a set is its lowest index."""

    def __init__(self, size: int) -> None:
        self._parents = list(range(size))

    def find_root(self, index: int) -> int:
        while self._parents[index] != index:
            self._parents[index] = self._parents[self._parents[index]]
            index = self._parents[index]
        return index

    def merge_sets(self, first: int, second: int) -> None:
        low, high = sorted((self.find_root(first), self.find_root(second)))
        self._parents[high] = low

    def merge_equal_labels(self, labels: Iterable[tuple[int, Hashable]]) -> None:
        first_indices: dict[Hashable, int] = {}
        for index, label in labels:
            self.merge_sets(index, first_indices.setdefault(label, index))

    def merge_matching_pairs(
        self, pairs: Iterable[Sequence[int]], matches: Callable[[int, int], bool]
    ) -> None:
        for first, second in pairs:
            if self.find_root(first) != self.find_root(second) and matches(first, second):
                self.merge_sets(first, second)

    def list_roots(self) -> list[int]:
        return [self.find_root(index) for index in range(len(self._parents))]


def group_records(datasets: Sequence[Dataset], pixel_keys: np.ndarray) -> np.ndarray:
    """Return, for each record, the index of the first record in its group.

    Args:
        datasets: their records are indexed as if concatenated.
        pixel_keys: the hash of each record's decoded pixels, from `ImageKeys.pixels`.
    """
    paths = [dataset.images[index] for dataset in datasets for index in dataset.image_indices]
    first_records = np.sort(np.unique(pixel_keys, return_index=True)[1])
    image_groups = _load_image_groups(
        [paths[index] for index in first_records], pixel_keys[first_records]
    )
    group_by_key = dict(zip(pixel_keys[first_records].tolist(), image_groups, strict=True))
    groups = DisjointSets(len(paths))
    groups.merge_equal_labels(enumerate(group_by_key[key] for key in pixel_keys.tolist()))
    names = itertools.chain.from_iterable(dataset.split_groups for dataset in datasets)
    groups.merge_equal_labels((index, name) for index, name in enumerate(names) if name)
    return np.array(groups.list_roots())


def _load_image_groups(paths: Sequence[str], pixel_keys: np.ndarray) -> list[int]:
    """Run `group_images`, or reuse its result for the same paths and pixels."""
    cache_key = hash_to_hex(repr((__version__, paths)), pixel_keys.tobytes(), length=32)
    cache_path = get_cache_directory() / "groups" / f"{cache_key}.json"
    with contextlib.suppress(InputError):
        return read_json(cache_path)
    groups = group_images(paths)
    with contextlib.suppress(OSError):  # The cache is optional.
        write_json(cache_path, groups)
    return groups


def group_images(paths: Sequence[str]) -> list[int]:
    """Return, for each image, the index of the first image that copies and frames link it to."""

    @functools.lru_cache(MAX_CACHED_THUMBNAILS)
    def read_thumbnail(index: int) -> Thumbnail:
        return Thumbnail.from_image(read_image(paths[index]))

    def are_copies(first: int, second: int) -> bool:
        difference = cv2.absdiff(descriptors[first], descriptors[second]).max()
        return difference <= MAX_COPY_DESCRIPTOR_DIFFERENCE and is_copy(
            read_thumbnail(first), read_thumbnail(second)
        )

    def are_frames(first: int, second: int) -> bool:
        correlation = _correlate_descriptors(descriptors[first], descriptors[second])
        return correlation >= MIN_FRAME_CORRELATION and is_neighboring_frame(
            read_thumbnail(first), read_thumbnail(second)
        )

    descriptors = _compute_descriptors(paths, read_thumbnail)
    points = descriptors.reshape(len(paths), -1)
    neighbors = find_nearest_neighbors(points, NUM_COPY_CANDIDATES).tolist()
    groups = DisjointSets(len(paths))
    pairs = _sort_pairs((index, other) for index, row in enumerate(neighbors) for other in row)
    groups.merge_matching_pairs(show_progress(pairs, "Finding copies"), are_copies)
    mutual = _list_mutual_neighbors(points, neighbors)
    pairs = _sort_pairs(itertools.chain(mutual, _list_consecutive_pairs(paths)))
    groups.merge_matching_pairs(show_progress(pairs, "Finding video frames"), are_frames)
    return groups.list_roots()


def _compute_descriptors(
    paths: Sequence[str], read_thumbnail: Callable[[int], Thumbnail]
) -> np.ndarray:
    """Return (N, DESCRIPTOR_SIZE, DESCRIPTOR_SIZE, 3) uint8. Large images are decoded serially."""

    def compute_descriptor(index: int) -> np.ndarray:
        size = DESCRIPTOR_SIZE, DESCRIPTOR_SIZE
        return cv2.resize(read_thumbnail(index).pixels, size, interpolation=cv2.INTER_AREA)

    has_large_image = any(count_pixels(path) > LARGE_IMAGE_PIXELS for path in paths)
    pool = ThreadPoolExecutor(1 if has_large_image else NUM_THREADS)
    try:
        descriptors = pool.map(compute_descriptor, range(len(paths)))
        return np.array(list(show_progress(descriptors, "Comparing images", total=len(paths))))
    finally:
        pool.shutdown(cancel_futures=True)


def _correlate_descriptors(first: np.ndarray, second: np.ndarray) -> float:
    """Return the best normalized correlation over small shifts."""
    margin = DESCRIPTOR_SIZE // 8
    center = second[margin:-margin, margin:-margin]
    return float(cv2.matchTemplate(first, center, cv2.TM_CCOEFF_NORMED).max())


def _sort_pairs(pairs: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    return sorted({(min(pair), max(pair)) for pair in pairs})


def _list_mutual_neighbors(
    points: np.ndarray, neighbors: Sequence[Sequence[int]]
) -> Iterator[tuple[int, int]]:
    """Yield the pairs of images that are mutual nearest neighbors, and so may be video frames."""
    for index, row in enumerate(neighbors):
        distances = [cv2.norm(points[index], points[other]) for other in row]
        for other, distance in zip(row[:NUM_FRAME_CANDIDATES], distances, strict=False):
            is_mutual = index in neighbors[other][:NUM_FRAME_CANDIDATES]
            if is_mutual and distance <= MAX_FRAME_DISTANCE_RATIO * max(distances):
                yield index, other


def _list_consecutive_pairs(paths: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the images that are adjacent in the dataset, by path, or by file name."""
    indices = range(len(paths))
    yield from itertools.pairwise(indices)
    for names in (paths, [PurePath(path).name for path in paths]):
        keys = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
        order = sorted(indices, key=keys.__getitem__)
        yield from itertools.pairwise(order)
        yield from zip(order, order[2:], strict=False)  # One outlier frame must not split a video.
