"""The speed of the pretrained models `starter` and `starter-sam`.

`starter-sam` outlines the objects with SAM 2. The encoders come from the Hugging Face hub. One case
adds Venice, the mask re-ranker.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from benchmarks.baseline import build_baseline_job
from benchmarks.harness import Job, Measurement, Worker, run_command, run_python, time_interleaved
from hdc_venice.data.images import read_image
from hdc_venice.deploy.examples import EXAMPLE_DIRECTORY

IMAGE_PATH = EXAMPLE_DIRECTORY / "cats.jpg"
EXPRESSION = "the black and white cat on the left side"


def cycle_images(is_new_image: bool) -> Iterator[Image.Image]:
    """Alternate an image and its mirror image, as a predictor caches the last one's features.

    Both have a target, without which SAM would not run.
    """
    image = read_image(IMAGE_PATH).resize((640, 480))
    return itertools.cycle([image, ImageOps.mirror(image)] if is_new_image else [image])


def _build_prediction_job(
    *, weights: str = "starter", reuse_image: bool = False, **predictor_options: Any
) -> Job:
    from hdc_venice import Predictor, reuse_freed_memory

    reuse_freed_memory()
    predictor = Predictor(weights, **predictor_options)
    images = cycle_images(is_new_image=not reuse_image)
    return lambda: predictor(next(images), EXPRESSION)


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    cases: dict[str, dict[str, Any]] = {
        "starter, a new image": {},
        "starter, a further expression": {"reuse_image": True},
        "starter-sam, a new image": {"weights": "starter-sam"},
        "starter-sam, a further expression": {"weights": "starter-sam", "reuse_image": True},
    }
    if device == "cpu":
        cases["starter, a new image, int8"] = {"dtype": torch.int8}
    with Worker() as baseline_worker:
        baseline_worker.set_job(build_baseline_job, device)
        for name, options in cases.items():
            with Worker() as worker:
                worker.set_job(_build_prediction_job, device=device, **options)
                timings = time_interleaved(worker.time_job, baseline_worker.time_job, num_rounds=5)
                yield Measurement(name, *timings, worker.get_peak_memory())

    with Worker() as venice_worker, Worker() as plain_worker:
        venice_worker.set_job(_build_prediction_job, device=device, venice="starter")
        plain_worker.set_job(_build_prediction_job, device=device)
        timings = time_interleaved(venice_worker.time_job, plain_worker.time_job, num_rounds=9)
        yield Measurement("a new image with Venice, against none", *timings)

    output_directories = (work_directory / f"first_{index}" for index in itertools.count())
    command = ["predict", "--weights", "starter", "--device", device, IMAGE_PATH, EXPRESSION]
    predict_seconds, torch_seconds, transformers_seconds = time_interleaved(
        lambda: run_command(*command, "--output", next(output_directories)).seconds,
        lambda: run_python("-c", "import torch").seconds,
        lambda: run_python("-c", "from transformers import BertModel, Dinov2Model").seconds,
        num_rounds=3,
    )
    yield Measurement("predict's first mask, against import torch", predict_seconds, torch_seconds)
    yield Measurement(
        "the same against importing the encoders' classes", predict_seconds, transformers_seconds
    )
