"""Adapting the outputs of hosts, the models whose masks the Venice re-ranker chooses among."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.mask2former.modeling_mask2former import (
    Mask2FormerForUniversalSegmentationOutput,
)

from hdc_venice.data import masks
from hdc_venice.data.conversion.synthetic import write_scenes
from hdc_venice.venice import Cache, Venice
from hdc_venice.venice.hosts import from_deris, from_mask, from_mask2former
from hdc_venice.venice.reranking import apply_selection
from hdc_venice.venice.sam import Sam


def make_class_logits(foreground_log_odds):
    return torch.stack([foreground_log_odds, torch.zeros_like(foreground_log_odds)], 2)


def test_from_mask_derives_candidates_from_connected_components():
    logits = torch.full((2, 6, 12), -3.0)
    logits[0, :2, :1] = 2
    logits[0, :2, 4:7] = 2
    logits[0, 4:, 9:11] = 2
    logits[1, :3, :3] = 0.5
    candidates = from_mask(logits, torch.tensor([-1.0, 1.0]), other_levels=[torch.ones(2, 3, 6)])
    areas = (candidates.logits > 0).sum((2, 3))
    assert areas[0].tolist() == [12, 12, 12, 12, 6, 4, 10, 6, 72]
    assert areas[1][candidates.valid[1]].tolist() == [9, 9, 9, 0, 72]
    default = apply_selection(candidates, candidates.default)
    assert default.no_target.tolist() == [False, True]
    assert torch.equal(default.logits, logits)


def test_from_mask2former_defaults_to_the_union_only_with_union_above():
    outputs = {
        "pred_masks": torch.eye(3)[None, :, None].expand(2, 3, 1, 3) - 0.5,
        "pred_logits": make_class_logits(torch.tensor([[3.0, -3, 4], [-3, 0, -3]])),
    }
    assert from_mask2former(outputs).default.tolist() == [2, 1]
    candidates = from_mask2former(outputs, union_above=0.9)
    default = apply_selection(candidates, candidates.default)
    assert (default.logits[0] > 0).tolist() == [[True, False, True]]
    assert default.no_target.tolist() == [False, True]


def test_from_mask2former_accepts_the_keys_of_transformers():
    mask_logits = torch.randn(2, 3, 4, 4)
    class_logits = torch.randn(2, 3, 5)
    actual = from_mask2former(
        Mask2FormerForUniversalSegmentationOutput(
            class_queries_logits=class_logits, masks_queries_logits=mask_logits
        )
    )
    expected = from_mask2former({"pred_masks": mask_logits, "pred_logits": class_logits})
    assert torch.equal(actual.logits, mask_logits)
    assert torch.equal(actual.scores, expected.scores)


@pytest.mark.parametrize(
    ("options", "expected_mask"),
    [
        ({}, [True, False, True]),
        ({"union_above": 0.7}, [True, True, True]),
        ({"union_above": None}, [False, False, True]),
    ],
)
def test_from_deris_defaults_to_the_union_of_confident_queries(options, expected_mask):
    log_odds = torch.tensor([[3.0, 1, 4]])  # Scores of 0.95, 0.73 and 0.98.
    outputs = {
        "pred_masks": torch.eye(3)[None, :, None] - 0.5,
        "pred_refer_logits": make_class_logits(log_odds),
        "query_feat": torch.zeros(1, 3, 2),
    }
    candidates = from_deris(outputs, **options)
    default = apply_selection(candidates, candidates.default)
    assert (default.logits > 0).flatten().tolist() == expected_mask


def simulate_deris(records):
    """Return candidates of DeRIS's shapes. Query 3 is correct, and query 5 has the top score."""
    logits = torch.full((len(records), 10, 384, 384), -5.0)
    for index, record in enumerate(records):
        gt_mask = masks.decode(masks.draw(record.targets, (128, 128), (384, 384)))
        logits[index, 3] += 10 * torch.from_numpy(gt_mask)
    class_logits = torch.zeros(len(records), 10, 2)
    class_logits[:, 5, 0] = 2
    outputs = {
        "pred_masks": logits,
        "pred_refer_logits": class_logits,
        "query_feat": torch.randn(len(records), 10, 256),
    }
    return from_deris(outputs, union_above=None)


@pytest.mark.slow
def test_paper_recipe_closes_the_gap_on_simulated_deris(synthetic_directory, cli, tmp_path):
    torch.manual_seed(0)
    train_cache = tmp_path / "train"
    test_cache = tmp_path / "test"
    test_dataset = tmp_path / "test.jsonl"
    write_scenes(test_dataset, num_scenes=40, seed=2)
    cache_command = ["venice", "cache", "--host", f"{__name__}:simulate_deris"]
    datasets_by_cache = {train_cache: synthetic_directory / "train.jsonl", test_cache: test_dataset}
    for cache_directory, dataset in datasets_by_cache.items():
        assert cli(*cache_command, "--dataset", dataset, "--output", cache_directory).status == 0
    assert Cache.open(test_cache).shards[0].values.shape[1:] == (10, 936)

    venice_path = tmp_path / "venice.pth"
    recipe_flags = ["--config-file", "venice/paper.yaml"]
    recipe_flags += ["--set", "MODEL.VENICE.BATCH", 32, "--set", "MODEL.VENICE.EPOCHS", 4]
    assert "open" in cli("venice", "fit", train_cache, *recipe_flags, "--output", venice_path).out
    assert Venice.load(venice_path).recipe.width == 512

    result = cli("venice", "analyze", test_cache, "--venice", venice_path, "--output", tmp_path)
    assert result.status == 0
    assert json.loads((tmp_path / "analysis.json").read_text())["venice"]["gap_closed"] > 95


def build_tiny_sam():
    vision_config = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "mlp_dim": 16,
        "global_attn_indexes": [],
        "initializer_range": 0.1,
    }
    config = transformers.SamConfig(vision_config=vision_config, initializer_range=0.1)
    processor = transformers.SamProcessor(transformers.SamImageProcessor())
    return transformers.SamModel(config), processor


def load_pretrained_sam2():
    repository = "facebook/sam2.1-hiera-tiny"
    model = transformers.Sam2Model.from_pretrained(repository)
    return model, transformers.Sam2Processor.from_pretrained(repository)


@pytest.mark.parametrize(
    ("load_sam", "unpadded_height"),
    [(build_tiny_sam, 128), pytest.param(load_pretrained_sam2, 256, marks=pytest.mark.slow)],
)
@torch.no_grad()
def test_sam_matches_the_transformers_pipeline_without_padding(load_sam, unpadded_height):
    torch.manual_seed(0)
    model, processor = load_sam()
    points = [(30, 20), (150, 70)]
    pixels = np.random.default_rng(0).integers(0, 255, (100, 200, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    candidates = Sam(model, processor).on(image)(points)
    inputs = processor(
        images=image, input_points=[[[list(point)] for point in points]], return_tensors="pt"
    )
    outputs = model(pixel_values=inputs.pixel_values, input_points=inputs.input_points.float())
    expected_logits = outputs.pred_masks[0, :, :, :unpadded_height]
    torch.testing.assert_close(candidates.logits, expected_logits, atol=1e-3, rtol=1e-3)
    assert torch.equal(candidates.default, outputs.iou_scores[0].argmax(1))
    assert candidates.embeddings.shape[:2] == (2, 3)
