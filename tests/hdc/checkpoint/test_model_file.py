"""Model files that are damaged, foreign or inconsistent with their config."""

import os

import numpy as np
import pytest
import torch
from PIL import Image

from hdc_venice import InputError, Predictor


class CreatesDirectoryOnUnpickling:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def edited_model_runner(trained_run_directory, cli, tmp_path):
    """A function that saves an edited model file as edited.pth, and runs `predict` on it."""

    def run_predict(edit_content, *extra_arguments):
        model_path = tmp_path / "edited.pth"
        torch.save(edit_content(torch.load(trained_run_directory / "model_final.pth")), model_path)
        image_path = tmp_path / "image.png"
        Image.new("RGB", (8, 8)).save(image_path)
        arguments = ["--weights", model_path, *extra_arguments, "--output", tmp_path / "out"]
        return cli("predict", *arguments, image_path, "red")

    return run_predict


def remove_existence_head(content):
    state = {key: value for key, value in content["model"].items() if "existence" not in key}
    return content | {"model": state}


def prefix_state_keys(content):
    return content | {"model": {f"wrapped.{key}": value for key, value in content["model"].items()}}


def resize_level_embedding(content):
    state = content["model"] | {"network.decoder.level_embed": torch.zeros(3, 5)}
    return content | {"model": state}


def scale_weights(content):
    return content | {"model": {key: 1.001 * value for key, value in content["model"].items()}}


@pytest.mark.parametrize(
    ("edit_content", "expected_message"),
    [
        (remove_existence_head, "missing: network.counting.existence.0"),
        (prefix_state_keys, "unknown: wrapped."),
        (resize_level_embedding, "level_embed [3, 5] for [3, 16]"),
        (lambda content: content | {"model": 5}, "damaged"),
        (lambda content: content | {"tokenizer": "{}"}, "damaged"),
        (lambda content: content | {"format_version": 99}, "Upgrade hdc_venice"),
        (lambda content: content | {"format": "Venice"}, "is a Venice file"),
        (lambda content: {"model": content["model"]}, "import-weights"),
    ],
)
def test_predict_rejects_invalid_model_file(edited_model_runner, edit_content, expected_message):
    assert edited_model_runner(edit_content).is_input_error("edited.pth", expected_message)


def test_model_file_cannot_run_code(edited_model_runner, cli, tmp_path):
    marker_directory = tmp_path / "marker"
    extra_entry = {"extra": CreatesDirectoryOnUnpickling(marker_directory)}
    predict_result = edited_model_runner(lambda content: content | extra_entry)
    import_result = cli("import-weights", tmp_path / "edited.pth", tmp_path / "converted.pth")
    assert predict_result.is_input_error("could run code")
    assert import_result.is_input_error("could run code")
    assert not marker_directory.exists()


def test_venice_rejects_host_with_other_weights(edited_model_runner, trained_run_directory):
    venice_path = trained_run_directory / "venice_final.pth"
    result = edited_model_runner(scale_weights, "--venice", venice_path)
    assert result.is_input_error("venice_final.pth", "other weights")


def test_model_file_rejects_config_of_another_architecture(
    trained_run_directory, cli, tiny_overrides, tmp_path
):
    overrides = [*tiny_overrides, "MODEL.WEIGHTS", trained_run_directory / "model_final.pth"]
    overrides += ["OUTPUT_DIR", tmp_path, "MODEL.HDC.HEADS", 4]
    result = cli("test", "--config-file", "base.yaml", *overrides)
    assert result.is_input_error("HEADS is 4 in the config and 2")


def test_predictor_loads_weights_from_hub_url(trained_run_directory, monkeypatch):
    downloads = []

    def mock_download(repository, filename, **_):
        downloads.append((repository, filename))
        return trained_run_directory / filename

    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock_download)
    predictor = Predictor("hf://owner/model", "hf://owner/model")
    assert predictor(np.zeros((4, 4), np.uint8), "red").rivals
    assert downloads == [("owner/model", "model_final.pth"), ("owner/model", "venice_final.pth")]


def test_predictor_names_truncated_file(trained_run_directory, tmp_path):
    path = tmp_path / "truncated.pth"
    path.write_bytes((trained_run_directory / "model_final.pth").read_bytes()[:9999])
    with pytest.raises(InputError, match=r"truncated\.pth: damaged"):
        Predictor(path)
