"""Named models: the pretrained `starter`, and the HDC authors' checkpoints from a mocked hub."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch

from hdc_venice import InputError, Predictor
from hdc_venice.data import load_dataset, masks
from hdc_venice.data.coco import SUPERCATEGORIES
from hdc_venice.hdc.checkpoint import model_file, model_zoo
from hdc_venice.hdc.checkpoint.convert_cohd import read_count_classes
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.checkpoint.model_zoo import MODELS, STARTER_FILE
from hdc_venice.venice.gate import CLOSED_GATE
from tests.golden.golden_inputs import make_image, make_weights
from tests.support import (
    GOLDEN_DIRECTORY,
    ROOT,
    get_sample_directory,
    read_lines,
    train_model,
    write_generated_vocabulary,
)

# One COCO category of each supercategory, in their order.
COCO_IDS = (1, 9, 10, 25, 27, 43, 44, 61, 62, 77, 78, 90)
CLASS_INDEX_NAMES = tuple(map(str, range(12)))


def write_count_tables(directory, count_classes, coco_ids=COCO_IDS):
    category_indices = {coco_id: index for index, coco_id in enumerate(coco_ids)}
    (directory / "cateid2coco.json").write_text(json.dumps(category_indices))
    (directory / "cocoidtosuper.json").write_text(json.dumps(dict(enumerate(count_classes))))


def test_read_count_classes_names_classes_from_tables(tmp_path):
    write_count_tables(tmp_path, [[11 - index, "ignored"] for index in range(12)])
    assert read_count_classes(tmp_path) == SUPERCATEGORIES[::-1]


def test_read_count_classes_returns_indices_without_tables(tmp_path):
    assert read_count_classes(tmp_path) == CLASS_INDEX_NAMES


@pytest.mark.parametrize(
    "count_classes",
    [[[index // 2] for index in range(12)], [[name] for name in SUPERCATEGORIES], [[0]]],
)
def test_read_count_classes_returns_indices_for_invalid_tables(count_classes, tmp_path):
    write_count_tables(tmp_path, count_classes)
    assert read_count_classes(tmp_path) == CLASS_INDEX_NAMES


@pytest.mark.parametrize("no_target_id", ["-1", "0", "None"])
def test_read_count_classes_ignores_no_target_class(no_target_id, tmp_path):
    write_count_tables(tmp_path, [[index] for index in range(13)], [*COCO_IDS, no_target_id])
    assert read_count_classes(tmp_path) == SUPERCATEGORIES


def test_cohd_model_is_downloaded_and_converted_once(tmp_path, monkeypatch):
    snapshot_directory = tmp_path / "snapshot"
    snapshot_directory.mkdir()
    write_count_tables(snapshot_directory, [[index] for index in range(12)])
    state = make_weights(GOLDEN_DIRECTORY / "cohd_swin_tiny_keys.json", 0, True)
    checkpoint_path = snapshot_directory / "CoHD_grefcoco_swin_tiny.pth"
    torch.save({"model": state, "trainer": {"iteration": 7}, "iteration": 7}, checkpoint_path)
    encoder_directory = str(write_generated_vocabulary(tmp_path))
    config_and_tokenizer = model_file.read_text_config_and_tokenizer(encoder_directory)
    downloads = []

    def mock_download(repository, **_):
        downloads.append(repository)
        return snapshot_directory

    monkeypatch.setattr(
        model_file, "read_text_config_and_tokenizer", lambda _: config_and_tokenizer
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock_download)
    monkeypatch.setenv("HDC_VENICE_CACHE", str(tmp_path / "cache"))
    expected_weights = ModelFile.read(checkpoint_path).weights
    ModelFile.read("cohd-swin-t")
    shutil.rmtree(snapshot_directory)
    predictor = Predictor("cohd-swin-t", device="cpu")
    assert downloads == ["RobertLuo1/CoHD"]
    torch.testing.assert_close(predictor.model.state_dict(), expected_weights)
    assert tuple(predictor(make_image(0), "w7").counts) == SUPERCATEGORIES
    shutil.rmtree(tmp_path / "cache")  # The converted model is large.


def test_cohd_download_failure_names_repository(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path / "empty")
    monkeypatch.setenv("HDC_VENICE_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"huggingface\.co/RobertLuo1/CoHD"):
        Predictor("cohd-swin-b")


@pytest.fixture
def local_encoder_model(tiny_starter_overrides, tmp_path):
    """The `ModelFile` of a tiny starter whose two frozen encoders were local directories."""
    train_model(tmp_path, tiny_starter_overrides, config="starter.yaml")
    return ModelFile.read(tmp_path / "model_final.pth")


def test_packing_rejects_local_encoders(local_encoder_model):
    with pytest.raises(InputError, match=r"MODEL\.HDC\.TEXT\.ENCODER is a local directory"):
        local_encoder_model.pack_without_encoders()


def test_packed_model_downloads_and_verifies_its_encoders(
    local_encoder_model, tiny_bert, tiny_vit, tmp_path, monkeypatch
):
    hub_directories = {"owner/bert": tiny_bert, "owner/vit": tiny_vit}

    def mock_download(repository, filename, **_):
        return f"{hub_directories[repository]}/{filename}"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock_download)
    settings = local_encoder_model.metadata.settings
    settings["MODEL.HDC.TEXT.ENCODER"] = "owner/bert"
    settings["MODEL.HDC.VISION.ENCODER"] = "owner/vit"
    packed_path = tmp_path / "packed.pth"
    local_encoder_model.pack_without_encoders().write(packed_path)
    packed_keys = torch.load(packed_path)["model"].keys()
    assert not [key for key in packed_keys if ".bert." in key or ".encoder." in key]

    monkeypatch.setitem(model_zoo.PACKAGED_FILES, "starter", packed_path)
    actual_weights = Predictor("starter", device="cpu").model.state_dict()
    torch.testing.assert_close(actual_weights, local_encoder_model.weights, atol=1e-6, rtol=1e-3)

    modified_path = tmp_path / "model.safetensors"
    modified_path.write_bytes(b"other weights")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: modified_path)
    with pytest.raises(InputError, match="not the weights"):
        Predictor("starter")


def test_offline_error_gives_download_commands(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    command_pattern = r"hf download \S+ model.safetensors --revision \w{40} --cache-dir hub"
    with pytest.raises(InputError, match=command_pattern) as exception_info:
        Predictor()
    assert f"cp -R hub/. {tmp_path}" in str(exception_info.value)


def test_models_command_lists_every_model(cli):
    output = cli("models").out
    assert all(name in output for name in MODELS)


def test_misspelled_model_name_gets_suggestion():
    with pytest.raises(InputError, match="Did you mean starter"):
        Predictor("startr")


def test_starter_file_is_under_20_megabytes():
    assert STARTER_FILE.stat().st_size < 20e6


def test_test_command_rejects_prediction_only_model(cli, synthetic_directory):
    overrides = [
        "MODEL.WEIGHTS",
        "starter-sam",
        "DATASETS.TEST",
        synthetic_directory / "test.jsonl",
    ]
    assert cli("test", "--config-file", "starter.yaml", *overrides).is_input_error("`score`")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["starter", "starter-sam"])
def test_starter_venice_reranks_with_open_gate(name):
    predictor = Predictor(name, venice=name)
    image_path = ROOT / "hdc_venice/deploy/examples/cats.jpg"
    assert predictor.reranking.model.gate != CLOSED_GATE
    predictions = predictor(image_path, ["the cat on the left", "both cats", "the airplane"])
    assert [prediction.count for prediction in predictions] == [1, 2, 0]
    left_cat = predictions[0]
    assert left_cat.rivals
    assert len(left_cat.logits) == (256 if name == "starter-sam" else 96)
    predictor.reranking = None
    without_venice = predictor(image_path, "the cat on the left")
    np.testing.assert_allclose(without_venice.logits, left_cat.rivals[0].logits, atol=0.01)


@pytest.mark.slow
def test_starter_reproduces_its_validation_metrics(cli, tmp_path):
    overrides = ["MODEL.WEIGHTS", "starter", "OUTPUT_DIR", tmp_path]
    overrides += ["DATASETS.TEST", get_sample_directory("real") / "val.jsonl"]
    assert cli("test", "--config-file", "starter.yaml", *overrides).status == 0
    metrics = json.loads((tmp_path / "inference/val/metrics.json").read_text())
    assert metrics["gIoU"] == pytest.approx(55.8, abs=0.5)
    assert metrics["T-acc"] > 90
    assert "seen_images" not in metrics


@pytest.mark.slow
def test_predict_segments_with_starter(cli, tmp_path):
    dataset = load_dataset(get_sample_directory("real") / "val.jsonl")
    record = next(record for record in dataset if record.expression == "pizza bottom left")
    result = cli(
        "predict",
        "--weights=starter",
        "--output",
        tmp_path,
        record.image,
        record.expression,
        "the airplane",
    )
    pizza_prediction, airplane_prediction = read_lines(result.out)
    mask = masks.decode(pizza_prediction["mask"])
    gt_mask = masks.decode(masks.draw(record.targets, mask.shape))
    assert np.sum(mask & gt_mask) > 0.7 * np.sum(mask | gt_mask)
    assert len(pizza_prediction["instances"]) == 1
    assert airplane_prediction["no_target"] is True
