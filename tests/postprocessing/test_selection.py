"""Selecting another object or candidate than the predicted one.

A rival is one of the candidate masks that the Venice re-ranker selects from.
"""

import pickle

import numpy as np
import pytest
import torch

from hdc_venice import InputError, Prediction, Predictor
from tests.postprocessing.results import apply_venice, build_result, decode_result, draw_logits
from tests.support import ROOT

CATS_PATH = ROOT / "hdc_venice/deploy/examples/cats.jpg"
LEFT_BOX = [2, 5, 18, 35]
MIDDLE_BOX = [22, 5, 38, 35]
RIGHT_BOX = [42, 5, 58, 35]
OBJECT_LOGITS = [draw_logits(box) for box in (LEFT_BOX, MIDDLE_BOX, RIGHT_BOX)]
SCORES = [0.9, 0.3, 0.001]


@pytest.mark.parametrize("no_target_prob", [0.1, 0.9])
@pytest.mark.parametrize(("index", "box"), list(enumerate([LEFT_BOX, MIDDLE_BOX, RIGHT_BOX])))
def test_select_object_returns_any_found_object(index, box, no_target_prob):
    prediction = decode_result(build_result(OBJECT_LOGITS, SCORES, [0], no_target_prob))
    selected = prediction.select_object(box[0] + 3.5, 20)
    assert selected.boxes.tolist() == [box]
    assert not selected.no_target
    assert selected.instances[0].category == f"category {index}"
    assert selected.instances[0].score == pytest.approx(SCORES[index])


def test_select_object_scales_the_point_to_the_logits():
    prediction = Prediction.from_result(build_result(OBJECT_LOGITS, SCORES, [0]), (80, 600))
    assert prediction.select_object(421, 11).boxes.tolist() == [[420, 10, 580, 70]]


def test_select_object_isolates_an_object_of_the_prediction():
    prediction = decode_result(build_result(OBJECT_LOGITS, SCORES, [0, 1]))
    selected = prediction.select_object(30, 20)
    np.testing.assert_array_equal(selected.mask, prediction.instances[1].mask)
    np.testing.assert_array_equal(selected.logits > 0, selected.mask)


def test_select_object_finds_an_object_inside_the_predicted_one():
    logits = [draw_logits((0, 0, 60, 40), value=2), draw_logits(MIDDLE_BOX)]
    prediction = decode_result(build_result(logits, [0.9, 0.1], [0]))
    assert prediction.select_object(30, 20).boxes.tolist() == [MIDDLE_BOX]


def test_select_object_can_be_repeated_after_pickling():
    selected = decode_result(build_result(OBJECT_LOGITS, SCORES, [0])).select_object(30, 20)
    assert pickle.loads(pickle.dumps(selected)).select_object(5, 20).boxes.tolist() == [LEFT_BOX]


def test_select_object_selects_components_of_a_model_without_instances():
    result = build_result(OBJECT_LOGITS, SCORES, [0, 1])._replace(
        instance_logits=torch.zeros(0, 40, 60),
        instance_scores=torch.zeros(0),
        instance_chosen=torch.zeros(0, dtype=torch.bool),
        instance_classes=torch.zeros(0, dtype=torch.long),
    )
    selected = decode_result(result).select_object(30, 20)
    assert selected.boxes.tolist() == [MIDDLE_BOX]
    assert selected.select_object(5, 20).boxes.tolist() == [LEFT_BOX]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [(20, 20, "no object"), (60, 0, "outside"), (5, -0.5, "outside"), (np.nan, 0, "outside")],
)
def test_select_object_rejects_a_point_without_an_object(x, y, message):
    with pytest.raises(InputError, match=message):
        decode_result(build_result(OBJECT_LOGITS, SCORES, [0])).select_object(x, y)


@pytest.mark.parametrize("candidate_name", ["the second object", "no target"])
@pytest.mark.parametrize("no_target_prob", [0.1, 0.7])
@pytest.mark.parametrize("no_target_threshold", [None, 0.05, 1])
def test_select_default_equals_the_prediction_without_venice(
    candidate_name, no_target_prob, no_target_threshold
):
    result = build_result(OBJECT_LOGITS, SCORES, [0], no_target_prob)
    expected = decode_result(result, no_target_threshold=no_target_threshold)
    reranked = apply_venice(result, candidate_name)
    actual = decode_result(reranked, no_target_threshold=no_target_threshold).select_default()
    assert actual.as_json() == expected.as_json()


def test_select_rival_returns_each_candidate():
    prediction = decode_result(apply_venice(build_result(OBJECT_LOGITS, SCORES, [0]), "no target"))
    boxes = {
        rival.name: prediction.select_rival(index).boxes.tolist()
        for index, rival in enumerate(prediction.rivals)
    }
    assert boxes["no target"] == []
    assert boxes["the third object"] == [RIGHT_BOX]
    assert boxes["the two likeliest objects"] == [LEFT_BOX, MIDDLE_BOX]


def test_select_rival_rejects_a_prediction_without_venice():
    with pytest.raises(InputError, match=r"number of rivals \(0\)"):
        decode_result(build_result(OBJECT_LOGITS, SCORES, [0])).select_rival(0)


@pytest.mark.slow
def test_default_model_selects_the_cat_that_is_not_in_the_answer():
    predictor = Predictor(device="cpu")
    left, right = predictor(CATS_PATH, ["the cat on the left", "the cat on the right"])
    selected = left.select_object(350, 110)
    assert (selected.mask & right.mask).sum() > 0.85 * (selected.mask | right.mask).sum()
    assert selected.instances[0].category == "cat"
    np.testing.assert_array_equal(selected.select_object(130, 200).mask, left.mask)
