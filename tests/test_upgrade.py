"""Files of earlier releases still load: models, Venice re-rankers, caches and checkpoints."""

import numpy as np
import pytest
import torch

from hdc_venice import Predictor
from hdc_venice.upgrade import upgrade_content
from hdc_venice.venice import Cache
from tests.support import GOLDEN_DIRECTORY

# Never write these files again. A new format version adds its own directory.
FORMAT_1 = GOLDEN_DIRECTORY / "format_1"


@pytest.fixture
def expected_outputs():
    return np.load(FORMAT_1 / "expected.npz")


def test_format_1_model_and_venice_give_the_recorded_outputs(expected_outputs):
    predictor = Predictor(FORMAT_1 / "model_final.pth", FORMAT_1 / "venice_final.pth", "cpu")
    prediction = predictor(FORMAT_1 / "0.png", "the red circle")
    gains = [candidate.gain for candidate in prediction.rivals]
    np.testing.assert_allclose(prediction.levels[-1], expected_outputs["logits"], atol=1e-4)
    np.testing.assert_allclose(gains, expected_outputs["gains"], atol=1e-3)


def test_format_1_cache_opens(expected_outputs):
    np.testing.assert_array_equal(Cache.open(FORMAT_1 / "cache").ious, expected_outputs["ious"])


def test_format_1_predictions_give_the_recorded_score(cli, expected_outputs):
    arguments = [
        "--dataset",
        FORMAT_1 / "own.jsonl",
        "--predictions",
        FORMAT_1 / "predictions.jsonl",
    ]
    assert cli("score", *arguments).json()["gIoU"] == pytest.approx(expected_outputs["gIoU"])


def test_format_1_checkpoint_resumes(cli, tmp_path):
    (tmp_path / "model_0000000.pth").write_bytes((FORMAT_1 / "model_0000000.pth").read_bytes())
    overrides = ["DATASETS.TRAIN", FORMAT_1 / "own.jsonl", "DATASETS.TEST", ()]
    overrides += ["OUTPUT_DIR", tmp_path, "SOLVER.MAX_ITER", 2]
    result = cli("train", "--config-file", FORMAT_1 / "config.yaml", "--resume", *overrides)
    assert "Starting training from iteration 1" in result.err
    assert (tmp_path / "model_final.pth").exists()


@pytest.mark.parametrize(("image_width", "expected"), [(0, (64, 64)), (96, (64, 96))])
def test_upgrade_content_takes_stq_size_from_the_config(image_width, expected):
    """`stq_size` is the input size that HDC's semantic-to-query modules were built for."""
    content = {"config": f"MODEL.HDC.IMAGE_SIZE: 64\nMODEL.HDC.IMAGE_WIDTH: {image_width}"}
    assert upgrade_content(content, "model")["stq_size"] == expected
    assert upgrade_content(content | {"stq_size": (32, 32)}, "model")["stq_size"] == (32, 32)


@pytest.mark.parametrize(
    ("standardize", "expected"), [(True, [[-19.0], [21.0]]), (False, [[-np.inf], [np.inf]])]
)
def test_upgrade_content_estimates_venice_input_bounds(standardize, expected):
    """The bounds are the stored mean ("centre") ± 10 standard deviations ("spread")."""
    state = {"members.0.centre": torch.tensor([1.0]), "members.0.spread": torch.tensor([2.0])}
    content = {"model": state, "recipe": {"standardize": standardize}}
    assert upgrade_content(content, "Venice")["input_bounds"].tolist() == expected
