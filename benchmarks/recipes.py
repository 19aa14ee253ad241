"""The time of one prediction with each recipe's full-size model, with random weights.

A recipe is a packaged training config. The recommended ones are timed with the Venice re-ranker.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Job, Measurement, Worker, time_interleaved
from benchmarks.model import EXPRESSIONS, prepare_model_and_data
from tests.golden.golden_inputs import make_image

LONGEST_EXPRESSION = EXPRESSIONS[-1]


def _build_prediction_job(
    released_weights: Path, config_file: str, device: str, *, with_venice: bool
) -> Job:
    from hdc_venice import Predictor, reuse_freed_memory
    from hdc_venice.d2 import HDC, Tap, load_config, save_model
    from hdc_venice.hdc.checkpoint.model_file import ModelFile
    from hdc_venice.venice import Recipe, Venice
    from hdc_venice.venice.features import compute_features
    from hdc_venice.venice.model import Host

    reuse_freed_memory()
    weights = released_weights.with_name(f"{config_file}.hdc.pth")
    # `released_weights`, a model with the HDC authors' architecture, supplies the tokenizer and the
    # sizes of the text encoder.
    save_model(HDC(load_config(config_file), stored=ModelFile.read(released_weights)), weights)
    predictor = Predictor(weights, device=device)
    # Alternate two images, because a predictor caches the features of the last one.
    images = itertools.cycle([make_image(seed, 480, 640) for seed in range(2)])
    if with_venice:
        with Tap(predictor.model, load_config()) as tap:
            predictor(next(images), LONGEST_EXPRESSION)
            host = Host.from_features(compute_features(tap.take()))
        venice_path = released_weights.with_name(f"{config_file}.venice.pth")
        Venice(Recipe(), host).save(venice_path)
        predictor = Predictor(weights, venice_path, device)
    return lambda: predictor(next(images), LONGEST_EXPRESSION)


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    weights = prepare_model_and_data(work_directory)
    with Worker() as paper_worker, Worker() as recommended_worker, Worker() as fast_worker:
        for worker, config_file, with_venice in (
            (paper_worker, "paper.yaml", False),
            (recommended_worker, "recommended.yaml", True),
            (fast_worker, "recommended_fast.yaml", True),
        ):
            worker.set_job(
                _build_prediction_job, weights, config_file, device, with_venice=with_venice
            )
        paper_seconds, recommended_seconds, fast_seconds = time_interleaved(
            paper_worker.time_job, recommended_worker.time_job, fast_worker.time_job, num_rounds=9
        )
        yield Measurement(
            "recommended with Venice, against the paper's",
            recommended_seconds,
            paper_seconds,
            recommended_worker.get_peak_memory(),
        )
        yield Measurement(
            "fast against recommended, both with Venice",
            fast_seconds,
            recommended_seconds,
            fast_worker.get_peak_memory(),
        )
