"""Distributed, stopped and killed runs, in real processes. HDC_VENICE_KILLS sets the kill count."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from tests.support import (
    ALLOW_TRAINING_ON_TEST_IMAGES,
    NO_DROPOUT,
    ROOT,
    WITH_VENICE,
    find_free_port,
    read_weights,
    train_model,
)

pytestmark = pytest.mark.slow

# One step, after which the optimizer's first moments are proportional to the gradients.
COMPARISON_OVERRIDES = [
    *NO_DROPOUT,
    "SOLVER.MAX_ITER",
    1,
    "SOLVER.BASE_LR",
    0,
    "MODEL.HDC.TEST.BATCH",
    5,
    *WITH_VENICE,
]
# The config that HDC's authors released as CoHD. Its class weights make the loss of a batch differ
# from the plain mean over its micro-batches, which sharding must account for.
COHD_CONFIG = "grefcoco/cohd_swin_tiny.yaml"


@pytest.fixture
def start_training(tiny_overrides):
    started_processes = []

    def start_process(
        directory,
        *overrides,
        flags=(),
        launcher=(),
        config="base.yaml",
        base_overrides=tiny_overrides,
    ):
        command = [
            sys.executable,
            *launcher,
            ROOT / "tools/train_net.py",
            "--config-file",
            config,
            *flags,
            *base_overrides,
            "OUTPUT_DIR",
            directory,
            *overrides,
        ]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        started_processes.append(
            subprocess.Popen(
                map(str, command),
                start_new_session=True,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
                **pipes,
            )
        )
        return started_processes[-1]

    yield start_process
    for process in started_processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.stderr.close()
        process.wait()


def wait_for_exit(process, status=0):
    stderr = process.communicate(timeout=200)[1]
    assert process.returncode == status, stderr
    return stderr


def wait_for_file(directory, pattern, process):
    deadline = time.monotonic() + 120
    while not any(directory.glob(pattern)):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


class RunResults(NamedTuple):
    gradients: torch.Tensor
    metrics: dict
    counts: dict


def read_results(run_directory):
    moments = torch.load(run_directory / "model_0000000.pth")["trainer"]["moments"]
    return RunResults(
        gradients=torch.cat([state["exp_avg"].flatten() for state in moments.values()]),
        metrics=read_metrics(run_directory),
        counts=read_counts(run_directory),
    )


def read_metrics(run_directory):
    return json.loads((run_directory / "inference/test/metrics.json").read_text())


def read_counts(run_directory):
    """Return each test sample's predicted object counts, by sample id.

    Unlike a tiny model's masks, they differ between samples, so they reveal mismatched ids.
    """
    lines = (run_directory / "inference/test/predictions.jsonl").read_text().splitlines()
    return {line["id"]: line["counts"] for line in map(json.loads, lines)}


@pytest.fixture(scope="module")
def single_process_results(tiny_overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_process")
    train_model(directory, tiny_overrides, *COMPARISON_OVERRIDES, config=COHD_CONFIG)
    return read_results(directory)


@pytest.mark.parametrize("launch_mode", ["processes", "machines", "torchrun", "accumulation"])
def test_batch_sharding_preserves_gradients_and_metrics(
    launch_mode, single_process_results, start_training, tmp_path
):
    url_flags = "--dist-url", f"tcp://127.0.0.1:{find_free_port()}"
    options_by_mode = {
        "processes": [{"flags": ["--num-gpus", 2]}],
        "machines": [
            {"flags": ["--num-machines", 2, "--machine-rank", rank, *url_flags]} for rank in (0, 1)
        ],
        "torchrun": [
            {
                "launcher": [
                    "-m",
                    "torch.distributed.run",
                    "--nproc-per-node",
                    2,
                    "--master-addr",
                    "127.0.0.1",
                    "--master-port",
                    find_free_port(),
                ]
            }
        ],
        "accumulation": [{}],
    }
    accumulation_overrides = (
        "MODEL.HDC.TRAIN.ACCUMULATION",
        2 if launch_mode in ("accumulation", "processes") else 1,
    )
    for process in [
        start_training(
            tmp_path, *COMPARISON_OVERRIDES, *accumulation_overrides, config=COHD_CONFIG, **options
        )
        for options in options_by_mode[launch_mode]
    ]:
        wait_for_exit(process)
    actual = read_results(tmp_path)
    expected = single_process_results
    assert (actual.gradients - expected.gradients).norm() < 1e-4 * expected.gradients.norm()
    assert_close(actual.counts, expected.counts, atol=1e-5, rtol=0)
    # ["venice"]["default"] has the metrics of the model's own masks, before Venice re-ranks them.
    for key in ("samples", "gIoU", "cIoU", "N-acc", "T-acc", "C-acc"):
        assert actual.metrics["venice"]["default"][key] == pytest.approx(
            expected.metrics["venice"]["default"][key], abs=0.01
        )
    prediction_lines = (tmp_path / "inference/test/predictions.jsonl").read_text().splitlines()
    assert len(prediction_lines) == actual.metrics["samples"]


def test_evaluation_finishes_when_a_rank_has_no_samples(
    trained_run_directory, start_training, tmp_path
):
    wait_for_exit(
        start_training(
            tmp_path,
            "MODEL.WEIGHTS",
            trained_run_directory / "model_final.pth",
            "MODEL.HDC.TEST.BATCH",
            99,
            flags=["--eval-only", "--num-gpus", 2],
        )
    )
    actual = read_metrics(tmp_path)
    expected = read_metrics(trained_run_directory)
    assert actual["gIoU"] == pytest.approx(expected["venice"]["default"]["gIoU"], abs=0.01)
    assert_close(read_counts(tmp_path), read_counts(trained_run_directory), atol=1e-5, rtol=0)


def test_input_error_is_reported_once_for_all_ranks(start_training, tmp_path):
    stderr = wait_for_exit(
        start_training(tmp_path, "DATASETS.TEST", "gone.jsonl", flags=["--num-gpus", 2]), status=2
    )
    assert stderr.count("gone.jsonl") == 1
    assert "Traceback" not in stderr


def test_killed_rank_ends_job_with_error_message(start_training, tmp_path):
    psutil = pytest.importorskip("psutil")
    job = start_training(
        tmp_path, "SOLVER.MAX_ITER", 9999, "SOLVER.CHECKPOINT_PERIOD", 3, flags=["--num-gpus", 2]
    )
    wait_for_file(tmp_path, "model_0*", job)
    psutil.Process(job.pid).children()[-1].kill()
    assert "error: " in wait_for_exit(job, status=2)


@pytest.mark.parametrize(("num_processes", "send_signal"), [(1, os.killpg), (2, os.kill)])
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_stop_signal_saves_checkpoint_and_exits(
    start_training, tmp_path, num_processes, send_signal, signal_number
):
    job = start_training(
        tmp_path,
        "SOLVER.MAX_ITER",
        2000,
        "DATALOADER.NUM_WORKERS",
        1,
        flags=["--num-gpus", num_processes],
    )
    while "Starting training" not in job.stderr.readline():
        assert job.poll() is None
    send_signal(job.pid, signal_number)
    stderr = wait_for_exit(job, status=128 + signal_number)
    (checkpoint_path,) = tmp_path.glob("*.pth")
    assert f"Stopped after step {torch.load(checkpoint_path)['iteration'] + 1}" in stderr


@pytest.mark.parametrize("stage_pattern", ["venice/*/cache.json", "inference/train/.predictions*"])
def test_sigterm_stops_caching_and_testing_without_traceback(
    start_training, synthetic_directory, tmp_path, stage_pattern
):
    slow_overrides = (
        "MODEL.HDC.TEST.BATCH",
        1,
        "DATALOADER.NUM_WORKERS",
        1,
        "MODEL.HDC.IMAGE_SIZE",
        128,
    )
    test_overrides = (
        *ALLOW_TRAINING_ON_TEST_IMAGES,
        "DATASETS.TEST",
        synthetic_directory / "train.jsonl",
    )
    job = start_training(
        tmp_path, *slow_overrides, *(WITH_VENICE if "venice" in stage_pattern else test_overrides)
    )
    wait_for_file(tmp_path, stage_pattern, job)
    os.killpg(job.pid, signal.SIGTERM)
    stderr = wait_for_exit(job, status=143)
    assert "Stopped." in stderr
    assert "Traceback" not in stderr


def test_unclosed_loader_does_not_block_exit(synthetic_directory):
    code = f"""
import multiprocessing, time
from hdc_venice.d2 import load_config
from hdc_venice.engine.data.loader import BatchDataset, SelectedRecords
from hdc_venice.engine.data.splits import load_validated_datasets
records = SelectedRecords(load_validated_datasets([{str(synthetic_directory / "test.jsonl")!r}]))
batches = BatchDataset(load_config("base.yaml"), records).load([[0]] * 99)
next(batches), next(batches)
multiprocessing.active_children()[0].kill()
time.sleep(1)
"""
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=90
    )
    assert "killed by signal" in process.stderr


def test_early_stopping_ends_a_two_process_run(start_training, tiny_starter_overrides, tmp_path):
    overrides = ["MODEL.HDC.TRAIN.VALIDATION", 0.1, "MODEL.HDC.TRAIN.PATIENCE", 1]
    overrides += ["SOLVER.BASE_LR", 0, "TEST.EVAL_PERIOD", 2, "SOLVER.MAX_ITER", 50]
    wait_for_exit(
        start_training(
            tmp_path,
            *overrides,
            config="starter.yaml",
            flags=["--num-gpus", 2],
            base_overrides=tiny_starter_overrides,
        )
    )
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000003.pth"


def test_killed_run_resumes_to_identical_files(start_training, tmp_path):
    overrides = (
        *WITH_VENICE,
        "MODEL.VENICE.HOLDOUT",
        0.8,
        "SOLVER.MAX_ITER",
        12,
        "SOLVER.CHECKPOINT_PERIOD",
        2,
    )
    reference_directory = tmp_path / "reference"
    wait_for_exit(start_training(reference_directory, *overrides))
    # For each stage: a file that shows that it has started, and the maximum seconds until the kill.
    kill_points = [
        ("*model_0000003*", 0),
        ("venice/*/cache.json", 0.3),
        ("venice/*/fit*/model*", 0.5),
        ("model_0*", 0.3),
    ]
    rng = random.Random(0)
    for kill_index in range(int(os.environ.get("HDC_VENICE_KILLS", 3))):
        pattern, max_delay = kill_points[kill_index % len(kill_points)]
        directory = tmp_path / str(kill_index)
        job = start_training(directory, *overrides)
        wait_for_file(directory, pattern, job)
        time.sleep(rng.uniform(0, max_delay))
        os.killpg(job.pid, signal.SIGKILL)
        wait_for_exit(job, -signal.SIGKILL)
        wait_for_exit(start_training(directory, *overrides, flags=["--resume"]))
        for name in ("model_final.pth", "venice_final.pth"):
            assert_close(
                read_weights(directory / name),
                read_weights(reference_directory / name),
                atol=0,
                rtol=0,
            )
        for name in ("metrics.json", "predictions.jsonl"):
            assert (directory / "inference/test" / name).read_bytes() == (
                reference_directory / "inference/test" / name
            ).read_bytes()
