"""Files and outputs of version 0.2.0 for `ObjectNetwork` models, such as the pretrained `starter`.

Never regenerate the files.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from hdc_venice import Predictor
from hdc_venice.data import load_dataset
from tests.support import GOLDEN_DIRECTORY, ROOT

OBJECT_GOLDEN_DIRECTORY = GOLDEN_DIRECTORY / "format_1_objects"
STARTER_INPUT_SIZE = 384
FIRST_RESUMED_LOSS = 9.71464  # As version 0.2.0 computes it after resuming.


def assert_predictions_match(predictions, expected, logit_tolerance):
    logits = np.stack([prediction.logits for prediction in predictions])
    np.testing.assert_allclose(logits, expected["logits"], atol=logit_tolerance)
    probabilities = [prediction.no_target_prob for prediction in predictions]
    np.testing.assert_allclose(probabilities, expected["no_target_prob"], atol=1e-4)
    counts = [list(prediction.counts.values()) for prediction in predictions]
    np.testing.assert_allclose(counts, expected["counts"], atol=1e-3)
    assert [prediction.no_target for prediction in predictions] == expected["no_target"].tolist()
    assert [prediction.count for prediction in predictions] == expected["object_counts"].tolist()


def get_gains(predictions):
    """Return the IoU gain that the Venice re-ranker predicts for each alternative mask."""
    return [[rival.gain for rival in prediction.rivals] for prediction in predictions]


def test_stored_object_model_and_venice_give_recorded_predictions():
    expected = np.load(OBJECT_GOLDEN_DIRECTORY / "expected.npz")
    predictor = Predictor(
        OBJECT_GOLDEN_DIRECTORY / "model_final.pth",
        OBJECT_GOLDEN_DIRECTORY / "venice_final.pth",
        "cpu",
    )
    records = list(load_dataset(OBJECT_GOLDEN_DIRECTORY / "scenes.jsonl"))[
        : len(expected["logits"])
    ]
    predictions = [predictor(record.image, record.expression) for record in records]
    assert_predictions_match(predictions, expected, logit_tolerance=1e-3)
    np.testing.assert_allclose(get_gains(predictions), expected["gains"], atol=5e-3)


def test_stored_fine_tuning_checkpoint_resumes(cli, tmp_path):
    shutil.copy(OBJECT_GOLDEN_DIRECTORY / "model_0000003.pth", tmp_path)
    shutil.copy(
        OBJECT_GOLDEN_DIRECTORY / "model_final.pth", tmp_path / "model_best.pth"
    )  # From iteration 2.
    overrides = "DATASETS.TRAIN", OBJECT_GOLDEN_DIRECTORY / "scenes.jsonl", "OUTPUT_DIR", tmp_path
    result = cli(
        "train", "--config-file", OBJECT_GOLDEN_DIRECTORY / "config.yaml", "--resume", *overrides
    )
    assert result.status == 0, result.err
    first_entry = json.loads((tmp_path / "metrics.json").read_text().splitlines()[0])
    assert first_entry["iteration"] == 4
    assert first_entry["total_loss"] == pytest.approx(FIRST_RESUMED_LOSS, rel=1e-3)
    assert (tmp_path / "venice_final.pth").exists()


def resize_like_pillow_12(path):
    """Resize to the starter's input size, first the width and then the height.

    The outputs were recorded with that order. Pillow 13 rounds differently on some images.
    """
    with Image.open(path) as image:
        resized = image.resize((STARTER_INPUT_SIZE, image.height), Image.Resampling.BILINEAR)
    return resized.resize((STARTER_INPUT_SIZE, STARTER_INPUT_SIZE), Image.Resampling.BILINEAR)


@pytest.mark.slow
def test_starter_gives_recorded_predictions_on_the_example_images():
    expected = np.load(GOLDEN_DIRECTORY / "starter_outputs.npz")
    paths = [ROOT / "hdc_venice/deploy/examples" / name for name in expected["images"]]
    requests = list(
        zip(map(resize_like_pillow_12, paths), expected["expressions"].tolist(), strict=True)
    )
    base_predictor = Predictor("starter", venice=False, device="cpu")
    assert_predictions_match(list(base_predictor.stream(requests)), expected, logit_tolerance=0.02)
    reranked = Predictor("starter", venice="starter", device="cpu").stream(requests)
    np.testing.assert_allclose(get_gains(reranked), expected["gains"], atol=5e-3)
