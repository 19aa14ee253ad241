"""What a detectron2 user expects: its trainer, its tools, its augmentations, and any size.

Venice, which some tests attach, is the re-ranker that selects among a model's candidate masks.
"""

import json
import runpy
from unittest import mock

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog, get_detection_dataset_dicts
from detectron2.data import transforms as T
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.utils.visualizer import Visualizer
from PIL import Image
from torch.testing import assert_close

from hdc_venice import InputError, Predictor, add_hdc_venice_config, attach_postprocessor
from hdc_venice.cli import main
from hdc_venice.config.defaults import build_default_config
from hdc_venice.config.loading import flatten_config
from hdc_venice.d2 import (
    HDC,
    ReferringMapper,
    config_path,
    load_config,
    load_model,
    register_dataset,
)
from hdc_venice.data import load_dataset, masks
from hdc_venice.engine import Trainer
from hdc_venice.engine.checkpointer import Checkpointer
from hdc_venice.engine.training.step import HDCStep
from hdc_venice.hdc.checkpoint.model_file import ModelFile
from hdc_venice.hdc.layers import resize_bilinear
from hdc_venice.venice import Venice
from hdc_venice.venice.hosts import MASK_NAMES
from tests.golden.golden_inputs import make_image
from tests.support import (
    ROOT,
    compute_giou,
    drop_swin_overrides,
    isolate_user_code,
    read_weights,
    train_model,
)


class SimulatedKill(BaseException):
    """Ends a run abruptly. No `except Exception` clause can catch it."""

    pass


def test_prediction_defaults_match_detectron2():
    expected = dict(flatten_config(get_cfg()))
    actual = {
        key: x
        for key, x in flatten_config(build_default_config())
        if not key.startswith("MODEL.HDC.")
    }
    assert actual == {key: type(actual[key])(expected[key]) for key in actual}


def test_trainer_subclass_with_hook_and_loss_resumes_exactly(tiny_overrides, tmp_path, monkeypatch):
    trainer_class = runpy.run_path(str(ROOT / "examples/custom_trainer.py"))["Trainer"]

    def run_training(name, *flags):
        overrides = *tiny_overrides, "SOLVER.CHECKPOINT_PERIOD", 1, "OUTPUT_DIR", tmp_path / name
        arguments = ["train", "--config-file", "base.yaml", *flags, *map(str, overrides)]
        assert main(arguments, trainer=trainer_class) == 0
        return torch.load(tmp_path / name / "model_0000003.pth")

    def run_step_or_kill(trainer, run_step=HDCStep.run_step):
        if trainer.iter == 2:
            raise SimulatedKill
        return run_step(trainer)

    uninterrupted = run_training("uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(HDCStep, "run_step", run_step_or_kill)
        run_training("resumed")
    resumed = run_training("resumed", "--resume")
    assert_close(resumed["model"], uninterrupted["model"], atol=0, rtol=0)
    actual_averages = resumed["trainer"]["hooks"]["WeightAverage"]
    assert_close(
        actual_averages, uninterrupted["trainer"]["hooks"]["WeightAverage"], atol=0, rtol=0
    )
    assert "loss_smooth" in (tmp_path / "uninterrupted/scalars.csv").read_text()
    train_model(tmp_path / "plain", tiny_overrides)
    key = "network.queries.project.weight"
    assert not read_weights(tmp_path / "plain/model_final.pth")[key].equal(
        uninterrupted["model"][key]
    )


def test_trainer_supports_default_trainer_workflow(
    tiny_overrides, synthetic_directory, tmp_path, nonempty_masks
):
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.merge_from_file(config_path("base.yaml"))
    cfg.merge_from_list([*tiny_overrides, "OUTPUT_DIR", str(tmp_path)])
    cfg.freeze()
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    assert isinstance(trainer, DefaultTrainer)
    assert_close(read_weights(tmp_path / "model_final.pth"), trainer.model.state_dict())
    expected_giou = compute_giou(
        Predictor(tmp_path / "model_final.pth", clean_masks=False),
        synthetic_directory / "test.jsonl",
    )
    assert expected_giou > 1
    metrics = Trainer.test(cfg, trainer.model)["referring"]
    assert metrics["gIoU"] == pytest.approx(expected_giou, abs=0.01)
    with pytest.raises(InputError, match="already holds a run"):
        Trainer(cfg).train()


def test_build_hooks_sees_the_final_checkpointer(tiny_overrides, tmp_path):
    class RecordingTrainer(Trainer):
        def build_hooks(self):
            self.checkpointer_in_build_hooks = self.checkpointer
            return []

    cfg = load_config("base.yaml", [*tiny_overrides, "OUTPUT_DIR", str(tmp_path)])
    trainer = RecordingTrainer(cfg)
    assert trainer.checkpointer_in_build_hooks is trainer.checkpointer
    assert isinstance(trainer.checkpointer, Checkpointer)


def test_trainer_reads_initial_weights_once(trained_run_directory, tiny_overrides, tmp_path):
    weights_overrides = "MODEL.WEIGHTS", str(trained_run_directory / "model_final.pth")
    cfg = load_config(
        "base.yaml", [*tiny_overrides, *weights_overrides, "OUTPUT_DIR", str(tmp_path)]
    )
    with mock.patch.object(ModelFile, "read", wraps=ModelFile.read) as read_model_file:
        Trainer(cfg).train()
    assert read_model_file.call_count == 1


def test_model_accepts_plain_constructor_arguments(tiny_overrides):
    arguments = HDC.from_config(load_config("base.yaml", tiny_overrides))
    assert HDC(**arguments).network is arguments["network"]


@pytest.mark.parametrize("with_venice", [False, True])
@torch.no_grad()
def test_instances_are_connected_components_of_predictor_mask(
    trained_run_directory, monkeypatch, with_venice
):
    model = load_model(trained_run_directory / "model_final.pth")
    image = make_image(0, 90, 80)
    stripes = torch.tensor([-9.0, 9]).repeat_interleave(4).repeat(2).expand(1, 16, 16)
    model.network.register_forward_hook(
        lambda _, __, out: out._replace(
            aggregated=[*out.aggregated[:-1], torch.stack([0 * stripes, stripes], 1)],
            no_target_logits=torch.tensor([[9.0, 0]]),
        )
    )
    path = trained_run_directory / "venice_final.pth"
    choice = torch.tensor([MASK_NAMES.index("the strongest part alone")])
    select_from_features = Venice.select_from_features
    monkeypatch.setattr(
        Venice,
        "select_from_features",
        lambda *args: select_from_features(*args)._replace(choice=choice),
    )
    expected = Predictor(model, path if with_venice else False, "cpu")(image, "red").mask
    if with_venice:
        attach_postprocessor(model, load_config(None, ["MODEL.VENICE.WEIGHTS", str(path)]))
    sample = {"image": torch.zeros(3, 64, 64, dtype=torch.uint8), "expression": "red"}
    sample["image"][:] = torch.from_numpy(
        np.array(Image.fromarray(image).resize((64, 64), Image.Resampling.BILINEAR))
    ).movedim(2, 0)
    instances = model([sample | {"height": 90, "width": 80}])[0]["instances"]
    np.testing.assert_array_equal(instances.pred_masks.any(0), expected)
    boxes = {tuple(box) for box in instances.pred_boxes.tensor.tolist()}
    assert len(instances) == len(boxes) == (1 if with_venice else 2)
    assert boxes <= {(20, 0, 40, 90), (60, 0, 80, 90)}
    assert (instances.scores > 0.9).all()
    assert Visualizer(image).draw_instance_predictions(instances).get_image().shape == image.shape


def test_catalog_entries_are_drawable_and_not_filtered(synthetic_directory):
    register_dataset("standard", synthetic_directory / "test.jsonl")
    entries = DatasetCatalog.get("standard")
    dataset = load_dataset(synthetic_directory / "test.jsonl")
    metadata = MetadataCatalog.get("standard")
    for entry, record in zip(entries, dataset, strict=True):
        image = np.asarray(Image.open(entry["file_name"]))
        assert (entry["height"], entry["width"]) == image.shape[:2]
        names = [metadata.thing_classes[x["category_id"]] for x in entry["annotations"]]
        assert names == [target.category for target in record.targets]
    assert len({entry["image_id"] for entry in entries}) == len(dataset)
    entry = next(entry for entry in entries if entry["annotations"])
    blank = np.zeros((entry["height"], entry["width"], 3), np.uint8)
    is_drawn = Visualizer(blank, metadata).draw_dataset_dict(entry).get_image().any(2)
    gt_mask = masks.decode(masks.draw(dataset[entries.index(entry)].targets, blank.shape[:2]))
    assert is_drawn[gt_mask].mean() > 0.9
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.merge_from_file(config_path("base.yaml"))
    filtered_entries = get_detection_dataset_dicts(
        "standard", cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
    )
    assert len(filtered_entries) == len(dataset) > sum(bool(record.targets) for record in dataset)


def test_default_predictor_error_names_our_predictor(trained_run_directory):
    cfg = load_config(
        trained_run_directory / "config.yaml",
        ["MODEL.WEIGHTS", str(trained_run_directory / "model_final.pth")],
    )
    with pytest.raises(InputError, match=r"hdc_venice\.Predictor"):
        DefaultPredictor(cfg)(np.zeros((9, 9, 3), np.uint8))


@pytest.mark.parametrize("include_objects", [False, True])
def test_augmentations_keep_expression_consistent_with_mask(tmp_path, include_objects):
    image = np.zeros((64, 96, 3), np.uint8)
    image[24:40, 16:32] = 255
    image_path = tmp_path / "a.png"
    Image.fromarray(image).save(image_path)
    entry = {"image": str(image_path), "targets": [{"bbox": [16, 24, 16, 16]}]}
    vertical = T.RandomFlip(horizontal=False, vertical=True)
    augmentations = [T.RandomCrop("relative", (0.7, 0.7)), T.RandomFlip(), vertical]
    mapper = ReferringMapper(
        image_size=(64, 96), augmentations=augmentations, include_objects=include_objects
    )
    np.random.seed(0)
    for expression, allowed_expressions in (
        ("left box", {"left box", "right box"}),
        ("at 9 o'clock", {"at 9 o'clock"}),
    ):
        augmented_samples = [mapper(entry | {"expression": expression}) for _ in range(30)]
        assert {sample["expression"] for sample in augmented_samples} == allowed_expressions
        for sample in augmented_samples:
            mask = sample["mask"] > 0
            is_bright = resize_bilinear(sample["image"][None].float(), mask.shape)[0, 0] > 127
            assert (mask & is_bright).sum() > 0.65 * (mask | is_bright).sum()
            assert (sample["image"][0] > 127).sum() >= 256
            is_left = mask.nonzero()[:, 1].float().mean() < mask.shape[1] / 2
            assert is_left == ("right" not in sample["expression"])
        assert max((sample["image"][0] > 127).sum() for sample in augmented_samples) > 400


def test_crop_augmentation_is_independent_of_worker_count(tiny_overrides, tmp_path):
    overrides_by_run = {"plain": (), "crops": ("INPUT.CROP.ENABLED", True)}
    overrides_by_run["workers"] = (*overrides_by_run["crops"], "DATALOADER.NUM_WORKERS", 1)
    for name, overrides in overrides_by_run.items():
        train_model(tmp_path / name, tiny_overrides, *overrides, "DATASETS.TEST", ())
    plain_weights, crop_weights, worker_weights = (
        read_weights(tmp_path / name / "model_final.pth") for name in overrides_by_run
    )
    assert_close(crop_weights, worker_weights, atol=0, rtol=0)
    assert not all(crop_weights[key].equal(x) for key, x in plain_weights.items())


def test_model_tests_and_fine_tunes_at_another_input_size(
    trained_run_directory, tiny_overrides, cli, tmp_path
):
    size_overrides = "MODEL.HDC.IMAGE_SIZE", 96, "MODEL.HDC.IMAGE_WIDTH", 128
    weights_overrides = "MODEL.WEIGHTS", str(trained_run_directory / "model_final.pth")
    assert (
        cli(
            "test",
            "--config-file",
            "base.yaml",
            *tiny_overrides,
            *weights_overrides,
            *size_overrides,
            "OUTPUT_DIR",
            tmp_path / "a",
        ).status
        == 0
    )
    train_model(tmp_path, tiny_overrides, *weights_overrides, *size_overrides)
    before, after = (
        read_weights(directory / "model_final.pth")
        for directory in (trained_run_directory, tmp_path)
    )
    assert {k: x.shape for k, x in before.items()} == {k: x.shape for k, x in after.items()}
    result = Predictor(tmp_path / "model_final.pth", device="cpu")(make_image(0, 50, 70), "red")
    assert (result.logits.shape, result.mask.shape) == ((24, 32), (50, 70))


@isolate_user_code()
def test_import_flag_registers_user_backbone_and_dataset(
    tiny_overrides, synthetic_directory, cli, tmp_path
):
    module_path = tmp_path / "my_parts.py"
    module_path.write_text(f"""
from detectron2.modeling import BACKBONE_REGISTRY
from hdc_venice.d2 import SwinBackbone, register_dataset

register_dataset("my_scenes", {str(synthetic_directory / "test.jsonl")!r})

@BACKBONE_REGISTRY.register()
def my_backbone(cfg, shape):
    return SwinBackbone(embed_dim=16, depths=[1] * 4, num_heads=[1] * 4, window_size=2, drop_path=0)
""")
    tiny_overrides = drop_swin_overrides(tiny_overrides)
    user_overrides = "MODEL.BACKBONE.NAME", "my_backbone", "OUTPUT_DIR", tmp_path
    assert cli(
        "train", "--config-file", "base.yaml", *tiny_overrides, *user_overrides
    ).is_input_error("--import")
    user_overrides += "DATASETS.TEST", "my_scenes"
    assert (
        cli(
            "train",
            "--import",
            module_path,
            "--config-file",
            "base.yaml",
            *tiny_overrides,
            *user_overrides,
        ).status
        == 0
    )
    assert json.loads((tmp_path / "inference/my_scenes/metrics.json").read_text())["samples"]
    predict_flags = "--weights", tmp_path / "model_final.pth", "--output", tmp_path / "masks"
    assert (
        cli(
            "predict",
            "--import",
            module_path,
            *predict_flags,
            synthetic_directory / "test/0.png",
            "red",
        ).status
        == 0
    )
