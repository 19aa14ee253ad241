"""Caching the result of a dataset's validation, so that the next run need not decode its images."""

import contextlib
import os
import time

import numpy as np

from hdc_venice import __version__
from hdc_venice.data.record import Dataset, ValidationReport
from hdc_venice.data.survey import ImageKeys, validate_dataset
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import get_cache_directory, read_json, write_json
from hdc_venice.utils.hashing import hash_to_hex

# On some file systems, a second write within this time does not change a file's timestamps.
TIMESTAMP_RESOLUTION_SECONDS = 2


def validate_dataset_cached(dataset: Dataset, report: ValidationReport) -> ImageKeys:
    """Run `validate_dataset`, or reuse an error-free result if no record or file has changed."""
    cache_key = _compute_cache_key(dataset)
    if cache_key is None:
        return validate_dataset(dataset, report)
    cache_path = get_cache_directory() / "surveys" / f"{cache_key}.json"
    with contextlib.suppress(InputError):
        cached_result = read_json(cache_path)
        report.warnings += cached_result["notes"]
        return ImageKeys(*np.array(cached_result["keys"], np.int64)[:, dataset.image_indices])
    dataset_report = ValidationReport()
    keys = validate_dataset(dataset, dataset_report)
    report.errors += dataset_report.errors
    report.warnings += dataset_report.warnings
    if not dataset_report.errors:
        _, first_record_indices = np.unique(dataset.image_indices, return_index=True)
        keys_per_image = np.array(keys)[:, first_record_indices].tolist()
        with contextlib.suppress(OSError):  # The cache is optional.
            write_json(cache_path, {"keys": keys_per_image, "notes": dataset_report.warnings})
    return keys


def _compute_cache_key(dataset: Dataset) -> str | None:
    """Hash the records and their files' metadata. None if a file is missing or was just written."""
    signatures = []
    for path in dataset.images + dataset.mask_files:
        try:
            stat = os.stat(path)  # noqa: PTH116 - It takes half the time of `Path.stat`.
        except (OSError, ValueError):
            return None
        if time.time() - max(stat.st_ctime, stat.st_mtime) < TIMESTAMP_RESOLUTION_SECONDS:
            return None
        signatures.append(f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
    header = f"{__version__} {dataset.is_benchmark}"
    return hash_to_hex(header, dataset.packed, *signatures, length=32)
