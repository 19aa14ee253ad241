"""The speedup from CUDA graphs and batched encoding for the packaged `starter` model.

That model proposes objects and then selects among them. Its encoders have random weights here.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import Job, Measurement, Worker, select_size, time_interleaved
from benchmarks.model import NUM_IMAGES, prepare_model_and_data
from benchmarks.training import TrainingCase, run_training
from tests.golden.golden_inputs import make_image

CONFIG_FILE = "starter.yaml"
TRAINING_BATCH_SIZE = 80
OVERRIDES = select_size(
    [], smoke_test=["MODEL.HDC.IMAGE_SIZE", 96, "MODEL.HDC.TRAIN.SENTENCES_PER_IMAGE", 2]
)


def _write_model(path: Path) -> None:
    from hdc_venice.d2 import save_model
    from tests.generated_models import build_generated_starter

    save_model(build_generated_starter(), path)


def _load_model(weights: Path) -> torch.nn.Module:
    from hdc_venice.d2 import HDC, load_config
    from hdc_venice.hdc.checkpoint.loading import build_and_load
    from hdc_venice.hdc.checkpoint.model_file import ModelFile

    file = ModelFile.read(weights)
    return build_and_load(lambda: HDC(load_config(CONFIG_FILE, OVERRIDES), stored=file), file)


def _build_prediction_job(weights: Path, device: str, *, is_optimized: bool) -> Job:
    from hdc_venice import Predictor

    predictor = Predictor(_load_model(weights), device=device)
    predictor.model.network.graphs.enabled &= is_optimized
    images = itertools.cycle([make_image(seed, 480, 640) for seed in range(2)])
    return lambda: predictor(next(images), "the cat on the left")


def _build_encoding_job(weights: Path, device: str, *, is_optimized: bool) -> Job:
    from hdc_venice.engine.data import frozen_features

    if not is_optimized:
        frozen_features.IMAGE_BATCH_SIZES[device] = 1
    model = _load_model(weights).to(device)
    num_images = min(NUM_IMAGES, frozen_features.IMAGES_PER_SHARD)
    paths = [str(weights.with_name(f"{index}.jpg")) for index in range(num_images)]
    return torch.no_grad()(lambda: frozen_features._encode_images(model, paths))


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    prepare_model_and_data(work_directory)
    weights = work_directory / "generated_starter.pth"
    with Worker() as worker, Worker() as reference_worker:
        worker.call_function(_write_model, weights)
        for name, build_job in (
            ("a prediction, against no CUDA graph", _build_prediction_job),
            ("encoding a shard of images, against one at a time", _build_encoding_job),
        ):
            worker.set_job(build_job, weights, device, is_optimized=True)
            reference_worker.set_job(build_job, weights, device, is_optimized=False)
            timings = time_interleaved(worker.time_job, reference_worker.time_job, num_rounds=3)
            yield Measurement(name, *timings)

    usages = []
    for uses_graphs in (True, False):
        settings = {"MODEL.WEIGHTS": weights, "MODEL.HDC.CUDA_GRAPHS": uses_graphs}
        case = TrainingCase("pipeline.train", TRAINING_BATCH_SIZE, "float32", settings)
        usages.append(run_training(case, work_directory, device, CONFIG_FILE, OVERRIDES))
    usage, reference_usage = usages
    name = f"a training step at batch {TRAINING_BATCH_SIZE}, against no CUDA graph"
    yield Measurement(name, usage.step_seconds, reference_usage.step_seconds, usage.peak_bytes)
