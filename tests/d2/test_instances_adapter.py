"""The adapter `instances`, which turns a detector's output into candidates for Venice.

Venice is a re-ranker that selects one candidate, which here is a subset of the detections of its
host model. The host is a real Mask R-CNN, or an identity module that returns given detections.
"""

import copy
import json
import runpy
import subprocess
import sys
from unittest import mock

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances
from torch import nn
from torch.testing import assert_close

from hdc_venice import InputError, add_hdc_venice_config, attach_postprocessor
from hdc_venice.d2 import Tap
from hdc_venice.d2.adapters.instances import InstancesAdapter
from hdc_venice.venice import Recipe, Venice
from hdc_venice.venice.features import compute_features
from hdc_venice.venice.model import Host
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")

EXAMPLE_PATH = ROOT / "examples/mask_rcnn.py"
NUM_RANKED = 3  # The number of top-scoring detections that candidates can select individually.
IMAGE_SIZES = [(64, 96), (120, 50), (33, 33)]


def make_instances(scores, size=(128, 128)):
    """Return vertical stripes from left to right, whose `ids` are their indices."""
    height, width = size
    ids = torch.arange(len(scores))
    masks = (torch.arange(width) // (width // 16) == ids[:, None])[:, None].repeat(1, height, 1)
    return Instances(size, pred_masks=masks, scores=torch.tensor(scores), ids=ids)


def patch_selection(candidate_name):
    """Make every Venice select the candidate of this name."""
    names = InstancesAdapter(NUM_RANKED)([make_instances([])]).names
    select_from_features = Venice.select_from_features

    def select_named(*args):
        selection = select_from_features(*args)
        indices = torch.full_like(selection.choice, names.index(candidate_name))
        return selection._replace(choice=indices)

    return mock.patch.object(Venice, "select_from_features", select_named)


@pytest.fixture
def cfg(tmp_path):
    """A tiny Mask R-CNN's config, with an unfitted Venice, whose gate is closed.

    With a closed gate, Venice always keeps the host's own prediction.
    """
    cfg = get_cfg()
    add_hdc_venice_config(cfg)
    cfg.merge_from_list(runpy.run_path(str(EXAMPLE_PATH))["TINY_MASK_RCNN"])
    cfg.MODEL.DEVICE = "cpu"
    cfg.MODEL.VENICE.ADAPTER = "instances"
    cfg.MODEL.VENICE.DETECTIONS = NUM_RANKED
    cfg.MODEL.VENICE.WEIGHTS = str(tmp_path / "venice.pth")
    features = compute_features(InstancesAdapter(NUM_RANKED)([make_instances([])]))
    venice = Venice(Recipe(width=16, heads=2, members=1), Host.from_features(features))
    venice.save(cfg.MODEL.VENICE.WEIGHTS)
    return cfg


def build_mask_rcnn(cfg, max_detections):
    """Return an untrained model that makes up to `max_detections` per image, and a batch for it."""
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.0 if max_detections else 1.0
    cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST = 0.9
    cfg.TEST.DETECTIONS_PER_IMAGE = max_detections or 100
    torch.manual_seed(0)
    inputs = [
        {"image": 255 * torch.rand(3, height, width), "height": 2 * height, "width": 2 * width}
        for height, width in IMAGE_SIZES
    ]
    return build_model(cfg).eval().requires_grad_(False), inputs


def run_host(cfg, results):
    """Return `results` after Venice has post-processed them as the output of an identity host."""
    return attach_postprocessor(nn.Identity().eval(), cfg)(results)


@pytest.mark.parametrize("max_detections", [0, 1, NUM_RANKED, 100])
def test_closed_gate_keeps_the_detections_of_mask_rcnn(cfg, max_detections):
    model, inputs = build_mask_rcnn(cfg, max_detections)
    expected = [result["instances"] for result in model(inputs)]
    counts = {len(instances) for instances in expected}
    if max_detections == 100:
        assert len(counts) > 1 and min(counts) > NUM_RANKED
    else:
        assert counts == {max_detections}
    results = attach_postprocessor(model, cfg)(inputs)
    for result, instances in zip(results, expected, strict=True):
        assert_close(result["instances"].pred_masks, instances.pred_masks)
        assert_close(result["instances"].scores, instances.scores)
        assert result["no_target"] == (max_detections == 0)


@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy])
def test_selection_replaces_the_instances_of_mask_rcnn(cfg, copy_function):
    model, inputs = build_mask_rcnn(cfg, 100)
    expected = [result["instances"][1] for result in model(inputs)]
    with patch_selection("only detection 2"):
        results = copy_function(attach_postprocessor(model, cfg))(inputs)
    for result, instances in zip(results, expected, strict=True):
        assert result["instances"].image_size == instances.image_size
        assert_close(result["instances"].pred_boxes.tensor, instances.pred_boxes.tensor)
        assert_close(result["instances"].pred_masks, instances.pred_masks)
        assert_close(result["instances"].pred_classes, instances.pred_classes)


def test_mask_rcnn_without_masks_is_rejected(cfg):
    cfg.MODEL.MASK_ON = False
    model, inputs = build_mask_rcnn(cfg, 1)
    with pytest.raises(InputError, match="MASK_ON"):
        attach_postprocessor(model, cfg)(inputs)


@pytest.mark.parametrize(
    ("candidate_name", "union_above", "expected_ids"),
    [
        ("the host's detections", None, [0, 1, 2, 3, 4]),
        ("the host's detections", 0.15, [0, 1, 3, 4]),
        ("the host's detections", 0.8, [1]),
        ("no target", None, []),
        ("only detection 3", 0.8, [4]),
        ("detections 1 to 2", None, [1, 3]),
        ("all but detection 1", None, [0, 2, 3, 4]),
    ],
)
def test_selection_keeps_the_named_detections(cfg, candidate_name, union_above, expected_ids):
    cfg.MODEL.VENICE.UNION_ABOVE = union_above
    instances = make_instances([0.2, 0.9, 0.1, 0.7, 0.5])
    instances.names = list("abcde")
    instances.pred_boxes = Boxes(torch.zeros(5, 4))
    with patch_selection(candidate_name):
        (result,) = run_host(cfg, [{"instances": instances}])
    assert result["instances"].ids.tolist() == expected_ids
    assert result["instances"].names == [instances.names[index] for index in expected_ids]
    assert result["host_instances"] is instances
    assert result["instance_chosen"].nonzero()[:, 0].tolist() == expected_ids
    venice_result = result["venice"]
    assert_close(venice_result["objects"][venice_result["choice"]], result["instance_chosen"])
    assert_close(result["logits"] > 0, instances.pred_masks[expected_ids].any(0))


def test_host_that_returns_instances_without_a_dictionary_gets_instances_back(cfg):
    with patch_selection("only detection 1"):
        (instances,) = run_host(cfg, [make_instances([0.2, 0.9])])
    assert instances.ids.tolist() == [1]


def test_instances_without_fields_mean_no_target(cfg):
    results = run_host(cfg, [{"instances": Instances((9, 9))}, {"instances": make_instances([1])}])
    assert [result["no_target"] for result in results] == [True, False]


@pytest.mark.parametrize("convert", [BitMasks, torch.Tensor.float, torch.Tensor.numpy])
def test_other_mask_types_give_the_same_candidates(convert):
    expected = make_instances([1.0, 1.0])
    actual = Instances(expected.image_size, pred_masks=convert(expected.pred_masks))
    adapter = InstancesAdapter(NUM_RANKED)
    assert_close(compute_features(adapter([actual])), compute_features(adapter([expected])))


@pytest.mark.parametrize("count", range(7))
def test_valid_candidates_are_distinct_and_include_the_default(count):
    scores = torch.rand(count, generator=torch.Generator().manual_seed(count)).tolist()
    candidates = InstancesAdapter(NUM_RANKED)([make_instances(scores)])
    masks = candidates.logits[candidates.valid] > 0
    assert len(masks.unique(dim=0)) == len(masks)
    assert candidates.valid[0, candidates.default]
    assert compute_features(candidates).values.isfinite().all()


def test_candidates_cover_images_of_any_size(cfg):
    batch = [make_instances([0.9, 0.5], size) for size in [(48, 640), (900, 32), (128, 128)]]
    host = nn.Identity().eval()
    with Tap(host, cfg) as tap:
        host(batch)
        candidates = tap.take()
    gt_masks = [instances.pred_masks[1] for instances in batch]
    ious = candidates.compute_ious(gt_masks, torch.zeros(3, dtype=bool))
    assert_close(ious[:, candidates.names.index("only detection 2")], torch.ones(3))
    assert_close(ious[:, 0], torch.full((3,), 0.5))


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"instances": []}, "one result for each image"),
        ([{"sem_seg": None}], "got sem_seg"),
        ([Instances((9, 9), pred_masks=torch.ones(1, 1, 4, 4))], "detector_postprocess"),
    ],
)
def test_unsupported_results_are_rejected(cfg, results, message):
    with pytest.raises(InputError, match=message):
        run_host(cfg, results)


@pytest.mark.parametrize(("key", "value"), [("DETECTIONS", 0), ("TAP", "roi_heads")])
def test_invalid_settings_are_rejected(cfg, key, value):
    cfg.MODEL.VENICE[key] = value
    with pytest.raises(InputError, match=f"MODEL.VENICE.{key} must be"):
        Tap(nn.ModuleDict({"roi_heads": nn.Identity()}), cfg)


@pytest.mark.slow
def test_example_raises_the_mask_ap_of_mask_rcnn(tmp_path):
    """The example runs at its full size, as a shorter run's result depends on the CPU."""
    subprocess.run([sys.executable, EXAMPLE_PATH, tmp_path], check=True)
    metrics = json.loads((tmp_path / "results.json").read_text())
    assert metrics["Mask R-CNN"]["AP"] > 50
    assert metrics["Mask R-CNN"]["gain"] > 0
    assert metrics["Top detection"]["low"] > 0
    assert metrics["Tuned rule"]["gain"] > 0
