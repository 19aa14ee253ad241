"""Using the plugin from a user's detectron2 code.

This includes attaching the Venice re-ranker to a host, the model whose masks it chooses among.
"""

import itertools
import json
import runpy

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog, build_detection_test_loader
from detectron2.evaluation import inference_on_dataset
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, build_model
from torch import nn
from torch.testing import assert_close

from hdc_venice import InputError, Predictor, add_hdc_venice_config, attach_postprocessor
from hdc_venice.d2 import (
    HDC,
    POSTPROCESSOR_REGISTRY,
    ReferringEvaluator,
    ReferringMapper,
    SwinBackbone,
    Tap,
    build_optimizer,
    load_config,
    load_model,
    register_dataset,
    save_model,
)
from hdc_venice.devices import choose_num_workers
from hdc_venice.venice import Cache, fit, label
from hdc_venice.weights import fingerprint
from tests.support import (
    ALLOW_TRAINING_ON_TEST_IMAGES,
    ROOT,
    compute_giou,
    read_weights,
    train_model,
)
from tests.venice.samples import TINY_RECIPE, make_candidates


def flatten_settings(settings):
    """Convert a dictionary to detectron2's list of alternating keys and values."""
    return list(itertools.chain.from_iterable(settings.items()))


def test_add_hdc_venice_config_adds_two_nodes_and_is_idempotent():
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.MODEL.HDC.WIDTH = 8
    add_hdc_venice_config(cfg)
    assert cfg.MODEL.HDC.WIDTH == 8
    assert cfg.MODEL.keys() - get_cfg().MODEL.keys() == {"HDC", "VENICE"}


def test_import_registers_the_documented_names():
    assert "HDC" in META_ARCH_REGISTRY
    assert "build_hdc_swin_backbone" in BACKBONE_REGISTRY
    assert "Venice" in POSTPROCESSOR_REGISTRY
    assert "hdc_grefcoco_val" in DatasetCatalog


def test_register_dataset_rejects_an_existing_name():
    with pytest.raises(InputError, match="already registered"):
        register_dataset("coco_2017_val", "custom.jsonl")


@pytest.mark.parametrize("config", ["grefcoco/cohd_swin_base.yaml", "demo.yaml"])
def test_merge_from_file_matches_load_config(config):
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.DATALOADER.NUM_WORKERS = choose_num_workers()
    cfg.merge_from_file(str(ROOT / "configs" / config), allow_unsafe=False)
    assert cfg == load_config(config)


def test_detection_checkpointer_loads_a_model_file(trained_run_directory, tiny_overrides):
    path = str(trained_run_directory / "model_final.pth")
    overrides = [*tiny_overrides, "MODEL.WEIGHTS", path, "MODEL.HDC.TEXT.ENCODER", "unused"]
    model = build_model(load_config("base.yaml", overrides))
    DetectionCheckpointer(model).load(path)
    assert_close(model.state_dict(), read_weights(path))


def test_training_accepts_a_custom_catalog_dataset(synthetic_directory, tiny_overrides, tmp_path):
    entry = {
        "image": str(synthetic_directory / "test/0.png"),
        "expression": "red",
        "targets": [{"bbox": [1, 1, 9, 9]}],
    }
    DatasetCatalog.register("custom_entries", lambda: [entry] * 3)
    overrides = ["DATASETS.TRAIN", "custom_entries", "DATASETS.TEST", "custom_entries"]
    results = train_model(tmp_path, tiny_overrides, *overrides, *ALLOW_TRAINING_ON_TEST_IMAGES)
    assert results["custom_entries"]["samples"] == 3


@pytest.mark.filterwarnings("ignore")
def test_default_trainer_example_trains_with_a_resnet(
    synthetic_directory, tiny_overrides, tmp_path
):
    settings = {
        "MODEL.RESNETS.DEPTH": 18,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
        "MODEL.RESNETS.NORM": "GN",
        "MODEL.WEIGHTS": "",
        "DATASETS.TRAIN": ("my_train",),
        "DATASETS.TEST": ("my_test",),
        "OUTPUT_DIR": str(tmp_path),
        "SOLVER.WARMUP_ITERS": 0,
        "SOLVER.STEPS": (),
    }
    example_main = runpy.run_path(str(ROOT / "examples/own_trainer.py"))["main"]
    example_main(
        synthetic_directory / "train.jsonl",
        synthetic_directory / "test.jsonl",
        *tiny_overrides,
        *flatten_settings(settings),
    )
    assert json.loads((tmp_path / "inference/my_test/metrics.json").read_text())["samples"] == 24
    predictor = Predictor(tmp_path / "hdc.pth")
    assert type(predictor.model.network.backbone).__name__ == "ResNet"
    assert predictor(np.zeros((9, 7), np.uint8), "red").mask.shape == (9, 7)


@pytest.mark.filterwarnings("ignore")
def test_lazy_config_example_trains_and_evaluates(
    synthetic_directory, tiny_overrides, tmp_path, nonempty_masks
):
    dataset_path = synthetic_directory / "test.jsonl"
    register_dataset("lazy", dataset_path)
    cfg = LazyConfig.load(str(ROOT / "examples/lazy_config.py"))
    # The example's own overrides set DATASETS.TRAIN and the ResNet.
    example_overrides = list(cfg.model.cfg.overrides)
    cfg.dataloader.train.dataset.names = "lazy"
    cfg.dataloader.test.dataset.names = "lazy"
    cfg.dataloader.train.mapper.image_size = 64
    cfg.dataloader.train.total_batch_size = 2
    cfg.model.cfg.overrides = [
        *map(str, tiny_overrides),
        *example_overrides,
        "DATASETS.TRAIN",
        "lazy",
    ]
    model = instantiate(cfg.model)
    first_batch = next(iter(instantiate(cfg.dataloader.train)))
    sum(model(first_batch).values()).backward()
    assert model.network.backbone.stem.conv1.weight.grad.any()
    results = inference_on_dataset(
        model, instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
    )
    model_path = tmp_path / "model.pth"
    save_model(model, model_path)
    assert_close(load_model(model_path).state_dict(), model.state_dict())
    expected_giou = compute_giou(Predictor(model_path, clean_masks=False), dataset_path)
    assert expected_giou > 1
    assert results["referring"]["gIoU"] == pytest.approx(expected_giou, abs=0.01)


def test_loading_requires_a_backbone_that_was_passed_as_an_argument(tiny_overrides, tmp_path):
    def build_backbone():
        return SwinBackbone(
            embed_dim=16, depths=[1] * 4, num_heads=[1] * 4, window_size=2, drop_path=0
        )

    model = HDC(load_config("base.yaml", tiny_overrides), backbone=build_backbone())
    path = tmp_path / "model.pth"
    save_model(model, path)
    with pytest.raises(InputError, match="backbone="):
        Predictor(path)
    loaded_model = Predictor(load_model(path, backbone=build_backbone()), device="cpu").model
    assert_close(loaded_model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("clip_type", "clip_value", "expected_gradient"),
    [("norm", 0.5, 0.25), ("value", 1e-4, 1e-4), ("norm", 0.0, 1)],
)
def test_optimizer_step_clips_gradients(tiny_overrides, clip_type, clip_value, expected_gradient):
    settings = {
        "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": clip_type,
        "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": clip_value,
    }
    cfg = load_config("base.yaml", [*tiny_overrides, *flatten_settings(settings)])
    layer = nn.Linear(3, 1)
    layer.weight.grad = torch.ones(1, 3)
    layer.bias.grad = torch.ones(1)
    build_optimizer(cfg, layer).step()
    assert layer.bias.grad.item() == pytest.approx(expected_gradient, rel=1e-4)


def test_mapper_samples_negatives_from_catalog_entries(synthetic_directory, tiny_overrides):
    register_dataset("with_negatives", synthetic_directory / "train.jsonl")
    entries = [entry for entry in DatasetCatalog.get("with_negatives") if entry["targets"]][:100]

    def count_negatives(fraction):
        cfg = load_config("base.yaml", [*tiny_overrides, "MODEL.HDC.TRAIN.NEGATIVES", fraction])
        mapper = ReferringMapper(cfg)
        return sum(not mapper(entry)["categories"] for entry in entries)

    assert count_negatives(0.0) == 0
    assert 5 <= count_negatives(0.9) <= 95


class QueryHost(nn.Module):
    """A mock Mask2Former or DeRIS. Only its head's output has the per-query masks and scores."""

    def __init__(self, head_name):
        super().__init__()
        self.head_name = head_name
        self.add_module(head_name, nn.Identity())
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, candidates):
        # The correct query gets the lowest score.
        log_odds = -candidates.embeddings[..., 0]
        class_logits = torch.stack([log_odds, torch.zeros_like(log_odds)], 2)
        self.get_submodule(self.head_name)(
            {
                "pred_masks": candidates.logits,
                "query_feat": candidates.embeddings,
                "pred_logits": class_logits,
                "pred_refer_logits": class_logits,
            }
        )
        return [{"index": index} for index in range(len(candidates))]


@pytest.mark.parametrize(
    ("adapter", "head_name"), [("mask2former", "sem_seg_head"), ("deris", "perception_branch")]
)
def test_venice_attaches_to_an_unmodified_query_host(adapter, head_name, tmp_path):
    venice_path = tmp_path / "venice.pth"
    overrides = ["MODEL.VENICE.ADAPTER", adapter, "MODEL.VENICE.WEIGHTS", str(venice_path)]
    cfg = load_config(None, overrides)
    host = QueryHost(head_name).eval()
    inputs, gt_masks = make_candidates(300)
    with Tap(host, cfg) as tap:
        host(inputs)
        samples = label(tap.take(), gt_masks, range(300))
    fit(Cache([samples], fingerprint(host)), TINY_RECIPE).save(venice_path)

    attach_postprocessor(host, cfg)
    inputs, gt_masks = make_candidates(100, 1)
    results = host(inputs)
    assert [result["index"] for result in results] == list(range(100))
    is_correct = [
        np.array_equal(result["logits"] > 0, gt_mask)
        for result, gt_mask in zip(results, gt_masks, strict=True)
    ]
    assert np.mean(is_correct) > 0.7
    assert list(host.state_dict()) == ["weight"]
    assert host.train()(inputs)[0] == {"index": 0}
    host.load_state_dict({"weight": torch.ones(1)})
    with pytest.raises(InputError, match="other weights"):
        host.eval()(inputs)


def test_evaluator_accepts_catalog_entries_without_ids(synthetic_directory, tiny_overrides):
    entry = {"image": str(synthetic_directory / "test/0.png"), "expression": "red", "targets": []}
    entries = [entry, entry | {"targets": [{"bbox": [1, 1, 9, 9]}]}, entry]
    DatasetCatalog.register("without_ids", lambda: entries)
    cfg = load_config("base.yaml", tiny_overrides)
    evaluator = ReferringEvaluator("without_ids")
    loader = build_detection_test_loader(cfg, "without_ids", mapper=ReferringMapper(cfg, False))

    def predict_existence(batch):
        return [{"logits": -torch.ones(4, 4), "no_target": not x["categories"]} for x in batch]

    for _ in range(2):  # The evaluator is reusable.
        metrics = inference_on_dataset(predict_existence, loader, evaluator)["referring"]
        assert metrics["N-acc"] == 100
        assert metrics["T-acc"] == 100
