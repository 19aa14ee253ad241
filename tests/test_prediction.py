import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from hdc_venice import InputError, Prediction
from hdc_venice.hdc.result import SampleResult
from hdc_venice.prediction import PredictedObject, divide, logits_to_mask


@pytest.fixture
def two_component_prediction():
    mask = np.zeros((40, 60), bool)
    mask[2:5, 3:9] = True
    mask[10:30, 20:50] = True
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
    return Prediction(
        mask=mask,
        no_target=False,
        no_target_prob=0.94,
        counts={"cup": 5.0},
        logits=np.ones((4, 4), np.float32),
        image=Image.fromarray(pixels),
    )


def test_prediction_without_instances_describes_connected_components(two_component_prediction):
    prediction = two_component_prediction
    assert prediction.boxes.tolist() == [[20, 10, 50, 30], [3, 2, 9, 5]]
    (polygon,) = prediction.polygons[1]
    assert sorted(polygon.tolist()) == [[3, 2], [3, 5], [9, 2], [9, 5]]
    assert prediction.summary == "2 objects"
    assert [x.category for x in prediction.objects()] == ["cup", "cup"]


def test_prediction_with_instances_describes_the_instances(two_component_prediction):
    instance = PredictedObject(two_component_prediction.mask, 0.5)
    prediction = dataclasses.replace(two_component_prediction, instances=(instance,))
    assert prediction.summary == "1 object"
    assert prediction.boxes.tolist() == [[3, 2, 50, 30]]


def test_prediction_without_target_has_no_objects(two_component_prediction):
    empty_mask = np.zeros_like(two_component_prediction.mask)
    prediction = dataclasses.replace(two_component_prediction, mask=empty_mask, no_target=True)
    assert prediction.summary == "No target"
    assert prediction.boxes.shape == (0, 4)
    assert prediction.polygons == []


def test_save_writes_the_plot_to_a_new_directory(two_component_prediction, tmp_path):
    two_component_prediction.save(tmp_path / "new/plot.jpg")
    assert Image.open(tmp_path / "new/plot.jpg").size == two_component_prediction.plot().size


def test_save_mask_writes_white_on_black(two_component_prediction, tmp_path):
    two_component_prediction.save_mask(tmp_path / "mask.png")
    expected = 255 * two_component_prediction.mask
    np.testing.assert_array_equal(Image.open(tmp_path / "mask.png"), expected)


def test_save_mask_rejects_a_lossy_format(two_component_prediction, tmp_path):
    with pytest.raises(InputError, match="PNG"):
        two_component_prediction.save_mask(tmp_path / "mask.jpg")


@pytest.mark.parametrize(
    ("columns", "selected", "has_classes", "no_target", "expected"),
    [
        ((0, 1, 2), (1, 1, 1), True, False, "3 objects (the model's limit was reached)"),
        ((0, 1, 1), (1, 1, 1), True, False, "2 objects (the model's limit was reached)"),
        ((0, 1, 2), (1, 1, 0), True, False, "2 objects"),
        ((0, 0, 0), (1, 1, 1), True, False, "1 object"),
        ((0, 1, 2), (1, 1, 1), True, True, "No target"),
        ((0, 1, 2), (1, 1, 1), False, False, "3 objects (the model's limit was reached)"),
        ((0, 1, 1), (1, 1, 1), False, False, "2 objects"),
    ],
)
def test_prediction_reports_the_object_limit(columns, selected, has_classes, no_target, expected):
    """Each of three queries covers one column. Only a model with OBJECTS has classes."""
    query_logits = 2 * torch.eye(3)[list(columns), None] - 1
    is_selected = torch.tensor(selected, dtype=torch.bool)
    result = SampleResult(
        logits=query_logits[is_selected].amax(0),
        levels=[],
        instance_logits=query_logits,
        instance_scores=torch.ones(3),
        instance_chosen=is_selected,
        instance_classes=torch.zeros(3 if has_classes else 0, dtype=torch.long),
        no_target=no_target,
        no_target_prob=0.1,
        counts={"cup": 3.0},
    )
    prediction = Prediction.from_result(result, (1, 3))
    assert prediction.summary == expected
    assert prediction.as_json()["reached_object_limit"] is ("limit" in expected)


def test_logits_to_mask_resizes_like_the_official_evaluator():
    rng = np.random.default_rng(0)
    for size in [(480, 480), (1, 1), (60, 60), *rng.integers(1, 900, (20, 2)).tolist()]:
        logits = torch.from_numpy(rng.normal(size=(120, 100))).float()
        expected = F.interpolate(logits[None, None], size, mode="bilinear")[0, 0].numpy()
        is_unambiguous = np.abs(expected) > 1e-4
        actual = logits_to_mask(logits, tuple(size))
        np.testing.assert_array_equal(actual[is_unambiguous], expected[is_unambiguous] > 0)


def test_divide_separates_adjacent_objects_and_drops_duplicates_and_outliers():
    def make_column_logits(start, stop):
        logits = torch.full((2, 12), -5.0)
        logits[:, start:stop] = 5.0
        return logits

    column_ranges = [(4, 8), (0, 4), (0, 3), (9, 12)]
    query_logits = torch.stack([make_column_logits(*columns) for columns in column_ranges])
    mask_logits = make_column_logits(0, 8)
    mask = logits_to_mask(mask_logits, (4, 24))
    first, second = divide(mask, mask_logits, query_logits, torch.tensor([0.0, 3.0, 1.0, 2.0]))
    assert np.flatnonzero(first.mask[0]).tolist() == list(range(8))
    assert np.flatnonzero(second.mask[0]).tolist() == list(range(8, 16))
    assert second.score == 0.5


def test_divide_partitions_the_mask():
    torch.manual_seed(0)
    for offset in torch.linspace(-4, 3, 30):
        mask_logits = torch.randn(6, 5) + offset
        query_logits = torch.randn(4, 6, 5) - 1
        mask = logits_to_mask(mask_logits, (17, 23))
        instances = divide(mask, mask_logits, query_logits, torch.randn(4))
        assert (sum(instance.mask for instance in instances) == mask).all()
        assert all(instance.mask.any() for instance in instances)
