"""The tutorial's commands on real images, with a shorter training run."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pycocotools.coco import COCO

from tests.cli.pages import iterate_commands, list_blocks
from tests.support import ROOT, get_sample_directory, start_server

PAGE = ROOT / "docs/tutorial.md"
SHORT_RUN_OVERRIDES = ("SOLVER.MAX_ITER", 80, "MODEL.HDC.IMAGE_SIZE", 384)


def draw_union_mask(coco, image_id):
    annotations = coco.imgToAnns[image_id]
    return sum(coco.annToMask(annotation).astype(int) for annotation in annotations) > 0


@pytest.mark.slow
def test_tutorial_trains_serves_and_exports_on_balloons(cli, tmp_path, monkeypatch):
    balloon_directory = get_sample_directory("real") / "balloons"
    gt_coco = COCO(balloon_directory / "instances_test.json")
    monkeypatch.chdir(tmp_path)
    Path("instances.json").symlink_to(balloon_directory / "instances_train.json")
    Path("images").symlink_to(balloon_directory / "images")
    Path("new").mkdir()
    for entry in gt_coco.imgs.values():
        Path("new", entry["file_name"]).symlink_to(
            balloon_directory / "images" / entry["file_name"]
        )
    Path("photo.jpg").symlink_to(min(Path("new").iterdir()))
    *steps, serve_arguments = iterate_commands(PAGE)
    for arguments in steps:
        result = cli(*arguments, *(SHORT_RUN_OVERRIDES if arguments[0] == "train" else ()))
        assert result.status == 0, (arguments, result.err)
    metrics = json.loads(Path("output/balloons/inference/test/metrics.json").read_text())
    assert metrics["gIoU"] > 55
    with start_server(sys.executable, "-m", "hdc_venice", *serve_arguments) as (_, address):
        request = list_blocks(PAGE, "bash")[-1].replace(
            "http://127.0.0.1:7860", address.rstrip("/")
        )
        (prediction,) = json.loads(subprocess.check_output(shlex.split(request)))["predictions"]
    assert {instance["category"] for instance in prediction["instances"]} == {"balloon"}
    predicted_coco = COCO("found.json")
    gt_image_ids = {entry["file_name"]: entry["id"] for entry in gt_coco.imgs.values()}
    intersection = 0
    union = 0
    for image_id, entry in predicted_coco.imgs.items():
        predicted_mask = draw_union_mask(predicted_coco, image_id)
        gt_mask = draw_union_mask(gt_coco, gt_image_ids[entry["file_name"]])
        intersection += (predicted_mask & gt_mask).sum()
        union += (predicted_mask | gt_mask).sum()
    assert intersection > 0.6 * union
