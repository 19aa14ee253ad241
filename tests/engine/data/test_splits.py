"""Hold-outs and test sets stay apart from training, and results name what was tested.

A hold-out is a part of the training data that is kept for validation or for fitting the Venice
re-ranker.
"""

import json
from collections import Counter

import pytest
import torch
from PIL import Image

from hdc_venice.data import load_dataset
from hdc_venice.data.formats.jsonl import serialize_record
from hdc_venice.data.survey import image_key
from hdc_venice.engine import setup
from hdc_venice.engine.data.splits import build_data_splits
from hdc_venice.venice import Cache
from tests.data.cameras import FRAMES_PER_VIDEO, make_fixed_camera_entries, make_video_entries
from tests.support import ALLOW_TRAINING_ON_TEST_IMAGES, WITH_VENICE, train_model, write_lines

WITH_VALIDATION = "MODEL.HDC.TRAIN.VALIDATION", 0.2


@pytest.fixture
def train_on(tiny_overrides, tmp_path):
    """A function that trains on JSONL entries, and returns those that the model trained on."""

    def run_training(entries, test_entries, *overrides, resume=False):
        source = str(write_lines(tmp_path / "own.jsonl", entries))
        test_sets = (
            [str(write_lines(tmp_path / "test.jsonl", test_entries))] if test_entries else []
        )
        datasets = "DATASETS.TRAIN", source, "DATASETS.TEST", test_sets
        train_model(tmp_path / "run", tiny_overrides, *datasets, *overrides, resume=resume)
        keys = torch.load(tmp_path / "run/model_final.pth")["trained_images"].tolist()
        return [entry for entry in entries if image_key(entry["image"]) in keys]

    return run_training


def copy_as_jpeg(entry, path):
    Image.open(entry["image"]).resize((200, 150)).save(path, quality=70)
    return {"image": str(path), "expression": "the square", "targets": []}


def read_metrics(output_directory):
    return json.loads((output_directory / "inference/test/metrics.json").read_text())


def test_training_excludes_only_copies_of_test_images(train_on, tmp_path):
    entries = make_fixed_camera_entries(tmp_path, 12)
    test_sets = [copy_as_jpeg(entries[0], tmp_path / "copy.jpg"), *entries[10:]]
    assert train_on(entries[:10], test_sets) == entries[1:10]


def test_metrics_count_copy_of_training_image_as_seen(train_on, tmp_path):
    entries = make_fixed_camera_entries(tmp_path, 4)
    train_on(
        entries, [copy_as_jpeg(entries[0], tmp_path / "copy.jpg")], *ALLOW_TRAINING_ON_TEST_IMAGES
    )
    assert read_metrics(tmp_path / "run")["seen_images"] == 1


def test_training_excludes_frames_of_test_videos(train_on, tmp_path):
    entries = make_video_entries(tmp_path, 2)
    assert train_on(entries[:-1], entries[-1:]) == entries[:FRAMES_PER_VIDEO]


def test_holdouts_take_whole_videos(train_on, tmp_path):
    trained_entries = train_on(make_video_entries(tmp_path, 12), [], *WITH_VALIDATION, *WITH_VENICE)
    frame_counts = Counter(entry["expression"] for entry in trained_entries)
    assert set(frame_counts.values()) == {FRAMES_PER_VIDEO} and len(frame_counts) < 11
    (cache_directory,) = tmp_path.glob("run/venice/cache_*")
    assert len(Cache.open(cache_directory).images.unique()) == 12 - len(frame_counts)


def test_validation_takes_whole_split_groups(train_on, synthetic_directory):
    records = {
        record.image: record for record in load_dataset(synthetic_directory / "train.jsonl")
    }.values()
    entries = [
        serialize_record(record) | {"split_group": index % 10}
        for index, record in enumerate(records)
    ]
    trained_entries = train_on(entries, [], *WITH_VALIDATION)
    assert list(Counter(entry["split_group"] for entry in trained_entries).values()) == [9] * 8


def test_resume_keeps_the_holdout_of_an_ungrouped_run(train_on, tmp_path, monkeypatch):
    entries = make_video_entries(tmp_path, 3)
    with monkeypatch.context() as patch:
        patch.setattr(
            setup, "build_data_splits", lambda cfg, **_: build_data_splits(cfg, is_grouped=False)
        )
        expected = train_on(entries, [], *WITH_VALIDATION)
    path = tmp_path / "run/model_0000003.pth"
    checkpoint = torch.load(path)
    del checkpoint["trainer"]["is_grouped"]
    torch.save(checkpoint, path)
    assert len(expected) == 12
    for max_iter in (5, 6):
        assert (
            train_on(entries, [], *WITH_VALIDATION, "SOLVER.MAX_ITER", max_iter, resume=True)
            == expected
        )


def test_results_report_model_selection_on_test_set(tiny_overrides, cli, tmp_path):
    assert (
        "selection_images"
        not in train_model(tmp_path, tiny_overrides, "TEST.EVAL_PERIOD", 2)["test"]
    )
    weights = "MODEL.WEIGHTS", tmp_path / "model_best.pth"
    stdout = cli("test", "--config-file", tmp_path / "config.yaml", *weights).out
    assert read_metrics(tmp_path)["selection_images"] == 4
    assert cli("report", tmp_path).status == 0
    for text in (stdout, (tmp_path / "report.html").read_text()):
        assert "selected by its score on 4 of these images" in text
    for name in ("inference/table.csv", "inference/table.tex", "report_table.csv"):
        assert "selected on 4 of these images" in (tmp_path / name).read_text()


def test_model_files_hold_no_local_path(
    trained_run_directory, tiny_starter_overrides, tmp_path, tmp_path_factory
):
    train_model(
        tmp_path,
        tiny_starter_overrides,
        *WITH_VALIDATION,
        "DATASETS.TEST",
        (),
        config="starter.yaml",
    )
    paths = [*trained_run_directory.glob("*.pth"), *tmp_path.glob("*.pth")]
    root = bytes(tmp_path_factory.getbasetemp())
    assert len(paths) > 4 and [path for path in paths if root in path.read_bytes()] == []


def test_new_weights_at_tested_path_archive_earlier_results(tiny_overrides, cli, tmp_path):
    expected = train_model(tmp_path, tiny_overrides)["test"]
    path = tmp_path / "model_final.pth"
    content = torch.load(path)
    # This bias makes the model always predict "no target".
    content["model"]["network.counting.existence.3.bias"] = torch.tensor([0.0, 99.0])
    path.unlink()
    torch.save(content, path)
    assert cli("report", tmp_path).status == 0
    page = (tmp_path / "report.html").read_text()
    assert "has changed since this test" in page and "map at each level</h3>" not in page
    assert cli("test", "--config-file", tmp_path / "config.yaml").status == 0
    (archived_path,) = tmp_path.glob("inference_earlier/*/metrics.json")
    assert json.loads(archived_path.read_text()) == expected


def test_train_keeps_a_handwritten_config(tiny_overrides, cli, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("SEED: 1\n")
    result = cli("train", "--config-file", "base.yaml", *tiny_overrides, "OUTPUT_DIR", tmp_path)
    assert (
        result.is_input_error("config.yaml would be replaced") and path.read_text() == "SEED: 1\n"
    )
