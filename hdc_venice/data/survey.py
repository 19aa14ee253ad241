"""Validating a dataset's images and masks in one pass, so that no error interrupts a run."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from hdc_venice.data import masks
from hdc_venice.data.geometry import TargetBoundsChecker
from hdc_venice.data.images import count_pixels, read_image
from hdc_venice.data.record import Dataset, Record, Size, ValidationReport
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.hashing import digest_to_key, hash_chunks, hash_file
from hdc_venice.utils.progress import show_progress

NUM_THREADS = 8
LARGE_IMAGE_PIXELS = 2**24  # Images with more pixels are decoded one at a time.


class ImageKeys(NamedTuple):
    """The hashes that identify the image of each record. They are 0 for an unreadable image."""

    files: np.ndarray  # (N,) int64: the `image_key` of its file.
    pixels: np.ndarray  # (N,) int64: the hash of its decoded pixels, which a lossless copy shares.


class _InspectedImage(NamedTuple):
    size: Size = (0, 0)
    file_key: int = 0
    pixel_key: int = 0
    error: str | None = None  # Why the file cannot be read. The other fields are then zero.


def image_key(path: str) -> int:
    """Hash a file's bytes to 63 bits, which identify an image under any name, on any machine."""
    return digest_to_key(hash_file(path))


def validate_dataset(dataset: Dataset, report: ValidationReport) -> ImageKeys:
    """Decode every image, check every record against it, and add the problems to `report`."""
    paths = dataset.images
    progress = show_progress(_inspect_images(paths), f"Checking {dataset.name}", total=len(paths))
    images = dict(zip(paths, progress, strict=True))

    def get_image_size(record: Record) -> Size:
        image = images[record.image]
        if image.error is not None:
            raise InputError(image.error)
        declared_size = record.size or image.size
        masks.require_size(f"the annotation of {record.image}", declared_size, image.size)
        return image.size

    check_targets(dataset, get_image_size, report)
    file_keys = np.array([image.file_key for image in images.values()], np.int64)
    pixel_keys = np.array([image.pixel_key for image in images.values()], np.int64)
    return ImageKeys(file_keys[dataset.image_indices], pixel_keys[dataset.image_indices])


def check_targets(
    dataset: Dataset, get_image_size: Callable[[Record], Size], report: ValidationReport
) -> None:
    """Rasterize and check every target.

    The bounds of a benchmark's targets are not checked, because its evaluator keeps them all.
    """
    bounds_checker = TargetBoundsChecker()
    # Consecutive records often have the same targets, which are then rasterized only once.
    previous_targets = None
    previous_ignore = None
    areas: list[int] = []
    for record in show_progress(dataset, f"Checking {dataset.name}"):
        with report.collect_errors(record.source_location):
            size = get_image_size(record)
            if not record.expression.strip():
                report.warnings.append(f"{record.source_location}: the expression is empty")
            if (record.targets, size) != previous_targets:
                rles = (masks.draw([target], size) for target in record.targets)
                areas = [masks.compute_area(rle) for rle in rles]
                previous_targets = (record.targets, size)
            if record.ignore and (record.ignore, size) != previous_ignore:
                masks.draw(record.ignore, size)
                previous_ignore = (record.ignore, size)
            for index, (target, area) in enumerate(zip(record.targets, areas, strict=True)):
                target_name = f"target {index + 1}"
                location = f"{record.source_location}: {target_name}"
                if not dataset.is_benchmark:
                    with prefix_errors(target_name):
                        bounds_checker.check_target(location, target.shape, size, area)
                if not area:
                    report.warnings.append(f"{location} covers no pixel")
    bounds_checker.report_errors(report)


def _inspect_images(paths: Sequence[str]) -> Iterator[_InspectedImage]:
    """Decode small images in a thread pool, and large ones in the calling thread."""
    pool = ThreadPoolExecutor(NUM_THREADS)
    try:
        for path, image in zip(paths, pool.map(_inspect_if_small, paths), strict=True):
            yield _inspect_image(path) if image is None else image
    finally:
        pool.shutdown(cancel_futures=True)


def _inspect_if_small(path: str) -> _InspectedImage | None:
    try:
        return _inspect_image(path) if count_pixels(path) <= LARGE_IMAGE_PIXELS else None
    except InputError as error:
        return _InspectedImage(error=str(error))


def _inspect_image(path: str) -> _InspectedImage:
    try:
        image = read_image(path)
    except InputError as error:
        return _InspectedImage(error=str(error))
    pixel_key = digest_to_key(hash_chunks([image.tobytes()]))
    return _InspectedImage((image.height, image.width), image_key(path), pixel_key)
