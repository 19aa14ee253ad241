import os

import numpy as np
import pytest
import torch
from PIL import Image

from hdc_venice.d2 import ReferringMapper, load_config
from hdc_venice.engine.data.loader import BatchDataset, SelectedRecords
from hdc_venice.engine.data.splits import load_validated_datasets
from hdc_venice.hdc.batch import to_input_tensor
from hdc_venice.utils.seeding import get_batch_indices
from tests.golden.golden_inputs import make_image


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("num_workers", [0, 1])
def test_samples_of_one_image_share_a_tensor(synthetic_directory, num_workers):
    (subset,) = load_validated_datasets([str(synthetic_directory / "test.jsonl")])
    records = SelectedRecords(
        [subset._replace(is_selected=np.isin(range(len(subset.is_selected)), [0, 1, 7]))]
    )
    cfg = load_config("demo.yaml", ["DATALOADER.NUM_WORKERS", num_workers])
    ((first, second, other),) = BatchDataset(cfg, records, ReferringMapper(cfg)).load([range(3)])
    assert first["image"] is second["image"] is not other["image"]
    assert other["index"] == 7


def test_batch_indices_cover_each_sample_once_per_epoch():
    indices = np.concatenate(
        [get_batch_indices(step, batch_size=5, num_samples=7, seed=1) for step in range(7)]
    )
    epochs = indices.reshape(5, 7)
    assert (np.sort(epochs) == np.arange(7)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 5


def test_fast_resize_is_within_one_intensity_level_of_exact_resize():
    image = Image.fromarray(make_image(0, 427, 640))
    fast, exact = (to_input_tensor(image, (480, 480), exact=exact).int() for exact in (False, True))
    assert (fast - exact).abs().max() <= 1


@pytest.mark.parametrize(
    ("num_cores", "num_gpus", "expected"), [(64, 0, 2), (2, 1, 2), (16, 1, 8), (48, 8, 5)]
)
def test_default_worker_count_fits_the_machine(monkeypatch, num_cores, num_gpus, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(num_cores))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    assert expected == load_config("base.yaml").DATALOADER.NUM_WORKERS
