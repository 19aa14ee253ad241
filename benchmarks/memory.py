"""Memory use over long jobs, with a tiny model so that a leak is visible."""

import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Measurement, Worker, flatten_settings, get_peak_memory, run_command
from hdc_venice.data.conversion.synthetic import write_scenes
from tests import support

EXPRESSIONS_PER_SCENE = 6
NUM_VAL_SCENES = 2400  # This gives the size of gRefCOCO val.
REPORTED_PREDICTION_COUNTS = (500, 5000)  # Peak memory is reported after this many predictions.


class TinyRun(NamedTuple):
    directory: Path
    overrides: list[object]  # The config overrides that define its model.

    @property
    def weights(self) -> Path:
        return self.directory / "model_final.pth"


def _train_tiny_model(work_directory: Path, run_directory: Path) -> list[object]:
    write_scenes(work_directory / "train.jsonl", num_scenes=90, seed=0)
    bert_directory = work_directory / "bert"
    bert_directory.mkdir()
    logging.disable(logging.INFO)
    overrides = support.build_tiny_overrides(support.write_bert(bert_directory), work_directory)
    support.train_model(run_directory, overrides, *support.WITH_VENICE, "DATASETS.TEST", ())
    return overrides


@functools.cache
def get_tiny_run(work_directory: Path) -> TinyRun:
    """Train a tiny model and its Venice re-ranker on the first call, and return the cached run."""
    run_directory = work_directory / "tiny"
    with Worker() as worker:
        overrides = worker.call_function(_train_tiny_model, work_directory, run_directory)
    return TinyRun(run_directory, overrides)


def _measure_predictions(run: TinyRun, device: str) -> list[Measurement]:
    from hdc_venice import Predictor

    predictor = Predictor(run.weights, run.directory / "venice_final.pth", device)
    rng = np.random.default_rng(0)
    measurements = []
    start = time.perf_counter()
    for prediction_count in range(1, max(REPORTED_PREDICTION_COUNTS) + 1):
        height, width = rng.integers(50, 500, 2)
        image = rng.integers(0, 255, (height, width, 3), np.uint8)
        predictor(image, "red " * rng.integers(1, 30))
        if prediction_count in REPORTED_PREDICTION_COUNTS:
            seconds = time.perf_counter() - start
            name = f"{prediction_count:,} predictions"
            measurements.append(Measurement(name, [seconds], peak_bytes=get_peak_memory()))
    return measurements


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    run = get_tiny_run(work_directory)
    with Worker() as worker:
        yield from worker.call_function(_measure_predictions, run, device)
    for num_scenes in (NUM_VAL_SCENES, 10 * NUM_VAL_SCENES):
        dataset_path = work_directory / f"scenes_{num_scenes}.jsonl"
        write_scenes(dataset_path, num_scenes=num_scenes, seed=1)
        settings = {
            "DATASETS.TEST": dataset_path,
            "MODEL.DEVICE": device,
            "MODEL.HDC.TEST.BATCH": 96,
            "OUTPUT_DIR": run.directory,
        }
        usage = run_command(
            "test", "--config-file", "base.yaml", *run.overrides, *flatten_settings(settings)
        )
        name = f"test on {EXPRESSIONS_PER_SCENE * num_scenes:,} expressions"
        yield Measurement(name, [usage.seconds], peak_bytes=usage.peak_bytes)
