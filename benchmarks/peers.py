"""The speed of `Predictor`'s default model, with its real weights, against its peers.

The peers are the models that a user could choose instead: CLIPSeg, Grounding DINO with SAM 2, and
SAM 3.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import peer_models
from benchmarks.harness import (
    Job,
    Measurement,
    ProcessUsage,
    Worker,
    run_command,
    run_python,
    time_interleaved,
)
from benchmarks.starters import IMAGE_PATH, cycle_images
from hdc_venice.devices import DTYPES, has_fast_bfloat16
from hdc_venice.hdc.open_vocabulary.lexicon import CATEGORY_BY_NOUN

EXPRESSION = "the cat on the left"
NUM_ROUNDS = 7
NUM_SLOW_ROUNDS = 3  # For the peers that take most of a minute on a CPU.
SLOW_PEERS = {
    "Grounding DINO with SAM 2": peer_models.build_grounded_sam_job,
    "SAM 3": peer_models.build_sam3_job,
}

_text_encoder_calls: list[None] = []  # In a worker, one item for each call of a text encoder.


def _build_prediction_job(
    device: str,
    dtype_name: str = "float32",
    *,
    weights: str = "hdc-open",
    expression_count: int = 1,
    is_new_image: bool = True,
    is_new_expression: bool = True,
) -> Job:
    from hdc_venice import Predictor, reuse_freed_memory

    reuse_freed_memory()
    predictor = Predictor(weights, device=device, dtype=DTYPES[dtype_name])
    network = predictor.model.open_network
    for text_encoder in (network.encoder.text_model, network.base.network.text):
        text_encoder.register_forward_hook(lambda *_: _text_encoder_calls.append(None))
    images = cycle_images(is_new_image)
    expressions = [EXPRESSION, *(f"the {x}" for x in CATEGORY_BY_NOUN)][:expression_count]

    def predict_masks() -> object:
        if is_new_expression:
            network.text_cache.clear()
            network.encoder.text_cache.clear()
        return predictor(next(images), expressions)

    return predict_masks


def _count_text_encoder_calls() -> int:
    return len(_text_encoder_calls)


def _compare_workers(
    name: str, worker: Worker, reference_worker: Worker, num_rounds: int = NUM_ROUNDS
) -> Measurement:
    timings = time_interleaved(worker.time_job, reference_worker.time_job, num_rounds=num_rounds)
    return Measurement(name, *timings, worker.get_peak_memory())


def _compare_with_clipseg(float32_worker: Worker, device: str) -> Iterator[Measurement]:
    dtype_names = ["bfloat16"] if has_fast_bfloat16(torch.device(device)) else []
    if device == "cpu":
        dtype_names.append("int8")
    with Worker() as peer_worker:
        peer_worker.set_job(peer_models.build_clipseg_job, device)
        yield _compare_workers("a new image, against CLIPSeg", float32_worker, peer_worker)
        for dtype_name in dtype_names:
            with Worker() as worker:
                worker.set_job(_build_prediction_job, device, dtype_name)
                name = f"a new image in {dtype_name}, against CLIPSeg"
                yield _compare_workers(name, worker, peer_worker)


def _compare_cached_work(new_image_worker: Worker, device: str) -> Iterator[Measurement]:
    with Worker() as worker:
        worker.set_job(_build_prediction_job, device, is_new_image=False)
        name = "a further expression, against a new image"
        yield _compare_workers(name, worker, new_image_worker)
    with Worker() as worker:
        worker.set_job(_build_prediction_job, device, is_new_expression=False)
        warmup_call_count = worker.call_function(_count_text_encoder_calls)
        measurement = _compare_workers("", worker, new_image_worker)
        call_count = worker.call_function(_count_text_encoder_calls) - warmup_call_count
        name = f"a repeated expression ({call_count} text encoder calls), against a new one"
        yield measurement._replace(name=name)


def _compare_larger_jobs(reference_worker: Worker, device: str) -> Iterator[Measurement]:
    cases: dict[str, dict[str, Any]] = {
        "10 expressions, against one": {"expression_count": 10},
        "hdc-open-sam, against hdc-open": {"weights": "hdc-open-sam"},
    }
    for name, options in cases.items():
        with Worker() as worker:
            worker.set_job(_build_prediction_job, device, **options)
            yield _compare_workers(name, worker, reference_worker, NUM_SLOW_ROUNDS)


def _compare_startup(work_directory: Path, device: str) -> Measurement:
    usages: list[ProcessUsage] = []

    def time_predict() -> float:
        # Each run gets a new output directory, because `predict` resumes in an existing one.
        output_directory = work_directory / f"peers_{len(usages)}"
        arguments = ["--device", device, "--output", output_directory, IMAGE_PATH, EXPRESSION]
        usages.append(run_command("predict", *arguments))
        return usages[-1].seconds

    timings = time_interleaved(
        time_predict, lambda: run_python("-c", "import torch").seconds, num_rounds=NUM_SLOW_ROUNDS
    )
    peak_bytes = max(usage.peak_bytes for usage in usages)
    return Measurement("predict's first mask, against import torch", *timings, peak_bytes)


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    """Time the default model against each peer.

    Each new image also has a new expression, as the peers encode both at every call.
    """
    with Worker() as worker:
        worker.set_job(_build_prediction_job, device)
        yield from _compare_with_clipseg(worker, device)
        yield from _compare_cached_work(worker, device)
        yield from _compare_larger_jobs(worker, device)
        yield _compare_startup(work_directory, device)
        for peer_name, build_job in SLOW_PEERS.items():
            with Worker() as peer_worker:
                peer_worker.set_job(build_job, device)
                name = f"a new image, against {peer_name}"
                yield _compare_workers(name, worker, peer_worker, NUM_SLOW_ROUNDS)
