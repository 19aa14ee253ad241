"""The output directory: saved configs, archived results, locking, and checks on resume."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from detectron2.config import CfgNode, get_cfg
from PIL import Image
from torch.testing import assert_close

from hdc_venice import InputError, Predictor
from hdc_venice.config.loading import flatten_config, set_config_value
from hdc_venice.d2 import load_config
from hdc_venice.data import load_dataset, masks
from hdc_venice.data.formats.jsonl import serialize_record
from hdc_venice.engine import output_directory
from hdc_venice.engine.launch import launch_job
from hdc_venice.engine.unused_keys import reject_unused_keys
from hdc_venice.utils.distributed import Cluster
from tests.support import NO_DROPOUT, read_weights, train_model, write_lines


@pytest.fixture
def copied_run_directory(trained_run_directory, tmp_path):
    return shutil.copytree(trained_run_directory, tmp_path / "copy")


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_metrics(directory, name="test"):
    return json.loads((directory / "inference" / name / "metrics.json").read_text())


def read_entries(path):
    return [serialize_record(record) for record in load_dataset(path)]


def test_copied_run_is_tested_in_place_with_venice(
    trained_run_directory, copied_run_directory, cli
):
    before = read_all_files(trained_run_directory)
    shutil.rmtree(copied_run_directory / "inference")
    assert cli("test", "--config-file", copied_run_directory / "config.yaml").status == 0
    assert "venice" in read_metrics(copied_run_directory) and read_metrics(
        copied_run_directory
    ) == read_metrics(trained_run_directory)
    assert read_all_files(trained_run_directory) == before


def test_different_results_are_archived(trained_run_directory, copied_run_directory, cli):
    test_arguments = "test", "--config-file", copied_run_directory / "config.yaml"
    for _ in range(2):
        assert cli(*test_arguments, "MODEL.VENICE.ENABLED", False).status == 0
    (archived_path,) = copied_run_directory.glob("inference_earlier/*/metrics.json")
    assert (
        json.loads(archived_path.read_text())
        == read_metrics(trained_run_directory)
        != read_metrics(copied_run_directory)
    )


def test_different_dataset_with_same_name_is_rejected(
    copied_run_directory, synthetic_directory, cli, tmp_path
):
    test_arguments = "test", "--config-file", copied_run_directory / "config.yaml"
    other_dataset_path = write_lines(
        tmp_path / "test.jsonl", read_entries(synthetic_directory / "test.jsonl")[:3]
    )
    assert cli(*test_arguments, "DATASETS.TEST", other_dataset_path).is_input_error("same name")


def test_output_directory_lock_rejects_second_run(tiny_overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(output_directory, "LOCK_TIMEOUT", 0)
    with ThreadPoolExecutor() as pool, output_directory.lock_output_directory(tmp_path):
        with pytest.raises(InputError, match="another run"):
            pool.submit(train_model, tmp_path, tiny_overrides).result()
        assert not [*tmp_path.glob("*.pth")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["SEED", 5], "SEED was"),
        (["SOLVER.BASE_LR", 0.5], "BASE_LR was 0.001"),
        (["SOLVER.IMS_PER_BATCH", 2], "IMS_PER_BATCH"),
        (["MODEL.HDC.LOSS.MASK", 3], "LOSS.MASK"),
        (["MODEL.VENICE.HOLDOUT", 0.5], "training samples"),
        (["SOLVER.MAX_ITER", 3], "was to take 4 steps"),
        (["DATASETS.TRAIN", "edited"], "training samples"),
    ],
)
def test_resume_rejects_changed_settings_or_data(
    copied_run_directory, synthetic_directory, cli, tmp_path, change, cause
):
    entries = [x | {"expression": "red"} for x in read_entries(synthetic_directory / "train.jsonl")]
    change = [write_lines(tmp_path / "e.jsonl", entries) if x == "edited" else x for x in change]
    original_config = (copied_run_directory / "config.yaml").read_text()
    assert cli(
        "train", "--config-file", copied_run_directory / "config.yaml", "--resume", *change
    ).is_input_error(cause)
    assert (copied_run_directory / "config.yaml").read_text() == original_config


def test_lossless_image_copy_counts_as_same_image(
    trained_run_directory, synthetic_directory, tiny_overrides, cli, tmp_path
):
    entries = read_entries(synthetic_directory / "train.jsonl")[:60]
    for entry in entries:
        name = tmp_path / entry["image"].rsplit("/", 1)[1].replace("png", "bmp")
        Image.open(entry["image"]).save(name)
        entry["image"] = str(name)
    copies_path = write_lines(tmp_path / "copies.jsonl", entries)
    image_count = len(list(tmp_path.glob("*.bmp")))
    baseline_directory = tmp_path / "baseline"
    train_model(baseline_directory, tiny_overrides)
    result = cli(
        "test", "--config-file", baseline_directory / "config.yaml", "DATASETS.TEST", copies_path
    )
    assert read_metrics(baseline_directory, "copies")["seen_images"] == image_count
    assert cli("report", baseline_directory).status == 0
    for text in (result.out, (baseline_directory / "report.html").read_text()):
        assert f"learnt from {image_count} of these images" in text
    excluding_directory = tmp_path / "excluding"
    train_model(excluding_directory, tiny_overrides, "DATASETS.TEST", str(copies_path))
    assert (
        len(torch.load(excluding_directory / "model_final.pth")["trained_images"])
        == 90 - image_count
    )
    assert "seen_images" not in read_metrics(excluding_directory, "copies")


def test_collapsed_model_is_reported(trained_run_directory, cli, tmp_path):
    content = torch.load(trained_run_directory / "model_final.pth")
    # Collapse the model: this bias makes it always predict "no target".
    content["model"]["network.counting.existence.3.bias"] = torch.tensor([0.0, 99.0])
    torch.save(content, tmp_path / "none.pth")
    overrides = "MODEL.WEIGHTS", tmp_path / "none.pth", "OUTPUT_DIR", tmp_path
    assert (
        "no better than"
        in cli("test", "--config-file", trained_run_directory / "config.yaml", *overrides).out
    )
    metrics = read_metrics(tmp_path)
    assert (metrics["empty_masks"], metrics["always_none"]) == (100, metrics["gIoU"])


def test_box_target_scores_the_bounding_box_of_the_mask(cli, tmp_path):
    Image.new("L", (40, 40)).save(tmp_path / "a.png")
    entry = {"image": "a.png", "expression": "it", "targets": [{"bbox": [10, 10, 20, 20]}]}
    dataset_path = write_lines(tmp_path / "d.jsonl", [entry])
    cross = np.zeros((40, 40), bool)
    cross[10:30, 19] = True
    cross[19, 10:30] = True
    for mask, expected in ((cross, 100), (cross & (np.arange(40) < 20), 50), (cross | True, 25)):
        prediction = {"id": 0, "no_target": False, "mask": masks.encode(mask)}
        predictions_path = write_lines(tmp_path / "p.jsonl", [prediction])
        metrics = cli("score", "--dataset", dataset_path, "--predictions", predictions_path).json()
        assert (metrics["gIoU"], metrics["with_boxes"]) == (expected, 1)


def test_every_detectron2_key_is_read_or_rejected(tiny_overrides, cli, tmp_path, monkeypatch):
    accessed_keys = set()
    original_getattr = CfgNode.__getattr__
    default_values = dict(flatten_config(get_cfg()))

    def record_access(node, name):
        accessed_keys.add((frozenset(node), name))
        return original_getattr(node, name)

    with monkeypatch.context() as patch:
        patch.setattr(CfgNode, "__getattr__", record_access)
        assert (
            cli(
                "train", "--config-file", "base.yaml", *tiny_overrides, "OUTPUT_DIR", tmp_path
            ).status
            == 0
        )
    accepted_keys = set()
    for key in default_values:
        cfg = node = load_config("base.yaml")
        *parents, name = key.split(".")
        for parent in parents:
            node = node[parent]
        node[name] = "changed"
        try:
            reject_unused_keys(cfg, [key])
        except InputError:
            continue
        accepted_keys.add(key)
        # `LR_SCHEDULER_NAME` and `META_ARCHITECTURE` are exempt, as config validation reads them
        # without `__getattr__`.
        assert (frozenset(node), name) in accessed_keys or name in (
            "LR_SCHEDULER_NAME",
            "META_ARCHITECTURE",
        )
    assert 15 < len(accepted_keys) < 30 < len(default_values)


def test_saved_config_with_unused_key_can_be_tested(copied_run_directory, cli):
    cfg = load_config(copied_run_directory / "config.yaml")
    set_config_value(cfg, "SOLVER.STEPS", (1, 2))
    (copied_run_directory / "config.yaml").write_text(cfg.dump())
    assert cli("test", "--config-file", copied_run_directory / "config.yaml").status == 0


def test_zero_clip_value_disables_clipping(tiny_overrides, tmp_path):
    for key, value in (("CLIP_VALUE", 0), ("ENABLED", False)):
        train_model(
            tmp_path / key,
            tiny_overrides,
            f"SOLVER.CLIP_GRADIENTS.{key}",
            value,
            "DATASETS.TEST",
            (),
        )
    assert_close(
        *(read_weights(tmp_path / key / "model_final.pth") for key in ("CLIP_VALUE", "ENABLED"))
    )


def test_explicit_device_is_used_or_rejected(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    arguments = "train", "--config-file", "base.yaml", "--num-gpus", 2
    assert cli(*arguments, "MODEL.DEVICE", "cuda").is_input_error("cuda")
    assert cli(*arguments).is_input_error("MODEL.DEVICE cpu")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        launch_job(print, Cluster(2), torch.device("cuda:1"))


def test_library_does_not_modify_global_state(trained_run_directory, tiny_overrides, tmp_path):
    initializers = dict(vars(torch.nn.init))
    logger = logging.getLogger("detectron2")
    handler = logging.NullHandler()
    logger.handlers = [handler]
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(Predictor, trained_run_directory / "model_final.pth", device="cpu")
            for _ in range(8)
        ]
        while not jobs[-1].done():
            assert 0 < torch.nn.Linear(99, 99).weight.abs().max() < 0.2
        assert all(job.result() for job in jobs)
    train_model(tmp_path, tiny_overrides)
    assert (vars(torch.nn.init), logger.handlers) == (initializers, [handler])


def test_training_overfits_one_image(tiny_overrides, tmp_path):
    """One image has four expressions, so only the text determines the target."""
    image = np.zeros((64, 64, 3), np.uint8)
    image[8:28, 8:28, 0] = image[36:56, 36:56, 2] = 255
    Image.fromarray(image).save(tmp_path / "photo.png")
    offsets_by_word = {"red": [8], "blue": [36], "all": [8, 36], "green": []}
    entries = [
        {
            "image": "photo.png",
            "expression": word,
            "targets": [
                {"segmentation": [[x, x, x + 20, x, x + 20, x + 20, x, x + 20]]} for x in offsets
            ],
        }
        for word, offsets in offsets_by_word.items()
    ]
    dataset_path = str(write_lines(tmp_path / "own.jsonl", entries))
    values_by_key = {
        "DATASETS.TRAIN": dataset_path,
        "DATASETS.TEST": dataset_path,
        "MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES": False,
        "MODEL.HDC.LOSS.COUNT": 1.0,
        "SOLVER.MAX_ITER": 200,
        "SOLVER.BASE_LR": 0.005,
    }
    overrides = [item for pair in values_by_key.items() for item in pair]
    metrics = train_model(tmp_path / "run", tiny_overrides, *NO_DROPOUT, *overrides)["own"]
    assert metrics["gIoU"] > 85 > metrics["always_none"]
