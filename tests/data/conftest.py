import pytest

from hdc_venice.data import load_dataset
from tests.data.benchmark_files import BenchmarkWriter


@pytest.fixture
def benchmark_writer(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    return BenchmarkWriter(tmp_path)


@pytest.fixture
def synthetic_records(synthetic_directory):
    return list(load_dataset(synthetic_directory / "train.jsonl"))
