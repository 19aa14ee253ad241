"""The time of each feature's Python API against its command, on a small and a large input.

The features include caching candidate masks and fitting Venice, the re-ranker that selects one.
"""

import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.data import VAL_DATASET, write_annotations
from benchmarks.harness import Job, Measurement, Worker, run_command, time_interleaved
from benchmarks.memory import get_tiny_run
from benchmarks.venice import write_random_cache
from hdc_venice.data import load_dataset, masks
from hdc_venice.data.conversion.synthetic import write_scenes
from hdc_venice.data.record import ValidationReport
from hdc_venice.data.survey import validate_dataset
from hdc_venice.metrics import RlePrediction, Scorer
from hdc_venice.metrics.predictions import format_prediction_line, score_predictions
from hdc_venice.venice import Cache, fit

CACHE_BATCH_SIZE = 8  # The default of `venice cache --batch`.


def _check_dataset() -> None:
    validate_dataset(load_dataset(VAL_DATASET), ValidationReport())


def _cache_candidates(weights: Path, dataset: Path, output_directory: Path, device: str) -> None:
    from hdc_venice.engine import pipeline

    pipeline.cache_candidates(
        str(weights), str(dataset), output_directory, CACHE_BATCH_SIZE, torch.device(device)
    )


def _fit_venice(cache_directory: Path, output_path: Path, device: str) -> None:
    fit(Cache.open(cache_directory), device=device).save(output_path)


def _time_once(job: Job) -> float:
    logging.disable(logging.WARNING)
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _write_perfect_predictions(path: Path) -> int:
    """Write the ground truth as predictions, and return the number of samples."""
    dataset = load_dataset(VAL_DATASET)
    scorer = Scorer(dataset)
    lines = []
    for record in dataset:
        mask = masks.resize_rle(scorer.draw_target_mask(record), (480, 640))
        lines.append(format_prediction_line(record, RlePrediction(mask, False, None)))
    path.write_bytes(b"".join(lines))
    return len(dataset)


def _compare_interfaces(
    name: str, output_directory: Path, job: Job, command: Sequence[object], *, warm_up: bool = False
) -> Measurement:
    """Time `job` in a process that has finished its imports, against a new process for `command`.

    Args:
        output_directory: removed before each run.
        warm_up: whether to run `job` once first, because it has lazy imports.
    """
    with Worker() as worker:

        def time_api() -> float:
            shutil.rmtree(output_directory, ignore_errors=True)
            return worker.call_function(_time_once, job)

        def time_command() -> float:
            shutil.rmtree(output_directory, ignore_errors=True)
            return run_command(*command).seconds

        if warm_up:
            time_api()
        api_seconds, command_seconds = time_interleaved(time_api, time_command, num_rounds=2)
        return Measurement(name, api_seconds, command_seconds, worker.get_peak_memory())


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    output_directory = work_directory / "output"
    predictions_path = work_directory / "predictions.jsonl"
    for scale in (0.1, 1):
        root = work_directory / f"interfaces_{scale}"
        write_annotations(root, scale)
        os.environ["DETECTRON2_DATASETS"] = str(root)
        with Worker() as worker:
            num_samples = worker.call_function(_write_perfect_predictions, predictions_path)
        yield _compare_interfaces(
            f"load and check {num_samples:,} samples",
            output_directory,
            _check_dataset,
            ["data", "check", VAL_DATASET],
        )
        yield _compare_interfaces(
            f"score {num_samples:,} samples",
            output_directory,
            partial(score_predictions, VAL_DATASET, predictions_path),
            ["score", "--dataset", VAL_DATASET, "--predictions", predictions_path],
        )
    weights = get_tiny_run(work_directory).weights
    for num_scenes in (50, 500):
        dataset_path = work_directory / f"cached_{num_scenes}.jsonl"
        write_scenes(dataset_path, num_scenes=num_scenes, seed=2)
        command = ["venice", "cache", "--weights", weights, "--dataset", dataset_path]
        yield _compare_interfaces(
            f"cache {len(load_dataset(dataset_path)):,} samples of a tiny HDC",
            output_directory,
            partial(_cache_candidates, weights, dataset_path, output_directory, device),
            [*command, "--device", device, "--output", output_directory],
            warm_up=True,
        )
    venice_path = output_directory / "venice.pth"
    for num_samples in (1000, 10_000):
        cache_directory = work_directory / f"fitted_{num_samples}"
        with Worker() as worker:
            worker.call_function(write_random_cache, cache_directory, num_samples)
        yield _compare_interfaces(
            f"fit on {num_samples:,} samples",
            output_directory,
            partial(_fit_venice, cache_directory, venice_path, device),
            ["venice", "fit", cache_directory, "--device", device, "--output", venice_path],
        )
