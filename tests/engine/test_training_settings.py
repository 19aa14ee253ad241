"""Settings that must take effect, or be refused before the first step."""

import shutil
import signal

import pytest
import torch
from torch.testing import assert_close

from hdc_venice import InputError
from hdc_venice.d2 import load_config, load_model
from hdc_venice.engine import Trainer
from hdc_venice.engine.training import hooks
from hdc_venice.utils.signals import StopRequested
from tests.support import read_weights, train_model, write_lines

VENICE_ENABLED = "MODEL.VENICE.ENABLED", True  # Fit the Venice re-ranker after training.


@pytest.fixture
def crowded_overrides(synthetic_directory, tmp_path):
    """Overrides for a dataset whose second sample has 7 targets."""
    targets = [{"bbox": [4 * index, 0, 3, 3]} for index in range(7)]
    image = str(synthetic_directory / "train/0.png")
    records = [{"image": image, "expression": "all", "targets": x} for x in (targets[:1], targets)]
    return "DATASETS.TRAIN", str(write_lines(tmp_path / "crowded.jsonl", records))


def test_train_refuses_more_targets_than_instances(tiny_overrides, crowded_overrides, tmp_path):
    with pytest.raises(InputError, match=r"crowded.jsonl.*7 targets.*Set MODEL.HDC.INSTANCES 7"):
        train_model(tmp_path / "run", tiny_overrides, *crowded_overrides, "MODEL.HDC.INSTANCES", 6)


def test_train_increases_the_object_query_count_to_the_target_count(
    tiny_starter_overrides, crowded_overrides, tmp_path
):
    for step_count in (1, 2):  # The second run resumes the first.
        overrides = *crowded_overrides, "MODEL.HDC.OBJECTS", 6, "SOLVER.MAX_ITER", step_count
        train_model(
            tmp_path / "run", tiny_starter_overrides, *overrides, config="starter.yaml", resume=True
        )
        assert load_model(tmp_path / "run/model_final.pth").cfg.MODEL.HDC.OBJECTS == 7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["MODEL.HDC.TRAIN.EXCLUDE_TEST_IMAGES", "0"], "must be True, False or None, not 0"),
        ([*VENICE_ENABLED, "MODEL.VENICE.ADAPTER", "hcd"], "ADAPTER must be 'hdc'"),
        ([*VENICE_ENABLED, "MODEL.VENICE.ADAPTER", "deris"], "ADAPTER must be 'hdc'"),
        ([*VENICE_ENABLED, "MODEL.VENICE.TAP", "netwrk"], "TAP must be"),
        ([*VENICE_ENABLED, "MODEL.VENICE.POSTPROCESSOR", "Venise"], "Did you mean Venice"),
        (["MODEL.DEVICE", "cuda", "MODEL.HDC.TEST.DTYPE", "int8"], "TEST.DTYPE: int8 runs only"),
    ],
)
def test_train_refuses_invalid_setting_before_training(
    overrides, message, tiny_overrides, tmp_path
):
    with pytest.raises(InputError, match=message):
        train_model(tmp_path, tiny_overrides, *overrides)
    assert not list(tmp_path.glob("*.pth"))


def test_train_refuses_cuda_build_without_usable_gpu(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    result = cli("train", "--config-file", "demo.yaml", "OUTPUT_DIR", tmp_path)
    assert result.is_input_error("CUDA 13.0", "MODEL.DEVICE cpu")


@pytest.mark.parametrize("step_count", [1, 4, 8, 25, 100])
def test_finetune_schedule_reaches_base_learning_rate(step_count):
    cfg = load_config("finetune.yaml", ["SOLVER.MAX_ITER", step_count])
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = Trainer.build_lr_scheduler(cfg, optimizer)
    learning_rates = []
    for _ in range(step_count):
        learning_rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert max(learning_rates) > 0.9


@pytest.mark.parametrize("killed_validation", [1, 2])
def test_resume_is_exact_after_kill_in_validation(
    killed_validation, tiny_overrides, tmp_path, monkeypatch
):
    overrides = "MODEL.HDC.TRAIN.VALIDATION", 0.02, "TEST.EVAL_PERIOD", 2
    train_model(tmp_path / "expected", tiny_overrides, *overrides)
    evaluate_dataset = hooks.evaluate_dataset
    calls = []

    def evaluate_until_killed(*arguments):
        calls.append(arguments)
        if len(calls) == killed_validation:
            signal.raise_signal(signal.SIGTERM)
            raise StopRequested("Simulates the SIGKILL that follows.")
        return evaluate_dataset(*arguments)

    monkeypatch.setattr(hooks, "evaluate_dataset", evaluate_until_killed)
    with pytest.raises(StopRequested):
        train_model(tmp_path / "actual", tiny_overrides, *overrides)
    assert (tmp_path / f"actual/model_{2 * killed_validation - 1:07}.pth").exists()
    train_model(tmp_path / "actual", tiny_overrides, *overrides, resume=True)
    assert len(calls) == 3  # Two validations, of which one ran twice.
    for name in ("model_0000003.pth", "model_final.pth"):
        actual, expected = (read_weights(tmp_path / run / name) for run in ("actual", "expected"))
        assert_close(actual, expected, atol=0, rtol=0)
