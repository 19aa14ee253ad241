"""Fine-tuning an open-vocabulary model with tiny random encoders."""

import json
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from hdc_venice import Predictor
from hdc_venice.d2 import Tap, load_config, load_model, save_model
from hdc_venice.data import Record, Target
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.open_vocabulary.finetuning.decoding import ExpressionRouter
from hdc_venice.hdc.open_vocabulary.finetuning.vocabulary import TunedVocabulary
from hdc_venice.hdc.open_vocabulary.parsing import parse_clause
from hdc_venice.hdc.result import SampleResult
from hdc_venice.prediction import Prediction
from hdc_venice.utils.errors import InputError
from tests.support import GOLDEN_DIRECTORY, read_lines

BASE_DIRECTORY = GOLDEN_DIRECTORY / "format_1_objects"
IMAGE = BASE_DIRECTORY / "scenes/0.png"
OTHER_EXPRESSIONS = ["the sky", "the red lamp, both windows", "the dog's nose", "天空"]
MASK_SIZE = 16
# The category, and the top left corners of 2 x 2 instances in a 16 x 16 mask, by text.
TUNED_INSTANCES = {
    "every oil tank": ("oil_tank", [(7, 1), (1, 1), (13, 1), (13, 1)]),  # One is a duplicate.
    "every ship": ("ship", [(12, 10)]),
    "every pier": ("pier", []),
    "the rusty oil tank": ("oil_tank", [(7, 1)]),
    "the rusty oil tank and the old ship": ("ship", [(4, 4)]),
}
OPEN_INSTANCES = {"the tree": ("tree", [(2, 12)]), "the guitar": ("guitar", [])}


def build_vocabulary(expressions, no_target_expressions=()):
    targets = (Target([[0, 0, 1, 0, 1, 1]]),)
    records = [Record(0, "image.png", text, targets) for text in expressions]
    records += [Record(0, "image.png", text, ()) for text in no_target_expressions]
    return TunedVocabulary.from_records(records)


def build_result(category, corners, stride):
    size = MASK_SIZE // stride
    instance_logits = torch.full((len(corners) + 1, size, size), -4.0)
    for logits, (x, y) in zip(instance_logits, corners, strict=False):
        logits[y // stride : (y + 2) // stride, x // stride : (x + 2) // stride] = 4.0
    is_chosen = torch.arange(len(corners) + 1) < len(corners)
    return SampleResult(
        logits=instance_logits.amax(0),
        levels=[],
        instance_logits=instance_logits,
        instance_scores=8.0 * is_chosen - 4,
        instance_chosen=is_chosen,
        instance_classes=torch.zeros(len(is_chosen), dtype=torch.long),
        no_target=not corners,
        no_target_prob=0.1 if corners else 0.9,
        counts={category: float(len(corners))},
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the oil tanks on the left", True),
        ("a large red oil tank", True),
        ("the cargo ship", True),
        ("the ship next to the tree", True),
        ("the red blood cells", True),
        ("the fish tank", False),
        ("the friendship", False),
        ("the ship's deck", False),
        ("the tree next to the ship", False),
        ("the guitar", False),
        ("the left one", False),
    ],
)
def test_vocabulary_covers_only_trained_nouns(text, expected):
    expressions = ["every oil tank", "both ships and the red blood cell", "the ship by the tree"]
    vocabulary = build_vocabulary(expressions, ["the guitar"])
    assert vocabulary.covers_clause(parse_clause(text)) == expected


@pytest.mark.parametrize(
    ("expression", "expected_instances"),
    [
        ("the oil tanks", [(1, "oil_tank"), (7, "oil_tank"), (13, "oil_tank")]),
        ("the second oil tank from the left", [(7, "oil_tank")]),
        ("all oil tanks except the rightmost one", [(1, "oil_tank"), (7, "oil_tank")]),
        ("the fourth oil tank from the left", []),
        ("the oil tank nearest to the ship", [(13, "oil_tank")]),
        ("the oil tank nearest to the tree", [(1, "oil_tank")]),
        ("the oil tank nearest to the pier", []),
        ("the ship on the right", [(12, "ship")]),
        ("the ship on the left", []),
        ("the leftmost ship", [(12, "ship")]),
        ("the ship and the right ship", [(12, "ship")]),
        ("the ship, the guitar, the tree", [(2, "tree"), (12, "ship")]),
        ("the pier and the guitar", []),
        ("the rusty oil tank", [(7, "oil_tank")]),
        ("the rusty oil tank and the old ship", [(4, "ship")]),
    ],
)
def test_router_selects_instances(expression, expected_instances):
    router = ExpressionRouter(
        build_vocabulary(TUNED_INSTANCES),
        predict_tuned=lambda text: build_result(*TUNED_INSTANCES[text], stride=1),
        predict_open=lambda text: build_result(*OPEN_INSTANCES[text], stride=2),
        mask_size=(MASK_SIZE, MASK_SIZE),
    )
    result = router.predict_expression(expression)
    prediction = Prediction.from_result(result, router.mask_size)
    assert sorted((x.box[0], x.category) for x in prediction.instances) == expected_instances
    assert prediction.mask.sum() == 4 * len(expected_instances)
    assert sum(prediction.counts.values()) == len(expected_instances)
    assert prediction.no_target == (not expected_instances) == (prediction.no_target_prob > 0.5)


@pytest.fixture
def train_command(open_model_path, synthetic_directory):
    """The arguments of `hdc-venice`, without `OUTPUT_DIR`."""
    settings = {
        "MODEL.WEIGHTS": open_model_path,
        "MODEL.VENICE.ENABLED": False,
        "MODEL.HDC.TRAIN.VALIDATION": 0.1,
        "DATASETS.TRAIN": synthetic_directory / "train.jsonl",
        "DATASETS.TEST": synthetic_directory / "test.jsonl",
        "SOLVER.MAX_ITER": 4,
        "SOLVER.CHECKPOINT_PERIOD": 2,
    }
    overrides = [item for pair in settings.items() for item in pair]
    return ["train", "--config-file", BASE_DIRECTORY / "config.yaml", *overrides]


@pytest.fixture
def tuned_path(cli, train_command, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "tuned_open_model/model_final.pth"
    if not path.exists():
        result = cli(*train_command, "OUTPUT_DIR", path.parent)
        assert result.status == 0, result.err
    return path


def test_other_names_keep_their_predictions(tuned_path, open_model_path):
    actual_predictions = Predictor(tuned_path, device="cpu")(IMAGE, OTHER_EXPRESSIONS)
    expected_predictions = Predictor(open_model_path, device="cpu")(IMAGE, OTHER_EXPRESSIONS)
    for actual, expected in zip(actual_predictions, expected_predictions, strict=True):
        np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)
        assert actual.counts == expected.counts


def test_trained_names_use_only_the_trained_network(tuned_path):
    predictor = Predictor(tuned_path, device="cpu")
    expected = Predictor(predictor.model.tuned_model, device="cpu")(IMAGE, "the red circle")
    with mock.patch.object(predictor.model.open_model, "encode_image") as encode_image:
        actual = predictor(IMAGE, "the red circle")
    encode_image.assert_not_called()
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-4)
    untuned = Predictor(BASE_DIRECTORY / "model_final.pth", device="cpu")(IMAGE, "the red circle")
    assert not np.allclose(actual.logits, untuned.logits, atol=1e-2)


def test_resume_is_exact_without_the_initial_file(cli, train_command, tuned_path, tmp_path):
    shutil.copy(tuned_path.with_name("model_0000001.pth"), tmp_path)
    command, *arguments = train_command
    overrides = ["OUTPUT_DIR", tmp_path, "MODEL.WEIGHTS", "deleted.pth"]
    assert cli(command, "--resume", *arguments, *overrides).status == 0
    actual = ModelFile.read(tmp_path / "model_final.pth")
    expected = ModelFile.read(tuned_path)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)


def test_train_test_and_predict_agree(cli, tuned_path, synthetic_directory, tmp_path):
    dataset_path = synthetic_directory / "test.jsonl"
    config_path = tuned_path.with_name("config.yaml")
    assert cli("test", "--config-file", config_path, "OUTPUT_DIR", tmp_path).status == 0
    train_metrics, test_metrics = (
        json.loads((directory / "inference/test/metrics.json").read_text())
        for directory in (tuned_path.parent, tmp_path)
    )
    assert train_metrics == test_metrics
    flags = ["--weights", tuned_path, "--no-cleaning", "--output", tmp_path / "predict"]
    cli("predict", *flags, dataset_path)
    predictions_path = tmp_path / "predict/predictions.jsonl"
    result = cli("score", "--dataset", dataset_path, "--predictions", predictions_path)
    assert not all(line["no_target"] for line in read_lines(predictions_path.read_text()))
    assert json.loads(result.out)["gIoU"] == pytest.approx(test_metrics["gIoU"], abs=0.1)


def test_saved_and_pickled_copies_match_the_original(tuned_path, tmp_path):
    expression = "the left circle and the sky"
    predictor = Predictor(tuned_path, device="cpu")
    expected = predictor(IMAGE, expression).logits
    save_model(load_model(tuned_path), tmp_path / "copy.pth")
    copies = [Predictor(tmp_path / "copy.pth", device="cpu"), pickle.loads(pickle.dumps(predictor))]
    for copied_predictor in copies:
        np.testing.assert_allclose(copied_predictor(IMAGE, expression).logits, expected, atol=1e-5)


def test_training_with_venice_is_rejected(cli, train_command, tmp_path):
    result = cli(*train_command, "OUTPUT_DIR", tmp_path, "MODEL.VENICE.ENABLED", True)
    assert result.is_input_error("does not support Venice")


def test_unsupported_features_raise(tuned_path, tmp_path):
    from hdc_venice.deploy.export import export_model

    calls = [
        lambda: Predictor(tuned_path, venice="starter"),
        lambda: Predictor(tuned_path).build_candidates([(IMAGE, "the sky")]),
        lambda: Tap(load_model(tuned_path), load_config()),
        lambda: export_model(tuned_path, None, tmp_path / "model.onnx"),
        lambda: load_model(tuned_path).train()([]),
    ]
    for call in calls:
        with pytest.raises(InputError, match="fine-tuned hdc-open does not support"):
            call()
