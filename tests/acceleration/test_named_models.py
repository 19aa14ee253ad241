"""The pretrained models `starter` and `hdc-open` predict on a GPU as on a CPU.

Their encoders have random weights here, so that nothing is downloaded.
"""

import numpy as np
import pytest
import torch

from hdc_venice import Predictor
from hdc_venice.deploy.examples import EXAMPLE_DIRECTORY
from tests.generated_models import build_generated_open_model, build_generated_starter
from tests.support import ON_GPU

IMAGE_PATHS = [EXAMPLE_DIRECTORY / name for name in ("cats.jpg", "pizza.jpg", "bathroom.jpg")]
EXPRESSIONS = ["the cat on the left", "all windows", "the nose of the dog"]


@pytest.fixture(scope="module", params=["starter", "hdc-open"])
def generated_model(request, tmp_path_factory):
    if request.param == "starter":
        return build_generated_starter()
    return build_generated_open_model(tmp_path_factory.mktemp("siglip"))


def predict_images(model, device, dtype=torch.float32):
    """Return the prediction for each image and expression.

    On a GPU, the first image runs eagerly, the second records a CUDA graph and the third replays
    it.
    """
    predictor = Predictor(model, device=device, dtype=dtype)
    paths = IMAGE_PATHS if torch.cuda.is_available() else IMAGE_PATHS[:1]
    return [prediction for path in paths for prediction in predictor(path, EXPRESSIONS)]


@ON_GPU
def test_float32_predictions_match_cpu(generated_model, device):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        predictions = predict_images(generated_model, device)
    for actual, expected in zip(predictions, predict_images(generated_model, "cpu"), strict=True):
        assert expected.logits.std() > 0
        assert actual.no_target_prob == pytest.approx(expected.no_target_prob, abs=0.01)
        assert np.isclose(actual.logits, expected.logits, atol=0.02).mean() > 0.99


@ON_GPU
def test_bfloat16_predictions_are_finite(generated_model, device):
    for prediction in predict_images(generated_model, device, torch.bfloat16):
        assert np.isfinite(prediction.logits).all()
        assert 0 <= prediction.no_target_prob <= 1
