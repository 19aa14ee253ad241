"""The cache of a dataset's validation result, which saves decoding its images again."""

import os
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from hdc_venice.data import load_dataset, survey_cache
from hdc_venice.data.record import ValidationReport
from hdc_venice.data.survey import validate_dataset
from tests.support import write_lines


@pytest.fixture
def dataset_path(tmp_path, monkeypatch):
    monkeypatch.setattr(survey_cache, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    for name, level in (("a", 10), ("b", 20), ("mask", 255)):
        Image.new("L", (8, 8), level).save(tmp_path / f"{name}.bmp")
    entries = [
        {"image": f"{name}.bmp", "expression": "it", "targets": [{"mask": "mask.bmp"}]}
        for name in ("a", "b", "a")
    ]
    return write_lines(tmp_path / "dataset.jsonl", entries)


class CachedValidation(NamedTuple):
    report: ValidationReport
    is_cache_hit: bool


def validate_with_cache(dataset_path):
    """Run `validate_dataset_cached`, and check that it agrees with `validate_dataset`."""
    dataset = load_dataset(dataset_path)
    report = ValidationReport()
    with mock.patch.object(survey_cache, "validate_dataset", wraps=validate_dataset) as spy:
        keys = survey_cache.validate_dataset_cached(dataset, report)
    expected_report = ValidationReport()
    np.testing.assert_array_equal(keys, validate_dataset(dataset, expected_report))
    assert report == expected_report
    return CachedValidation(report, is_cache_hit=not spy.called)


def list_cache_hits(dataset_path):
    """Validate twice, and return whether each call used the cache."""
    return [validate_with_cache(dataset_path).is_cache_hit for _ in range(2)]


def test_cache_is_invalidated_only_by_a_changed_file_or_record(dataset_path, tmp_path):
    assert list_cache_hits(dataset_path) == [False, True]
    for name, level in (("b.bmp", 0), ("mask.bmp", 254)):
        # Keep the size and, as `cp -p` does, the modification time.
        old_stat = (tmp_path / name).stat()
        Image.new("L", (8, 8), level).save(tmp_path / name)
        os.utime(tmp_path / name, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
        assert list_cache_hits(dataset_path) == [False, True]
    dataset_path.write_text(dataset_path.read_text().replace('"it"', '"that"'))
    assert not validate_with_cache(dataset_path).is_cache_hit


def test_cache_skips_recently_written_files(dataset_path, monkeypatch):
    monkeypatch.setattr(survey_cache, "TIMESTAMP_RESOLUTION_SECONDS", 60)
    assert list_cache_hits(dataset_path) == [False, False]


def test_cache_skips_results_with_errors(dataset_path, tmp_path):
    (tmp_path / "a.bmp").write_bytes(b"damaged")
    assert all(validate_with_cache(dataset_path).report.errors for _ in range(2))


def test_validation_works_with_an_unwritable_cache(dataset_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HDC_VENICE_CACHE", str(tmp_path / "a.bmp"))
    assert list_cache_hits(dataset_path) == [False, False]
