"""What the browser demo says about a prediction, and the limit of its cut-outs."""

import pytest
import torch

pytest.importorskip("fastapi")

from hdc_venice import InputError
from hdc_venice.deploy import downloads
from hdc_venice.deploy.demo_response import build_demo_response
from hdc_venice.deploy.selection import UserSelection
from hdc_venice.hdc.result import SampleResult
from hdc_venice.prediction import Prediction

pytestmark = pytest.mark.slow  # It needs the `serve` extra.
SIZE = 8
MASK, NO_TARGET, WIDER_MASK = range(3)  # The indices of the Venice re-ranker's candidate masks.


def build_prediction(no_target_prob, choice=None, threshold=None):
    """`choice` is the index of the candidate that Venice selects, or None for no Venice."""
    logits = torch.full((3, SIZE, SIZE), -5.0)
    logits[:, :, :2] = 5
    logits[WIDER_MASK, :, :4] = 5
    default = NO_TARGET if no_target_prob > 0.5 else MASK
    verdict = {
        "names": ["the whole mask", "no target", "a wider mask"],
        "logits": logits,
        "objects": torch.zeros(3, 0, dtype=torch.bool),
        "no_target": [False, True, False],
        "valid": [True] * 3,
        "gains": [0.1] * 3,
        "default": default,
        "choice": choice,
    }
    index = default if choice is None else choice
    result = SampleResult(
        logits=logits[index],
        levels=[],
        instance_logits=logits[:0],
        instance_scores=torch.zeros(0),
        instance_chosen=torch.zeros(0, dtype=torch.bool),
        instance_classes=torch.zeros(0, dtype=torch.long),
        no_target=index == NO_TARGET,
        no_target_prob=no_target_prob,
        counts={},
        venice=None if choice is None else verdict,
    )
    return Prediction.from_result(result, (SIZE, SIZE), no_target_threshold=threshold)


@pytest.mark.parametrize(
    ("no_target_prob", "choice", "threshold", "expected_text", "expected_switch"),
    [
        (0.06, None, None, "The model chose this mask", False),
        (0.94, None, None, "the model decided no target", False),
        (0.06, MASK, None, "Venice did not change", False),
        (0.94, MASK, None, "Venice overruled it", True),
        (0.06, NO_TARGET, None, 'Venice changed that to "no target"', True),
        (0.06, WIDER_MASK, None, "adds 100%", True),
        (0.06, WIDER_MASK, 0.01, "above 1%, so --no-target-threshold decided no target", False),
        (0.94, MASK, 0.99, "--no-target-threshold decided that there is a target", False),
        (0.06, NO_TARGET, 0.5, "--no-target-threshold decided that there is a target", False),
        (0.94, WIDER_MASK, 0.99, "Venice replaced the model's mask with a wider mask", True),
    ],
)
def test_demo_response_names_what_decided(
    no_target_prob, choice, threshold, expected_text, expected_switch
):
    prediction = build_prediction(no_target_prob, choice, threshold)
    response = build_demo_response(prediction, UserSelection(), threshold)
    text = " ".join(response["lines"])
    assert f"Probability of no target: {round(100 * no_target_prob)}%" in text
    assert expected_text in text
    assert response["alternatives"]["venice_switched"] == expected_switch
    credits_venice = "Venice" in text.replace("Venice did not change", "")
    assert credits_venice == expected_switch


def test_build_download_rejects_a_cutout_above_the_pixel_limit(monkeypatch):
    monkeypatch.setattr(downloads, "MAX_CUTOUT_PIXELS", SIZE * SIZE - 1)
    with pytest.raises(InputError, match=r"a\.png: .* at most 63 pixels, got 64"):
        downloads.build_download(build_prediction(0.1), "cutout", "a.png")
