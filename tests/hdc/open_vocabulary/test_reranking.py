"""The tiny open-vocabulary model with the Venice re-ranker, and with SAM's outlines.

A rival is one of the candidate masks in a `Prediction`. The default is the model's own choice.
"""

from unittest import mock

import numpy as np
import pytest
import torch

from hdc_venice import Predictor
from hdc_venice.data import masks
from hdc_venice.hdc.open_vocabulary.reranking.alternatives import AlternativeName
from hdc_venice.hdc.open_vocabulary.reranking.candidates import CANDIDATE_NAMES
from hdc_venice.utils.errors import InputError
from hdc_venice.venice import Recipe, Venice
from hdc_venice.venice.features import compute_features
from hdc_venice.venice.gate import Gate
from hdc_venice.venice.model import Host
from hdc_venice.venice.outlining import OutlinedMask
from hdc_venice.venice.reranking import Reranking
from tests.support import GOLDEN_DIRECTORY, read_lines

RUN_DIRECTORY = GOLDEN_DIRECTORY / "format_1_objects"
IMAGES = [RUN_DIRECTORY / f"scenes/{index}.png" for index in range(2)]
BLANK_IMAGE = np.zeros((16, 16, 3), np.uint8)  # It has the size of the tiny model's logits.
EXPRESSIONS = ["the sky", "the red lamp, both windows", "the dog's nose", "left one"]


@pytest.fixture
def venice_path(predictor, tmp_path):
    """A Venice with random weights that never selects the default candidate."""
    candidates = predictor.build_candidates([(BLANK_IMAGE, "the sky")])
    torch.manual_seed(0)
    venice = Venice(Recipe(members=1), Host.from_features(compute_features(candidates)))
    venice.gate = Gate(threshold=-1, margin=-torch.inf)
    venice.save(tmp_path / "venice.pth")
    return tmp_path / "venice.pth"


def list_valid_names(predictor, expression):
    (valid_flags,) = predictor.build_candidates([(BLANK_IMAGE, expression)]).valid
    return {name for name, is_valid in zip(CANDIDATE_NAMES, valid_flags, strict=True) if is_valid}


def test_default_rival_is_the_prediction_without_venice(open_model_path, venice_path):
    requests = [(image, EXPRESSIONS) for image in IMAGES]
    expected = Predictor(open_model_path, device="cpu").stream(requests)
    actual = Predictor(open_model_path, venice_path, device="cpu").stream(requests)
    for reranked, plain in zip(actual, expected, strict=True):
        assert not any(rival.is_default and rival.is_chosen for rival in reranked.rivals)
        np.testing.assert_array_equal(reranked.select_default().label_map, plain.label_map)


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [(AlternativeName.LARGEST_INSTANCE, 1), (AlternativeName.OTHER_INSTANCES, 2)],
)
def test_rival_has_its_own_instances(scripted_predictor, venice_path, name, expected_count):
    scripted_predictor.reranking = Reranking(venice_path)
    _, prediction = scripted_predictor(BLANK_IMAGE, ["the lamp", "the windows"])
    rival = prediction.select_rival([x.name for x in prediction.rivals].index(name))
    assert [(x.category, x.mask.sum()) for x in rival.instances] == [("window", 4)] * expected_count


@pytest.mark.parametrize("expression", ["the nose", "the lamp, the window"])
def test_parts_and_lists_get_no_object_candidates(scripted_predictor, expression):
    assert AlternativeName.FIRST_OBJECT in list_valid_names(scripted_predictor, "the lamp")
    assert list_valid_names(scripted_predictor, expression).isdisjoint(AlternativeName)


def test_predictor_rejects_the_venice_of_another_host(open_model_path):
    with pytest.raises(InputError, match="made for a host with"):
        Predictor(open_model_path, venice="starter")(IMAGES[0], "the sky")


def test_venice_commands_accept_the_open_model(cli, open_model_path, tmp_path):
    flags = ["--weights", open_model_path, "--dataset", RUN_DIRECTORY / "scenes.jsonl"]
    assert cli("venice", "cache", *flags, "--output", tmp_path / "cache").status == 0
    assert cli("venice", "fit", tmp_path / "cache", "--output", tmp_path / "fitted.pth").status == 0
    assert Predictor(open_model_path, tmp_path / "fitted.pth")(IMAGES[0], "the sky").rivals


def test_test_command_with_venice_matches_predict(cli, open_model_path, venice_path, tmp_path):
    dataset_path = RUN_DIRECTORY / "scenes.jsonl"
    overrides = ["MODEL.WEIGHTS", open_model_path, "MODEL.VENICE.WEIGHTS", venice_path]
    overrides += ["DATASETS.TEST", dataset_path, "OUTPUT_DIR", tmp_path / "test"]
    assert cli("test", "--config-file", RUN_DIRECTORY / "config.yaml", *overrides).status == 0
    flags = ["--weights", open_model_path, "--venice", venice_path, "--no-cleaning"]
    cli("predict", *flags, "--output", tmp_path / "predict", dataset_path)
    tested_lines = read_lines((tmp_path / "test/inference/scenes/predictions.jsonl").read_text())
    predicted_lines = read_lines((tmp_path / "predict/predictions.jsonl").read_text())
    assert not all(line["no_target"] for line in predicted_lines)
    for tested, predicted in zip(tested_lines, predicted_lines, strict=True):
        assert "without_venice" in tested
        expected_mask = masks.decode(tested["mask"]) * (not tested["no_target"])
        assert (masks.decode(predicted["mask"]) != expected_mask).mean() < 1e-3


def test_sam_outlines_only_the_instances_of_a_target(scripted_predictor):
    outliner = mock.Mock()
    outliner.outline_instances.side_effect = lambda _, logits, instances: OutlinedMask(
        logits.roll(1, 1), instances.roll(1, 2)
    )
    scripted_predictor.outliner = outliner
    windows, guitar = scripted_predictor(BLANK_IMAGE, ["the windows", "the guitar"])
    (call,) = outliner.outline_instances.call_args_list
    *_, instances = call.args
    assert instances.sum((1, 2)).tolist() == [4, 4, 4]
    assert sorted(windows.boxes[:, 0].tolist()) == [2, 8, 14]
    assert guitar.no_target
