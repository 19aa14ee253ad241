"""RRSIS-D and ReasonSeg, on generated files in their layouts."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image

from hdc_venice.data import Target, load_dataset, masks
from hdc_venice.metrics import score_predictions
from tests.support import write_lines


def make_rectangle(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def test_read_rrsisd_takes_the_category_from_the_ref(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    image_directory = tmp_path / "images/rrsisd/JPEGImages"
    image_directory.mkdir(parents=True)
    Image.new("RGB", (20, 20)).save(image_directory / "00001.jpg")
    mask = np.zeros((20, 20), bool)
    mask[2:9, 4:7] = True
    ref = {"ann_id": 5, "image_id": 1, "category_id": 0, "sentences": [{"raw": "The ship"}]}
    refs = [
        ref | {"ref_id": index, "split": split} for index, split in enumerate(("train", "test"))
    ]
    instances = {
        "images": [{"id": 1, "file_name": "00001.jpg", "height": 20, "width": 20}],
        "annotations": [{"id": 5, "image_id": 1, "segmentation": [masks.encode(mask)]}],
        "categories": [{"id": 0, "name": "ship"}],
    }
    (tmp_path / "rrsisd").mkdir()
    (tmp_path / "rrsisd/refs(unc).p").write_bytes(pickle.dumps(refs))
    (tmp_path / "rrsisd/instances.json").write_text(json.dumps(instances))
    (record,) = load_dataset("hdc_rrsisd_test")
    assert record.id == "1:0"
    assert record.expression == "The ship"
    assert record.targets == (Target(masks.encode(mask), "ship"),)
    lines = write_lines(
        tmp_path / "p.jsonl", [{"id": "1:0", "no_target": False, "mask": masks.encode(mask)}]
    )
    assert score_predictions("hdc_rrsisd_test", lines)["mIoU"] == 100
    (tmp_path / "rrsisd/refs(unc).p").write_bytes(pickle.dumps([refs[1] | {"ann_id": 6}]))
    assert cli("data", "check", "hdc_rrsisd_test").is_input_error("entry 1", "no annotation 6")


def test_read_reasonseg_draws_small_shapes_last_and_ignores_regions(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    shapes = [
        {"label": "target", "points": make_rectangle(12.9, 2, 15, 5)},
        {"label": "Ignore", "points": make_rectangle(10, 0, 29, 9)},
        {"label": "flag", "points": make_rectangle(0, 10, 9, 19)},
    ]
    for split in ("train", "val"):
        directory = tmp_path / "reason_seg/ReasonSeg" / split
        directory.mkdir(parents=True)
        for name, image_shapes in (("a", shapes), ("b", [])):
            Image.new("RGB", (30, 20)).save(directory / f"{name}.jpg")
            entry = {"text": ["the café ", "second"], "is_sentence": False, "shapes": image_shapes}
            (directory / f"{name}.json").write_bytes(
                json.dumps(entry, ensure_ascii=False).encode("cp1252")
            )
    assert len(load_dataset("hdc_reasonseg_train")) == 4
    first, second = load_dataset("hdc_reasonseg_val")
    assert first.expression == "the café"
    assert masks.compute_area(first.targets[0].shape) == 16
    assert second.targets == ()
    predicted_mask = np.zeros((20, 30), bool)
    # Outside the ignored region, this has 8 true positive and 32 false positive pixels.
    predicted_mask[:12, 14:] = True
    lines = [
        {"id": name, "no_target": False, "mask": masks.encode(mask)}
        for name, mask in (("a:0", predicted_mask), ("b:0", np.zeros_like(predicted_mask)))
    ]
    metrics = score_predictions("hdc_reasonseg_val", write_lines(tmp_path / "p.jsonl", lines))
    assert metrics["cIoU"] == pytest.approx(100 * 8 / 48)
    assert metrics["gIoU"] == pytest.approx(100 * (8 / 48 + 1) / 2)
