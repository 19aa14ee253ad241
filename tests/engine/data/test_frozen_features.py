"""Training on frozen encoders: the feature cache, epochs, the hold-out, and fine-tuning.

The tests use starter.yaml, the config of the pretrained `starter` model, whose encoders are frozen.
"""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hdc_venice import InputError, Predictor
from hdc_venice.d2 import HDC, ReferringMapper, load_config
from hdc_venice.data import load_dataset
from hdc_venice.data.formats.jsonl import serialize_record
from hdc_venice.data.transforms.flips import mirror_expression
from hdc_venice.engine.data import frozen_features
from hdc_venice.engine.data.frozen_features import FrozenFeatures
from hdc_venice.engine.data.loader import BatchDataset, SelectedRecords
from hdc_venice.engine.data.splits import load_validated_datasets
from hdc_venice.engine.training import hooks
from hdc_venice.engine.training.step import HDCStep
from hdc_venice.hdc.encoders.vision import VisionEncoder
from tests.support import DEVICES, WITH_VENICE, read_weights, train_model, write_lines

EXACT = {"atol": 0, "rtol": 0}


class SimulatedKill(BaseException):
    """Ends a run abruptly. No `except Exception` clause can catch it."""

    pass


@pytest.fixture(autouse=True)
def feature_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HDC_VENICE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def encoded_paths(monkeypatch):
    """The paths of the images that get encoded."""
    paths = []
    read_image = frozen_features.read_image

    def record_and_read(path):
        paths.append(path)
        return read_image(path)

    monkeypatch.setattr(frozen_features, "read_image", record_and_read)
    return paths


def build_and_fill_cache(tiny_starter_overrides, dataset_path, *overrides):
    cfg = load_config("starter.yaml", [*tiny_starter_overrides, *overrides])
    model = HDC(cfg)
    features = FrozenFeatures(model)
    batch_dataset = BatchDataset(
        cfg,
        SelectedRecords(load_validated_datasets([str(dataset_path)])),
        ReferringMapper(cfg),
        features,
    )
    features.fill_caches(model, *batch_dataset.list_encoder_inputs())
    return model, batch_dataset


@torch.no_grad()
def test_cached_features_match_encoder_outputs(
    tiny_starter_overrides, synthetic_directory, monkeypatch
):
    overrides = "INPUT.RANDOM_FLIP", "none", "MODEL.HDC.OBJECTS", 0
    model, batch_dataset = build_and_fill_cache(
        tiny_starter_overrides, synthetic_directory / "test.jsonl", *overrides
    )
    indices = [0, 1, 7, 8]
    (cached_batch,) = batch_dataset.load([indices])
    expected = model.eval()(batch_dataset.load_uncached(indices), instances=False)
    monkeypatch.setattr(VisionEncoder, "forward", None)
    monkeypatch.setattr(model.network.text.bert, "forward", None)
    assert_close(model(cached_batch, instances=False), expected, atol=0.01, rtol=0.01)


def test_cache_is_keyed_by_content_weights_and_size(
    tiny_starter_overrides, synthetic_directory, tmp_path, encoded_paths
):
    moved_directory = shutil.copytree(synthetic_directory, tmp_path / "moved")
    model, batch_dataset = build_and_fill_cache(
        tiny_starter_overrides, synthetic_directory / "test.jsonl"
    )
    build_and_fill_cache(tiny_starter_overrides, moved_directory / "test.jsonl")
    assert len(encoded_paths) == 4
    shutil.copy(moved_directory / "train/0.png", moved_directory / "test/0.png")
    build_and_fill_cache(tiny_starter_overrides, moved_directory / "test.jsonl")
    assert encoded_paths[4:] == [str(moved_directory / "test/0.png")]
    build_and_fill_cache(
        tiny_starter_overrides, synthetic_directory / "test.jsonl", "MODEL.HDC.IMAGE_SIZE", 96
    )
    assert len(encoded_paths) == 9
    max(model.network.backbone.encoder.parameters(), key=torch.numel).view(-1)[1] += 1e-3
    FrozenFeatures(model).fill_caches(model, *batch_dataset.list_encoder_inputs())
    assert len(encoded_paths) == 13


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_batched_features_do_not_depend_on_the_other_images(
    tiny_starter_overrides, synthetic_directory, monkeypatch, device
):
    model = HDC(load_config("starter.yaml", tiny_starter_overrides)).to(device)
    paths = [str(synthetic_directory / f"test/{index}.png") for index in range(4)]
    monkeypatch.setitem(frozen_features.IMAGE_BATCH_SIZES, device, 3)
    entries = frozen_features._encode_images(model, paths)
    for path, entry in zip(paths, entries, strict=True):
        assert_close([entry], frozen_features._encode_images(model, [path]), atol=2e-3, rtol=0)
    assert not entries[0]["map0"].equal(entries[1]["map0"])


def test_damaged_shard_is_recomputed(tiny_starter_overrides, synthetic_directory, encoded_paths):
    _, batch_dataset = build_and_fill_cache(
        tiny_starter_overrides, synthetic_directory / "test.jsonl"
    )
    (shard,) = batch_dataset.features.image_cache.directory.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-9])
    build_and_fill_cache(tiny_starter_overrides, synthetic_directory / "test.jsonl")
    assert len(encoded_paths) == 8


def test_full_cache_disk_is_rejected(tiny_starter_overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 0, 9))
    with pytest.raises(InputError, match="HDC_VENICE_CACHE"):
        train_model(tmp_path / "run", tiny_starter_overrides, config="starter.yaml")


def test_flip_applies_to_image_mask_features_and_text(tiny_starter_overrides, synthetic_directory):
    _, batch_dataset = build_and_fill_cache(
        tiny_starter_overrides, synthetic_directory / "test.jsonl", "MODEL.HDC.TRAIN.NEGATIVES", 0
    )
    index = next(
        index
        for index, record in enumerate(batch_dataset.records)
        if "left" in record.expression and record.targets
    )
    expression = batch_dataset.records[index].expression
    samples_by_expression = {x["expression"]: x for (x,) in batch_dataset.load([[index]] * 12)}
    original = samples_by_expression[expression]
    flipped = samples_by_expression[mirror_expression(expression)]
    for key in ("image", "mask"):
        assert_close(flipped[key], original[key].flip(-1))
    assert_close(flipped["image_features"][0], original["image_features"][0].flip(1))
    assert_close(flipped["objects"].masks, original["objects"].masks.flip(2))
    assert not torch.equal(flipped["text_features"], original["text_features"])


def test_run_killed_while_caching_and_training_resumes_exactly(
    tiny_starter_overrides, tmp_path, monkeypatch, encoded_paths
):
    overrides = (
        "SOLVER.MAX_ITER",
        5,
        "SOLVER.CHECKPOINT_PERIOD",
        2,
        "MODEL.HDC.TRAIN.VALIDATION",
        0.1,
    )
    train_model(
        tmp_path / "uninterrupted", tiny_starter_overrides, *overrides, config="starter.yaml"
    )
    monkeypatch.setenv("HDC_VENICE_CACHE", str(tmp_path / "other"))
    run_step = HDCStep.run_step
    read_image = frozen_features.read_image
    encoded_paths.clear()

    def kill_when(should_kill, function):
        def call_or_kill(argument):
            if should_kill(argument):
                raise SimulatedKill
            return function(argument)

        return call_or_kill

    for owner, name, replacement in (
        (frozen_features, "read_image", kill_when(lambda _: len(encoded_paths) == 70, read_image)),
        (HDCStep, "run_step", kill_when(lambda self: self.iter == 3, run_step)),
    ):
        with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
            patch.setattr(owner, name, replacement)
            train_model(
                tmp_path / "resumed",
                tiny_starter_overrides,
                *overrides,
                config="starter.yaml",
                resume=True,
            )
    worker_overrides = "DATALOADER.NUM_WORKERS", 1
    train_model(
        tmp_path / "resumed",
        tiny_starter_overrides,
        *overrides,
        *worker_overrides,
        config="starter.yaml",
        resume=True,
    )
    assert len(encoded_paths) < 90 + frozen_features.IMAGES_PER_SHARD
    assert_close(
        *(read_weights(tmp_path / x / "model_final.pth") for x in ("uninterrupted", "resumed")),
        **EXACT,
    )
    state = torch.load(tmp_path / "uninterrupted/model_0000004.pth")
    num_optimized_values = sum(
        max(map(torch.numel, x.values())) for x in state["trainer"]["moments"].values()
    )
    head_weights = (
        x for key, x in state["model"].items() if not re.search(r"\.(bert|encoder)\.", key)
    )
    assert num_optimized_values == sum(map(torch.numel, head_weights))


def test_epoch_based_run_logs_eta_before_first_step(
    cli, tiny_overrides, synthetic_directory, tmp_path
):
    num_samples = len(load_dataset(synthetic_directory / "test.jsonl"))
    data_overrides = (
        "DATASETS.TRAIN",
        synthetic_directory / "test.jsonl",
        "DATASETS.TEST",
        (),
        "OUTPUT_DIR",
        tmp_path,
    )
    result = cli(
        "train",
        "--config-file",
        "base.yaml",
        *tiny_overrides,
        *data_overrides,
        "MODEL.HDC.TRAIN.EPOCHS",
        2,
    )
    num_steps = math.ceil(2 * num_samples / 4)
    eta_match = re.search(
        rf"takes 2\.0 epochs \({num_steps} steps\), and about \d+ seconds", result.err
    )
    assert eta_match.start() < result.err.index("Starting training")
    assert (tmp_path / f"model_{num_steps - 1:07}.pth").exists()
    assert load_config("finetune.yaml", ["SOLVER.MAX_ITER", 7]).MODEL.HDC.TRAIN.EPOCHS == 0


def test_validation_keeps_best_model_and_stops_early(
    tiny_starter_overrides, synthetic_directory, tmp_path, monkeypatch
):
    # Each validation's (gIoU, cIoU). The second is that of a model that always predicts "no
    # target", so it must not be selected although its gIoU is the highest.
    scores = iter([(20, 9), (40, 0), (30, 15), (25, 14), (29, 14)])
    validation_calls = []
    weights_history = []

    def evaluate_with_fixed_scores(cfg, model, test, *_):
        validation_calls.append(set(test.image_keys))
        weights_history.append({key: x.clone() for key, x in model.state_dict().items()})
        metrics = dict(zip(("gIoU", "cIoU"), map(float, next(scores)), strict=True))
        return metrics | {"samples": 10, "by_targets": {"none": {"samples": 4}}}

    monkeypatch.setattr(hooks, "evaluate_dataset", evaluate_with_fixed_scores)
    overrides = ["MODEL.HDC.TRAIN.VALIDATION", 0.1, "MODEL.HDC.TRAIN.PATIENCE", 2]
    overrides += ["TEST.EVAL_PERIOD", 1, "SOLVER.MAX_ITER", 50]
    for resume in (False, True):
        train_model(
            tmp_path, tiny_starter_overrides, *overrides, config="starter.yaml", resume=resume
        )
        final = torch.load(tmp_path / "model_final.pth")
        assert len(validation_calls) == 5
        assert_close(final["model"], weights_history[2], **EXACT)
    validation_keys = validation_calls[0]
    trained_keys = set(final["trained_images"].tolist())
    assert (len(validation_keys), len(trained_keys), validation_keys & trained_keys) == (
        9,
        81,
        set(),
    )


def test_fine_tuning_supports_new_categories_boxes_and_venice(
    tiny_starter_overrides, synthetic_directory, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(hooks, "VISUALIZATION_PERIOD", 2)
    train_model(tmp_path / "start", tiny_starter_overrides, config="starter.yaml")
    entries = [
        serialize_record(record) for record in load_dataset(synthetic_directory / "train.jsonl")
    ]
    for entry in entries:
        if entry["targets"]:
            entry["targets"] = [{"bbox": [5, 5, 20, 30], "category": "cup"}]
    dataset_path = write_lines(tmp_path / "own.jsonl", entries)
    output_directory = tmp_path / "tuned"
    arguments = (
        "--config-file",
        "finetune.yaml",
        *tiny_starter_overrides,
        "DATASETS.TRAIN",
        dataset_path,
        "OUTPUT_DIR",
        output_directory,
    )
    result = cli(
        "train", *arguments, *WITH_VENICE, "MODEL.WEIGHTS", tmp_path / "start/model_final.pth"
    )
    assert result.status == 0, result.err
    other_encoder_overrides = "MODEL.HDC.TEXT.ENCODER", "other", "OUTPUT_DIR", tmp_path / "other"
    assert cli(
        "train",
        *arguments,
        "MODEL.WEIGHTS",
        output_directory / "model_final.pth",
        *other_encoder_overrides,
    ).is_input_error("trained on")
    predictor = Predictor(
        output_directory / "model_final.pth", output_directory / "venice_final.pth", "cpu"
    )
    assert list(predictor(np.zeros((9, 9), np.uint8), "red").counts) == ["cup"]
    before = json.loads((output_directory / "inference/test/metrics.json").read_text())
    assert (
        f"Testing {output_directory / 'model_final.pth'}"
        in cli("test", *arguments, *WITH_VENICE).err
    )
    assert json.loads((output_directory / "inference/test/metrics.json").read_text()) == before
