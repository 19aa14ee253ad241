"""The `train` and `test` commands: resuming, fine-tuning, invalid input, and fitting Venice.

Venice is a re-ranker that selects among the candidate masks of its host model, whose own mask is
the default candidate. It replaces that mask only if the thresholds of its gate are exceeded.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from hdc_venice import Predictor, devices
from hdc_venice.config.loading import flatten_config
from hdc_venice.d2 import register_dataset
from hdc_venice.data import load_dataset
from hdc_venice.data.formats.jsonl import serialize_record
from hdc_venice.data.survey import image_key
from hdc_venice.engine.training.step import HDCStep
from hdc_venice.venice import Cache, Venice
from hdc_venice.venice.gate import Gate
from tests.support import (
    ALLOW_TRAINING_ON_TEST_IMAGES,
    DEVICES,
    WITH_VENICE,
    patch_network_to_mark_targets,
    read_weights,
    train_model,
    write_lines,
)

EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture
def run_command(cli, tiny_overrides, tmp_path):
    def run_with_tiny_overrides(name, *overrides, config="base.yaml", flags=()):
        return cli(
            name,
            "--config-file",
            config,
            *flags,
            *tiny_overrides,
            "OUTPUT_DIR",
            tmp_path / "out",
            *overrides,
        )

    return run_with_tiny_overrides


@pytest.fixture
def test_entries(synthetic_directory):
    return [serialize_record(record) for record in load_dataset(synthetic_directory / "test.jsonl")]


@pytest.fixture(scope="module")
def switching_models(tiny_overrides, tmp_path_factory):
    """Overrides for a model and a Venice that always replaces the default candidate.

    Use them with the fixture `nonempty_masks`.
    """
    directory = tmp_path_factory.mktemp("switching")
    with patch_network_to_mark_targets():
        train_model(directory, tiny_overrides, *WITH_VENICE, "DATASETS.TEST", ())
    venice_path = directory / "venice_final.pth"
    venice = Venice.load(venice_path)
    venice.gate = Gate(0, -99)
    venice.save(venice_path)
    return "MODEL.WEIGHTS", directory / "model_final.pth", "MODEL.VENICE.WEIGHTS", venice_path


@pytest.mark.parametrize("protocol", ["original", "official"])
def test_score_command_reproduces_test_metrics(
    protocol, switching_models, nonempty_masks, synthetic_directory, run_command, cli, tmp_path
):
    overrides = *switching_models, "MODEL.HDC.TEST.PROTOCOL", protocol
    assert "T-acc" in run_command("test", *overrides, flags=["--eval-only"]).out
    directory = tmp_path / "out/inference/test"
    metrics = json.loads((directory / "metrics.json").read_text())
    venice = metrics.pop("venice")
    assert abs(venice["gain"]) > 0.01
    assert venice["gain"] == pytest.approx(metrics["gIoU"] - venice["default"]["gIoU"])
    assert venice["oracle"]["gIoU"] > venice["default"]["gIoU"]
    assert venice["oracle"]["gIoU"] >= max(metrics["gIoU"], venice["rule"]["gIoU"])
    file_flags = (
        "--dataset",
        synthetic_directory / "test.jsonl",
        "--predictions",
        directory / "predictions.jsonl",
    )
    assert cli("score", *file_flags, "--protocol", protocol).json() == metrics


def test_venice_default_metrics_equal_host_metrics_at_any_batch_size(
    switching_models, nonempty_masks, run_command, tmp_path
):
    def compute_metrics(*overrides):
        assert run_command("test", *overrides).status == 0
        return json.loads((tmp_path / "out/inference/test/metrics.json").read_text())

    venice_metrics = compute_metrics(*switching_models)
    host_metrics = compute_metrics(*switching_models[:2], "MODEL.HDC.TEST.BATCH", 5)
    assert host_metrics["gIoU"] > 1
    assert host_metrics["gIoU"] != pytest.approx(venice_metrics["gIoU"], abs=0.01)
    default_metrics = venice_metrics["venice"]["default"]
    assert dict(flatten_config(host_metrics)) == pytest.approx(
        dict(flatten_config(default_metrics)), abs=0.01
    )


def test_venice_fits_only_on_images_unseen_by_host(
    trained_run_directory, synthetic_directory, cli, tmp_path
):
    trained_keys = torch.load(trained_run_directory / "model_final.pth")["trained_images"].tolist()
    seen_keys = Venice.load(trained_run_directory / "venice_final.pth").seen_images.tolist()
    assert sorted(trained_keys + seen_keys) == sorted(
        map(image_key, load_dataset(synthetic_directory / "train.jsonl").images)
    )
    cache_arguments = (
        "venice",
        "cache",
        "--weights",
        trained_run_directory / "model_final.pth",
        "--dataset",
        synthetic_directory / "train.jsonl",
    )
    assert cli(*cache_arguments, "--output", tmp_path / "cache").status == 0
    assert Cache.open(tmp_path / "cache").images.unique().tolist() == seen_keys
    venice_path = tmp_path / "venice.pth"
    fit_flags = "--set", "MODEL.VENICE.EPOCHS", 1, "--output", venice_path
    assert cli("venice", "fit", tmp_path / "cache", *fit_flags).status == 0
    predictor = Predictor(trained_run_directory / "model_final.pth", venice_path)
    assert predictor(np.zeros((9, 9), np.uint8), "red").rivals


def test_imported_model_counts_its_configured_dataset_as_trained(
    trained_run_directory, synthetic_directory, run_command, cli, tmp_path
):
    register_dataset("authors_train", synthetic_directory / "train.jsonl")
    content = torch.load(trained_run_directory / "model_final.pth")
    content["config"] = content["config"].replace(
        "DATASETS.TRAIN: []", "DATASETS.TRAIN: [authors_train]"
    )
    path = tmp_path / "imported.pth"
    torch.save(content | {"trained_images": torch.zeros(0).long()}, path)
    result = cli(
        "venice",
        "cache",
        "--weights",
        path,
        "--dataset",
        "authors_train",
        "--output",
        tmp_path / "cache",
    )
    assert result.is_input_error("trained on every image")
    result = run_command(
        "train", *WITH_VENICE, "MODEL.WEIGHTS", path, "DATASETS.TRAIN", "authors_train"
    )
    assert "gate will stay shut" in result.err


def test_venice_gate_stays_closed_without_unseen_images(run_command, synthetic_directory, tmp_path):
    result = run_command(
        "train",
        *WITH_VENICE,
        *ALLOW_TRAINING_ON_TEST_IMAGES,
        "DATASETS.TRAIN",
        synthetic_directory / "test.jsonl",
    )
    assert "gate will stay shut" in result.err
    assert result.err.index("which it also tests on") < result.err.index("Starting training")
    assert Venice.load(tmp_path / "out/venice_final.pth").gate.threshold == 1


def test_train_combines_datasets_and_optionally_excludes_test_images(
    run_command, synthetic_directory, tmp_path
):
    dataset_paths = [
        str(synthetic_directory / "train.jsonl"),
        str(synthetic_directory / "test.jsonl"),
    ]
    for should_exclude, image_count in ((False, 94), (True, 90), (None, 90)):
        result = run_command(
            "train",
            "DATASETS.TRAIN",
            dataset_paths,
            "MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES",
            should_exclude,
        )
        assert ("learnt from 4 of these images" in result.out) == (should_exclude is False)
        assert len(torch.load(tmp_path / "out/model_final.pth")["trained_images"]) == image_count
        shutil.rmtree(tmp_path / "out")


def test_fine_tuning_on_new_categories_reinitializes_only_category_heads(
    trained_run_directory, test_entries, run_command, tmp_path
):
    for target in (target for entry in test_entries for target in entry["targets"]):
        target["category"] = "cup"
    dataset_path = write_lines(tmp_path / "own.jsonl", test_entries)
    result = run_command(
        "train",
        "MODEL.WEIGHTS",
        trained_run_directory / "model_final.pth",
        "DATASETS.TRAIN",
        dataset_path,
        "SOLVER.BASE_LR",
        0,
        *ALLOW_TRAINING_ON_TEST_IMAGES,
    )
    assert "start afresh" in result.err
    assert json.loads((tmp_path / "out/inference/test/metrics.json").read_text())["C-acc"] is None
    before = read_weights(trained_run_directory / "model_final.pth")
    after = read_weights(tmp_path / "out/model_final.pth")
    changed_layers = {
        key.rsplit(".", 1)[0].removeprefix("network.counting.")
        for key in before
        if not torch.equal(before[key], after[key])
    }
    assert changed_layers == {"count.2", *(f"existence.{layer}" for layer in range(4))}


def test_saved_config_supports_fine_tuning_and_testing(
    trained_run_directory, test_entries, cli, tmp_path
):
    test_entries[0]["targets"][0]["category"] = "cup"
    data_overrides = (
        "DATASETS.TRAIN",
        write_lines(tmp_path / "own.jsonl", test_entries),
        "OUTPUT_DIR",
        tmp_path / "tuned",
        *ALLOW_TRAINING_ON_TEST_IMAGES,
    )
    initial_arguments = (
        "--config-file",
        trained_run_directory / "config.yaml",
        "MODEL.WEIGHTS",
        trained_run_directory / "model_final.pth",
    )
    assert (
        "start afresh"
        in cli("train", *initial_arguments, *data_overrides, "MODEL.VENICE.ENABLED", False).err
    )
    result = cli(
        "test", "--config-file", tmp_path / "tuned/config.yaml", "OUTPUT_DIR", tmp_path / "again"
    )
    assert f"Testing {tmp_path / 'tuned/model_final.pth'}" in result.err
    assert cli(
        "train", *initial_arguments, "MODEL.HDC.WIDTH", 32, "OUTPUT_DIR", tmp_path / "wide"
    ).is_input_error("WIDTH is 32")


class SimulatedKill(BaseException):
    """Ends a run abruptly. No `except Exception` clause can catch it."""

    pass


def test_resumed_run_equals_uninterrupted_run(tiny_overrides, tmp_path, monkeypatch):
    overrides = "SOLVER.MAX_ITER", 6, "SOLVER.CHECKPOINT_PERIOD", 1, "TEST.EVAL_PERIOD", 3
    train_model(tmp_path / "uninterrupted", tiny_overrides, *overrides)

    def run_step_or_kill(trainer, run_step=HDCStep.run_step):
        if trainer.iter == 4:
            raise SimulatedKill
        return run_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(HDCStep, "run_step", run_step_or_kill)
        train_model(tmp_path / "resumed", tiny_overrides, *overrides)
    latest_path = tmp_path / "resumed/model_0000003.pth"
    content = bytearray(latest_path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 400] = b"\x55" * 400
    latest_path.write_bytes(content)
    train_model(
        tmp_path / "resumed", tiny_overrides, *overrides, "DATALOADER.NUM_WORKERS", 1, resume=True
    )
    assert "model_0000003.pth is damaged" in (tmp_path / "resumed/log.txt").read_text()
    for name in ("model_final.pth", "model_best.pth"):
        assert_close(
            read_weights(tmp_path / "resumed" / name),
            read_weights(tmp_path / "uninterrupted" / name),
            **EXACT,
        )
    train_model(tmp_path / "resumed", tiny_overrides, *overrides, "SOLVER.MAX_ITER", 7, resume=True)
    assert sorted(
        path.stem.removeprefix("model_") for path in (tmp_path / "resumed").glob("*.pth")
    ) == [
        "0000004",
        "0000005",
        "0000006",
        "best",
        "final",
    ]


def test_train_refuses_to_overwrite_a_run(run_command, tmp_path):
    assert run_command("train").status == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").glob("*.*")}
    assert run_command("train", "SEED", 1).is_input_error("--resume")
    assert {path: path.read_bytes() for path in before} == before


def test_full_disk_preserves_last_checkpoint(run_command, tmp_path):
    resource = pytest.importorskip("resource")
    assert run_command("train").status == 0
    before = (tmp_path / "out/model_0000003.pth").read_bytes()
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, original_limits[1]))
    try:
        result = run_command(
            "train", "SOLVER.MAX_ITER", 5, "MODEL.HDC.TRAIN.KEEP_CHECKPOINTS", 1, flags=["--resume"]
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert result.is_input_error("model_0000004.pth")
    assert [path.read_bytes() for path in (tmp_path / "out").glob("*model_0*")] == [before]


def test_non_finite_loss_reports_samples_and_is_not_saved(run_command, tmp_path):
    result = run_command("train", "SOLVER.BASE_LR", 1e30, "SOLVER.CHECKPOINT_PERIOD", 1)
    assert result.is_input_error("no longer finite at step 1, on the samples")
    (checkpoint_path,) = (tmp_path / "out").glob("*.pth")
    assert all(x.isfinite().all() for x in read_weights(checkpoint_path).values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_resume_restores_grad_scaler(tiny_overrides, tmp_path, dtype, device):
    overrides = "MODEL.HDC.TRAIN.AMP_DTYPE", dtype, "MODEL.DEVICE", device, "DATASETS.TEST", ()
    for max_iter in (1, 2):
        train_model(
            tmp_path,
            tiny_overrides,
            *overrides,
            "SOLVER.MAX_ITER",
            max_iter,
            "SOLVER.IMS_PER_BATCH",
            2,
            resume=True,
        )
    assert all(x.isfinite().all() for x in read_weights(tmp_path / "model_final.pth").values())
    if dtype == "float16":
        first_state, second_state = (
            torch.load(tmp_path / f"model_000000{n}.pth")["trainer"]["scaler"] for n in (0, 1)
        )
        assert (second_state["scale"], second_state["_growth_tracker"]) in [
            (first_state["scale"], first_state["_growth_tracker"] + 1),
            (first_state["scale"] / 2, 0),
        ]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["MODEL.HDC.WIDHT", 8], "Did you mean MODEL.HDC.WIDTH?"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER must be of type int"),
        (["MODEL.HDC.IMAGE_SIZE", 100], "multiple of 32"),
        (["MODEL.HDC.AGGREGATION", "gated"], "MAX_TOKENS"),
        (["MODEL.HDC.CATEGORIES", ["circle"]], "lacks the data's square, triangle"),
        (["MODEL.HDC.TRAIN.ACCUMULATION", 3], "does not divide"),
        (["MODEL.VENICE.ENABLED", True, "MODEL.VENICE.OBJECTIVE", "magic"], "OBJECTIVE"),
        (["MODEL.VENICE.ENABLED", True, "MODEL.VENICE.WARMUP_EPOCHS", -1], "WARMUP_EPOCHS must"),
        (["MODEL.VENICE.EPOCHS", 3], "no effect without MODEL.VENICE.ENABLED"),
        (["MODEL.HDC.LOSS.INSTANCES", 3], "no effect without MODEL.HDC.INSTANCES"),
        (["DATASETS.TEST", "nowhere.jsonl"], "nowhere.jsonl: No such file"),
        (["MODEL.WEIGHTS", "nowhere.pth"], "nowhere.pth: no such file"),
        (["MODEL.DEVICE", "cuda:99"], "not available"),
        (["INPUT.RANDOM_FLIP", "vertical"], "'none', 'horizontal'"),
        (["SOLVER.STEPS", (1, 2)], "does not read that key: the learning rate"),
        (["DATALOADER.FILTER_EMPTY_ANNOTATIONS", True], "does not read"),
    ],
)
def test_train_rejects_invalid_settings_before_training(run_command, overrides, cause):
    result = run_command("train", *overrides)
    assert result.is_input_error(cause)
    assert "Starting training" not in result.err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": "gone.png"}, "gone.png"),
        ({"expression": "red " * 600}, "602 tokens"),
        ({"expression": "หมา?"}, "knows no word"),
    ],
)
def test_train_rejects_invalid_test_record_before_training(
    run_command, test_entries, tmp_path, change, cause
):
    dataset_path = write_lines(
        tmp_path / "own.jsonl", [*test_entries[:5], test_entries[5] | change]
    )
    result = run_command("train", "DATASETS.TEST", dataset_path)
    assert result.is_input_error("own.jsonl, line 6", cause)
    assert "Starting training" not in result.err


def test_config_loading_rejects_python_tags(run_command, tmp_path):
    (tmp_path / "bad.yaml").write_text(f"SEED: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    assert run_command("train", config=tmp_path / "bad.yaml").is_input_error(
        "bad.yaml", "not plain YAML"
    )
    assert not (tmp_path / "ran").exists()


def test_config_loading_rejects_base_cycle(run_command, tmp_path):
    (tmp_path / "loop.yaml").write_text("_BASE_: loop.yaml")
    assert run_command("train", config=tmp_path / "loop.yaml").is_input_error("circle")


def test_config_loading_rejects_exponential_aliases(run_command, tmp_path):
    lines = [f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40)]
    (tmp_path / "large.yaml").write_text("\n".join(["a0: &a0 [0]", *lines]))
    assert run_command("train", config=tmp_path / "large.yaml").is_input_error("aliases")


def test_train_reports_unusable_gpu(run_command, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices.shutil, "which", lambda name: f"/usr/bin/{name}")
    assert run_command("train", "MODEL.DEVICE", "cuda").is_input_error(
        "NVIDIA driver", "MODEL.DEVICE cpu"
    )


@pytest.mark.parametrize("config", ["base.yaml", "recommended.yaml"])
def test_visualizer_writes_images_to_tensorboard(config, tiny_overrides, tmp_path, monkeypatch):
    monkeypatch.setattr("hdc_venice.engine.training.hooks.VISUALIZATION_PERIOD", 2)
    train_model(
        tmp_path, tiny_overrides, "MODEL.VENICE.ENABLED", False, "DATASETS.TEST", (), config=config
    )
    assert EventAccumulator(str(tmp_path)).Reload().Tags()["images"]
