"""The configs `recommended` and `recommended_fast`, from training to one mask per object."""

import numpy as np
import pytest
import torch
from PIL import Image

from hdc_venice import Predictor
from hdc_venice.data import load_dataset, masks
from hdc_venice.visualization.overlay import COLORS, EXTRA_COLORS, draw_outline
from tests.support import WITH_VENICE, read_lines, read_weights, train_model


def test_recommended_config_adds_instance_head_that_predict_uses(
    trained_run_directory, tiny_overrides, synthetic_directory, cli, tmp_path, nonempty_masks
):
    initial_overrides = (
        "MODEL.WEIGHTS",
        str(trained_run_directory / "model_final.pth"),
        "SOLVER.MAX_ITER",
        0,
    )
    train_model(
        tmp_path,
        tiny_overrides,
        *initial_overrides,
        "DATASETS.TEST",
        (),
        "MODEL.VENICE.ENABLED",
        False,
        config="recommended.yaml",
    )
    old_weights, new_weights = (
        read_weights(directory / "model_final.pth")
        for directory in (trained_run_directory, tmp_path)
    )
    assert all(torch.equal(new_weights[key], x) for key, x in old_weights.items())
    assert {key.split(".")[1] for key in new_weights.keys() - old_weights.keys()} == {"instances"}
    weights_path = tmp_path / "model_final.pth"
    result = cli(
        "predict",
        "--weights",
        weights_path,
        "--output",
        tmp_path,
        synthetic_directory / "test.jsonl",
    )
    lines = read_lines(result.out)
    predictor = Predictor(weights_path, device="cpu")
    assert len(lines) == len(load_dataset(synthetic_directory / "test.jsonl"))
    assert all(line["instances"] for line in lines)
    for line in lines:
        instance_masks = [masks.decode(instance["mask"]) for instance in line["instances"]]
        assert (sum(instance_masks) == masks.decode(line["mask"])).all()
        expected = predictor(line["image"], line["expression"]).instances
        scores = [instance["score"] for instance in line["instances"]]
        assert scores == pytest.approx([instance.score for instance in expected], abs=1e-4)


def test_draw_outline_uses_one_color_per_instance():
    label_map = np.zeros((9, 12), np.uint8)
    label_map[3:6, 2:4] = 1
    label_map[3:6, 8:10] = 2
    overlay = draw_outline(np.asarray(Image.new("RGB", (12, 9))), label_map)
    assert [tuple(overlay[4, x]) for x in (1, 10)] == [COLORS["prediction"], EXTRA_COLORS[0]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recommended", "recommended_fast"])
def test_recommended_config_trains_and_predicts_on_real_images(
    name, refer_sample, tiny_overrides, tmp_path, nonempty_masks
):
    datasets = "DATASETS.TRAIN", ("hdc_refcoco_train",), "DATASETS.TEST", ("hdc_grefcoco_val",)
    config = f"grefcoco/{name}_swin_tiny.yaml"
    results = train_model(tmp_path, tiny_overrides, *datasets, *WITH_VENICE, config=config)
    assert results["hdc_grefcoco_val"]["samples"] == 39
    weights_paths = tmp_path / "model_final.pth", tmp_path / "venice_final.pth"
    predictor = Predictor(*weights_paths, "cpu", no_target_threshold=1)
    record = load_dataset("hdc_grefcoco_val")[0]
    result = predictor(record.image, record.expression)
    assert result.mask.shape == record.size
    assert result.instances
    assert (sum(instance.mask for instance in result.instances) == result.mask).all()
