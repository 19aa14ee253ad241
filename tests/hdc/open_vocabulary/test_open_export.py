"""Exporting the tiny open-vocabulary model with fixed expressions."""

import json

import numpy as np
import pytest
import torch

from hdc_venice import Predictor
from hdc_venice.data.images import read_image, resize_image
from hdc_venice.deploy.exportable_open_model import ExportableOpenModel, OpenModelOutputs
from hdc_venice.predictor import load_any_model
from tests.cli.pages import list_blocks
from tests.support import GOLDEN_DIRECTORY, ROOT

RUN_DIRECTORY = GOLDEN_DIRECTORY / "format_1_objects"
IMAGES = [read_image(RUN_DIRECTORY / f"scenes/{index}.png") for index in range(3)]
ONNX_EXPRESSIONS = ["the red lamps on the left, the third dog", "the dog's nose"]
EXPRESSIONS = [
    *ONNX_EXPRESSIONS,
    "window left of the sky except the small one",
    *("the sky", "天空", "the middle window", "the two largest windows", "the ninth lamp"),
    *("the lamp next to the dog", "the windows above the lamp", "every dog except the left one"),
    *("lamp, window, the left lamp", "left one", "the lamp's base"),
]


def assert_outputs_match_predictor(run_graph, weights, expressions, categories):
    predictor = Predictor(weights, device="cpu", clean_masks=False)
    outcomes = set()
    for image in IMAGES:
        outputs = run_graph(np.array(resize_image(image, predictor.model.input_size))[None])
        for expected, *row in zip(predictor(image, expressions), *outputs, strict=True):
            actual = OpenModelOutputs(*row)
            np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)
            assert actual.no_target == (expected.no_target_prob > 0.5)
            assert actual.no_target_prob == pytest.approx(expected.no_target_prob, abs=1e-4)
            actual_counts = dict(zip(categories, actual.counts, strict=True))
            assert actual_counts == dict.fromkeys(categories, 0) | expected.counts
            is_used = actual.instance_masks.any((1, 2))
            classes = np.bincount(actual.instance_classes[is_used], minlength=len(categories))
            assert classes.tolist() == actual.counts.tolist()
            scores = 1 / (1 + np.exp(-actual.instance_scores[is_used]))
            assert all(np.isclose(scores, x.score, atol=1e-3).any() for x in expected.instances)
            assert not (actual.instance_masks & (actual.logits <= 0)).any()
            outcomes.add(expected.no_target)
    assert outcomes == {False, True}


def test_padded_decoding_matches_the_predictor(open_model_path, monkeypatch):
    exportable = ExportableOpenModel(load_any_model(open_model_path), EXPRESSIONS)

    def run_padded(images):
        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(torch.compiler, "is_exporting", lambda: True)
            # The graph must need neither text encoder.
            patch.setattr(exportable.model.encoder.text_model, "forward", None)
            patch.setattr(exportable.model.network.text, "forward", None)
            return [output.numpy() for output in exportable(torch.from_numpy(images))]

    assert_outputs_match_predictor(run_padded, open_model_path, EXPRESSIONS, exportable.categories)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_exported_graph_matches_the_predictor(cli, open_model_path, tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    onnx_path = tmp_path / "open.onnx"
    result = cli("export", "--weights", open_model_path, "--output", onnx_path, *ONNX_EXPRESSIONS)
    assert result.status == 0, result.err
    graph = onnx.load(onnx_path).graph
    assert {node.domain for node in graph.node} == {""}
    assert not [x.name for x in graph.initializer if ".text" in x.name]
    assert str(ROOT).encode() not in onnx_path.read_bytes()

    session = onnxruntime.InferenceSession(onnx_path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["expressions"]) == ONNX_EXPRESSIONS
    assert_outputs_match_predictor(
        lambda images: session.run(OpenModelOutputs._fields, {"images": images}),
        open_model_path,
        ONNX_EXPRESSIONS,
        json.loads(metadata["categories"]),
    )

    monkeypatch.chdir(tmp_path)
    IMAGES[0].save("photo.jpg")
    (recipe,) = (x for x in list_blocks(ROOT / "docs/predicting.md", "python") if "open.onnx" in x)
    variables = {}
    exec(recipe, variables)
    predictor = Predictor(open_model_path, device="cpu", clean_masks=False)
    for expected in predictor("photo.jpg", ONNX_EXPRESSIONS):
        assert np.mean(variables["masks"][expected.expression] != expected.mask) < 1e-3


@pytest.mark.slow  # It needs the `export` extra.
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give at least one"),
        (["the sky", "?!"], "empty of words"),
        (["sky " * 64], "65 tokens"),
        (["--weights", RUN_DIRECTORY / "model_final.pth", "the sky"], "so omit 'the sky'"),
    ],
)
def test_export_rejects_invalid_arguments(cli, open_model_path, tmp_path, arguments, message):
    onnx_path = tmp_path / "open.onnx"
    result = cli("export", "--weights", open_model_path, "--output", onnx_path, *arguments)
    assert result.is_input_error(message)
    assert not onnx_path.exists()


@pytest.mark.slow  # It needs the `export` extra.
def test_export_selects_hdc_open_for_expressions_and_rejects_venice(cli, tmp_path):
    result = cli("export", "--venice", "venice.pth", "--output", tmp_path / "open.onnx", "the sky")
    assert result.is_input_error("hdc-open cannot be exported with Venice")
