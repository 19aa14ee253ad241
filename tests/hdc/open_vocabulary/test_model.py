"""The open-vocabulary model with tiny random encoders: loading, decoding and training."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import SiglipModel

from hdc_venice import Predictor
from hdc_venice.d2 import HDC, load_model, save_model
from hdc_venice.hdc.checkpoint import model_zoo
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.checkpoint.open_model_file import OpenVocabularyModelFile, load_encoder
from hdc_venice.hdc.open_vocabulary.training import pipeline
from hdc_venice.utils.errors import InputError
from tests.support import GOLDEN_DIRECTORY, read_lines

IMAGES = [GOLDEN_DIRECTORY / f"format_1_objects/scenes/{index}.png" for index in range(3)]
BLANK_IMAGE = np.zeros((16, 16, 3), np.uint8)  # It has the size of the tiny model's logits.
EXPRESSIONS = ["the sky", "the red lamp, both windows", "the dog's nose", "天空"]


def stack_logits(predictions):
    return np.stack([prediction.logits for prediction in predictions])


def test_siglip_matches_transformers(siglip_file, siglip_directory):
    encoder = load_encoder(siglip_file)
    reference = SiglipModel.from_pretrained(siglip_directory).requires_grad_(False)
    token_ids = F.pad(torch.tensor([encoder.tokenize_text("the sky")]), (0, 61))
    expected_text = F.normalize(reference.text_model(token_ids).pooler_output)
    torch.testing.assert_close(encoder.embed_texts(["The SKY"]), expected_text)

    pixels = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    output = reference.vision_model(pixels / 127.5 - 1, interpolate_pos_encoding=True)
    tokens = output.last_hidden_state.flatten(0, 1)[:, None]
    # Attention to a single token is its value and output projection.
    expected_patches, _ = reference.vision_model.head.attention(tokens, tokens, tokens)
    torch.testing.assert_close(encoder.embed_patches(pixels), expected_patches.transpose(0, 1))


def test_hub_file_is_hashed_again_only_if_modified(siglip_file, siglip_directory):
    siglip_file.download_directory()
    with mock.patch.object(model_zoo, "hash_file", return_value=b"other"):
        siglip_file.download_directory()
        os.utime(siglip_directory / "model.safetensors", ns=(1, 1))
        with pytest.raises(InputError, match="not the weights"):
            siglip_file.download_directory()


@pytest.mark.parametrize(
    ("expression", "expected_xs", "expected_counts"),
    [
        ("the windows", [1, 7, 13], {"window": 3}),
        ("the second window from the left", [7], {"window": 1}),
        ("the two rightmost windows", [7, 13], {"window": 2}),
        ("the window next to the lamp", [13], {"window": 1}),
        ("every window except the left one", [7, 13], {"window": 2}),
        ("the fourth window", [], {"window": 0}),
        ("lamp, guitar, nose", [1, 12], {"lamp": 1, "guitar": 0, "nose": 1}),
        ("the lamp and the left lamp", [12], {"lamp": 1}),
        ("the nose", [1], {"nose": 1}),
        ("the dog's nose", [], {"nose": 0}),
        ("the lamp next to the dog", [], {"lamp": 0}),
    ],
)
def test_predictor_selects_instances(scripted_predictor, expression, expected_xs, expected_counts):
    prediction = scripted_predictor(BLANK_IMAGE, expression)
    assert sorted(prediction.boxes[:, 0].tolist()) == expected_xs
    assert prediction.mask.sum() == 4 * len(expected_xs)
    assert prediction.counts == expected_counts
    assert prediction.no_target == (not expected_xs) == (prediction.no_target_prob > 0.5)
    assert not prediction.reached_object_limit
    for category, count in expected_counts.items():
        assert sum(x.category == category for x in prediction.instances) == count


@pytest.mark.parametrize(
    ("expression", "expected_log_odds"),
    [("the window", 1.0), ("the window above the lamp", 0.5), ("the nose", 2.0)],
)
def test_score_depends_on_relations_and_parts(scripted_predictor, expression, expected_log_odds):
    instance, *_ = scripted_predictor(BLANK_IMAGE, expression).instances
    assert instance.score == pytest.approx(1 / (1 + np.exp(-expected_log_odds)))


@pytest.mark.parametrize(
    ("expression", "is_checked"),
    [("the red lamp", False), ("the lamp", False), ("the red cat", True), ("the cat", False)],
)
def test_referring_head_rejects_only_described_objects(scripted_predictor, expression, is_checked):
    score_layer = scripted_predictor.model.heads.referring.score[-1]
    for bias, expected_no_target in ((20.0, False), (-20.0, is_checked)):
        score_layer.bias.data.fill_(bias)
        assert scripted_predictor(BLANK_IMAGE, expression).no_target == expected_no_target


def test_predictor_applies_both_thresholds(scripted_predictor):
    scripted_predictor.mask_threshold = 0.01
    assert scripted_predictor(BLANK_IMAGE, "the left window").mask.sum() == 4
    scripted_predictor.mask_threshold = 0.95
    assert scripted_predictor(BLANK_IMAGE, "the left window").no_target
    scripted_predictor.mask_threshold = 0.5
    scripted_predictor.no_target_threshold = 0.1
    assert scripted_predictor(BLANK_IMAGE, "the left window").no_target


def test_stream_and_threads_match_single_calls(predictor):
    expected = stack_logits(predictor(image, text) for image in IMAGES for text in EXPRESSIONS)
    streamed = predictor.stream((image, EXPRESSIONS) for image in IMAGES)
    np.testing.assert_allclose(stack_logits(streamed), expected, atol=1e-3)
    with ThreadPoolExecutor(3) as executor:
        batches = executor.map(lambda image: stack_logits(predictor(image, EXPRESSIONS)), IMAGES)
        np.testing.assert_allclose(np.concatenate(list(batches)), expected, atol=1e-3)


def test_pickled_predictor_matches_original(predictor):
    expected = stack_logits(predictor(IMAGES[0], EXPRESSIONS))
    restored = pickle.loads(pickle.dumps(predictor))
    np.testing.assert_allclose(stack_logits(restored(IMAGES[0], EXPRESSIONS)), expected, atol=1e-5)


def test_predictor_encodes_each_image_and_text_once(predictor):
    model = predictor.model
    image_hook = mock.Mock(return_value=None)
    text_hook = mock.Mock(return_value=None)
    predictor(IMAGES[0], EXPRESSIONS)
    model.encoder.vision_model.register_forward_hook(image_hook)
    model.encoder.text_model.register_forward_hook(text_hook)
    model.network.text.register_forward_hook(text_hook)
    predictor(IMAGES[0], EXPRESSIONS)
    predictor(IMAGES[1], EXPRESSIONS)
    assert (image_hook.call_count, text_hook.call_count) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_reduced_precision_is_close_to_float32(predictor, open_model_path, dtype):
    actual = Predictor(open_model_path, device="cpu", dtype=dtype)(IMAGES[0], "the hat")
    np.testing.assert_allclose(actual.logits, predictor(IMAGES[0], "the hat").logits, atol=0.3)


@pytest.mark.parametrize(
    ("expression", "message"), [("sky " * 64, "65 tokens"), ("?!", "empty of words")]
)
def test_predictor_rejects_unreadable_expressions(predictor, expression, message):
    with pytest.raises(InputError, match=message):
        predictor(IMAGES[0], expression)


def test_unsupported_features_raise(predictor, open_model_path, tmp_path):
    calls = [
        lambda: save_model(predictor.model, tmp_path / "model.pth"),
        lambda: ModelFile.read(open_model_path),
        lambda: predictor.model.train()([]),
    ]
    for call in calls:
        with pytest.raises(InputError, match="hdc-open does not support"):
            call()


def test_test_command_matches_predict_and_score(cli, open_model_path, tmp_path):
    assert isinstance(load_model(open_model_path), HDC)
    run_directory = GOLDEN_DIRECTORY / "format_1_objects"
    dataset_path = run_directory / "scenes.jsonl"
    overrides = ["MODEL.WEIGHTS", open_model_path, "DATASETS.TEST", dataset_path]
    overrides += ["OUTPUT_DIR", tmp_path / "test", "MODEL.VENICE.ENABLED", False]
    assert cli("test", "--config-file", run_directory / "config.yaml", *overrides).status == 0
    metrics = json.loads((tmp_path / "test/inference/scenes/metrics.json").read_text())
    flags = ["--weights", open_model_path, "--no-cleaning", "--output", tmp_path / "predict"]
    cli("predict", *flags, dataset_path)
    predictions_path = tmp_path / "predict/predictions.jsonl"
    result = cli("score", "--dataset", dataset_path, "--predictions", predictions_path)
    assert not all(line["no_target"] for line in read_lines(predictions_path.read_text()))
    assert json.loads(result.out)["gIoU"] == pytest.approx(metrics["gIoU"], abs=0.1)


def test_training_resumes_from_finished_stages(train_tiny_heads, open_model_path, monkeypatch):
    monkeypatch.delattr(pipeline, "train_dense_head")
    monkeypatch.delattr(pipeline, "train_referring_head")
    monkeypatch.delattr(pipeline, "collect_samples")
    actual_state = train_tiny_heads(open_model_path.parent).state_dict()
    torch.testing.assert_close(
        actual_state, OpenVocabularyModelFile.read_if_open_vocabulary(open_model_path).model
    )


def test_packaged_file_is_small_and_refers_to_public_sources():
    file = OpenVocabularyModelFile.read_if_open_vocabulary("hdc-open")
    assert model_zoo.OPEN_FILE.stat().st_size < 20e6
    assert (file.base, file.encoder) == ("starter", list(model_zoo.SIGLIP_FILE))
