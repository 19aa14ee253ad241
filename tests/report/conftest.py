import pytest

from hdc_venice.data import load_dataset


@pytest.fixture
def synthetic_records(synthetic_directory):
    return list(load_dataset(synthetic_directory / "test.jsonl"))
