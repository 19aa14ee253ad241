"""A replayed CUDA graph gives the same results as eager execution.

The tests cover HDC, the Venice re-ranker, and the architecture of the packaged `starter` model,
which proposes objects and selects among them.
"""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from hdc_venice import Predictor
from hdc_venice.acceleration.cuda_graphs import CudaGraphCache
from hdc_venice.d2 import load_config
from hdc_venice.engine import pipeline
from hdc_venice.engine.training.step import HDCStep
from hdc_venice.venice import Cache, Candidates, fit
from hdc_venice.venice.gate import CLOSED_GATE
from tests.support import NO_DROPOUT, ON_GPU, WITH_VENICE, read_lines, train_model
from tests.venice.samples import TINY_RECIPE, make_candidates, make_labeled_samples


@contextlib.contextmanager
def forbid_synchronization(is_enabled):
    """If `is_enabled`, raise on any operation in the block that makes the CPU wait for the GPU."""
    if is_enabled:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if is_enabled:
            torch.cuda.set_sync_debug_mode("default")


def test_graph_cache_is_copyable_and_has_no_state_dict():
    parent = torch.nn.Sequential(CudaGraphCache(enabled=False))
    assert not copy.deepcopy(parent)[0].enabled
    assert not pickle.loads(pickle.dumps(parent)).state_dict()


@ON_GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_graph_replay_matches_eager_prediction_across_shapes_and_threads(
    trained_run_directory, dtype, device
):
    graph_predictor, eager_predictor = (
        Predictor(trained_run_directory / "model_final.pth", None, device, dtype) for _ in range(2)
    )
    eager_predictor.model.network.graphs.enabled = False
    rng = np.random.default_rng(0)
    tasks = [
        (
            rng.integers(0, 256, (40, 60, 3), np.uint8),
            ["red " * (1 + index % 3 * 9)] * (1 + index % 2),
        )
        for index in range(36)
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda task: graph_predictor(*task), tasks))
    assert len(graph_predictor.model.network.graphs.recorded) == (4 if device == "cuda" else 0)
    for task, (result, *_) in zip(tasks, results, strict=True):
        np.testing.assert_allclose(result.logits, eager_predictor(*task)[0].logits, atol=1e-4)


@ON_GPU
@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("grefcoco/cohd_swin_tiny.yaml", ()),
        ("grefcoco/recommended_swin_tiny.yaml", ("MODEL.HDC.TRAIN.ACCUMULATION", 2, *NO_DROPOUT)),
    ],
)
def test_graph_training_matches_eager_losses(tiny_overrides, tmp_path, config, overrides, device):
    losses = []
    for use_graphs in (False, True):
        settings = (
            "MODEL.DEVICE",
            device,
            "MODEL.HDC.CUDA_GRAPHS",
            use_graphs,
            "SOLVER.MAX_ITER",
            20 if device == "cuda" else 2,
        )
        float32_settings = "SOLVER.AMP.ENABLED", False, "SOLVER.BASE_LR", 1e-4
        output_directory = tmp_path / str(use_graphs)
        train_model(
            output_directory,
            tiny_overrides,
            *settings,
            *float32_settings,
            *overrides,
            config=config,
        )
        lines = read_lines((output_directory / "metrics.json").read_text())
        losses.append([(x["total_loss"], x["gradient_norm"]) for x in lines if "total_loss" in x])
    assert losses[0]
    np.testing.assert_allclose(*losses, rtol=0.01)


@ON_GPU
@pytest.mark.parametrize("use_graphs", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cuda_training_step_does_not_synchronize(
    tiny_overrides, tmp_path, monkeypatch, use_graphs, dtype, device
):
    original_step = HDCStep.run_step
    graph_counts = []

    def run_checked_step(trainer):
        with forbid_synchronization(device == "cuda" and trainer.iter > 2):
            original_step(trainer)
        graph_counts.append(len(trainer.graphs.recorded))

    monkeypatch.setattr(HDCStep, "run_step", run_checked_step)
    settings = {
        "MODEL.DEVICE": device,
        "MODEL.HDC.CUDA_GRAPHS": use_graphs,
        "MODEL.HDC.TRAIN.AMP_DTYPE": dtype,
        "MODEL.HDC.TEXT.MAX_TOKENS": 20,
        "SOLVER.IMS_PER_BATCH": 1,
        "SOLVER.MAX_ITER": 6,
        "OUTPUT_DIR": str(tmp_path),
    }
    overrides = [item for pair in settings.items() for item in pair]
    pipeline.train(
        load_config("grefcoco/recommended_swin_tiny.yaml", [*tiny_overrides, *overrides])
    )
    assert graph_counts == [0] + [int(use_graphs and device == "cuda")] * 5


@ON_GPU
def test_cuda_venice_matches_cpu_after_move_and_gate_change(device):
    venice = fit(Cache([make_labeled_samples(600)]), TINY_RECIPE, device=device)
    cpu_venice = copy.deepcopy(venice).cpu()
    for seed in range(12):
        if seed == 4:
            venice.cpu().to(device)
        # With a closed gate, Venice always keeps the default candidate.
        if seed == 8:
            venice.gate = cpu_venice.gate = CLOSED_GATE
        candidates = make_candidates(5, seed)[0]
        cuda_candidates = Candidates(**vars(candidates) | {"logits": candidates.logits.to(device)})
        assert_close(
            venice(cuda_candidates), cpu_venice(candidates), atol=2e-3, rtol=0, check_device=False
        )
    assert len(venice.graphs.recorded) == (2 if device == "cuda" else 0)


@ON_GPU
def test_graph_training_of_objects_matches_eager_losses(tiny_starter_overrides, tmp_path, device):
    losses = []
    for use_graphs in (False, True):
        settings = {
            "MODEL.DEVICE": device,
            "MODEL.HDC.CUDA_GRAPHS": use_graphs,
            "SOLVER.MAX_ITER": 20 if device == "cuda" else 2,
            "SOLVER.BASE_LR": 1e-5,
        }
        overrides = [item for pair in settings.items() for item in pair]
        directory = tmp_path / str(use_graphs)
        train_model(directory, tiny_starter_overrides, *overrides, config="starter.yaml")
        lines = read_lines((directory / "metrics.json").read_text())
        losses.append([line["total_loss"] for line in lines if "total_loss" in line])
    assert losses[0]
    np.testing.assert_allclose(*losses, rtol=0.05)


@ON_GPU
@pytest.mark.parametrize("use_amp", [False, True])
def test_cuda_trained_starter_predicts_like_cpu(
    tiny_starter_overrides, synthetic_directory, tmp_path, use_amp, device
):
    settings = "MODEL.DEVICE", device, "SOLVER.AMP.ENABLED", use_amp, *WITH_VENICE
    train_model(
        tmp_path,
        tiny_starter_overrides,
        *settings,
        "MODEL.HDC.TRAIN.EPOCHS",
        0.0,
        config="starter.yaml",
    )
    weight_paths = tmp_path / "model_final.pth", tmp_path / "venice_final.pth"
    gpu_predictions, cpu_predictions = (
        Predictor(*weight_paths, predictor_device)(
            synthetic_directory / "test/0.png", ["the red circle", "all squares"]
        )
        for predictor_device in (device, "cpu")
    )
    for actual, expected in zip(gpu_predictions, cpu_predictions, strict=True):
        assert actual.no_target_prob == pytest.approx(expected.no_target_prob, abs=0.02)
        assert np.mean((actual.logits > 0) == (expected.logits > 0)) > 0.98
