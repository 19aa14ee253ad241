"""The speed of the HDC authors' Swin-T architecture, against `benchmarks.baseline`.

The weights are generated. The gates that feed language back into the backbone are zero, so the
backbone runs once per image and not once per expression.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from benchmarks.baseline import build_baseline_job
from benchmarks.harness import (
    IS_SMOKE_TEST,
    Job,
    Measurement,
    ProcessUsage,
    Worker,
    flatten_settings,
    run_command,
    run_python,
    select_size,
    time_interleaved,
)
from hdc_venice.devices import has_fast_bfloat16
from tests.golden.golden_inputs import make_image
from tests.support import (
    build_tiny_overrides,
    convert_generated_checkpoint,
    write_bert,
    write_lines,
)

CONFIG_FILE = "grefcoco/cohd_swin_tiny.yaml"
NUM_IMAGES = select_size(100, smoke_test=6)
# Ten expressions, of 4 to 13 words from the generated vocabulary.
WORDS = select_size([f"w{2000 + index}" for index in range(22)], smoke_test=["red"] * 22)
EXPRESSIONS = [" ".join(WORDS[index : 4 + 2 * index]) for index in range(10)]
TYPICAL_EXPRESSION = EXPRESSIONS[3]
LARGE_IMAGE_SIZE = select_size((3000, 4000), smoke_test=(30, 40))


class InferenceCase(NamedTuple):
    name: str
    num_expressions: int = 1
    dtype: torch.dtype = torch.float32
    image_size: tuple[int, int] = (480, 640)


DEFAULT_CASE = InferenceCase("Predictor, one expression")


@functools.cache
def prepare_model_and_data(work_directory: Path) -> Path:
    """Write the model, images and datasets on the first call, and return the model's path.

    `N.jsonl` has all `EXPRESSIONS` for N images. `distinct.jsonl` has one expression per image.
    """
    target = {"segmentation": [[50, 50, 250, 50, 250, 250, 50, 250]], "category": "0"}
    entries = []
    for index in range(NUM_IMAGES):
        # All images differ, because a batch runs the backbone only once for equal images.
        file_name = f"{index}.jpg"
        Image.fromarray(make_image(index, 480, 640)).save(work_directory / file_name, quality=90)
        entries += [
            {"image": file_name, "expression": expression, "targets": [target]}
            for expression in EXPRESSIONS
        ]
    for num_images in (1, 5, NUM_IMAGES):
        write_lines(
            work_directory / f"{num_images}.jsonl", entries[: len(EXPRESSIONS) * num_images]
        )
    write_lines(work_directory / "distinct.jsonl", entries[:: len(EXPRESSIONS)])
    with Worker() as worker:
        if IS_SMOKE_TEST:
            return worker.call_function(_write_tiny_model, work_directory)
        return worker.call_function(
            convert_generated_checkpoint, work_directory, "tiny", zero_gates=True
        )


def get_model_overrides(work_directory: Path) -> list[object]:
    """Return the overrides of `CONFIG_FILE` that describe `prepare_model_and_data`'s model."""
    return select_size([], smoke_test=build_tiny_overrides(work_directory, work_directory))


def _write_tiny_model(work_directory: Path) -> Path:
    from hdc_venice.d2 import HDC, load_config, save_model

    write_bert(work_directory)
    path = work_directory / "tiny.pth"
    overrides = [*get_model_overrides(work_directory), "MODEL.HDC.CATEGORIES", ("0",)]
    save_model(HDC(load_config(CONFIG_FILE, overrides)), path)
    return path


def _build_prediction_job(weights: Path, device: str, case: InferenceCase) -> Job:
    from hdc_venice import Predictor, reuse_freed_memory

    reuse_freed_memory()
    predictor = Predictor(weights, device=device, dtype=case.dtype)
    # Alternate two images, because a predictor caches the features of the last one.
    images = itertools.cycle([make_image(seed, *case.image_size) for seed in range(2)])
    if case.num_expressions == 1:
        expressions = [TYPICAL_EXPRESSION]
    else:
        expressions = EXPRESSIONS[: case.num_expressions]
    return lambda: predictor(next(images), expressions)


def _build_venice_job(weights: Path, device: str) -> Job:
    """Return a job with the work that the Venice re-ranker adds to a prediction.

    It builds the candidate masks from HDC's output, computes their features, and selects one.
    """
    from hdc_venice import Predictor
    from hdc_venice.venice import Recipe, Venice
    from hdc_venice.venice.hosts import from_hdc
    from hdc_venice.venice.model import Host

    predictor = Predictor(weights, device=device)
    outputs = []
    predictor.model.network.register_forward_hook(
        lambda module, inputs, output: outputs.append(output)
    )
    predictor(make_image(0), TYPICAL_EXPRESSION)
    embedding_size = outputs[0].embedding.shape[1]
    venice = Venice(Recipe(), Host(candidates=10, embedding_size=embedding_size)).to(device)
    return lambda: venice(from_hdc(outputs[0]))


def benchmark_inference(work_directory: Path, device: str) -> Iterator[Measurement]:
    """Time `Predictor` against the baseline, and the Venice re-ranker against a prediction.

    On a GPU, the baseline uses each case's dtype. On a CPU it uses float32, as HDC's authors do.
    """
    cases = [
        DEFAULT_CASE,
        InferenceCase("Predictor, a 3000 x 4000 image", image_size=LARGE_IMAGE_SIZE),
        InferenceCase("Predictor, eight expressions, each", num_expressions=8),
    ]
    if has_fast_bfloat16(torch.device(device)):
        cases.append(InferenceCase("Predictor, one expression, bfloat16", dtype=torch.bfloat16))
    if device == "cpu":
        cases.append(InferenceCase("Predictor, one expression, int8", dtype=torch.int8))
    weights = prepare_model_and_data(work_directory)
    with Worker() as baseline_worker:
        baseline_worker.set_job(build_baseline_job, device)
        for case in cases:
            if device != "cpu" and case.dtype != torch.float32:
                baseline_worker.set_job(build_baseline_job, device, dtype=case.dtype)
            with Worker() as worker:
                worker.set_job(_build_prediction_job, weights, device, case)
                call_seconds, baseline_seconds = time_interleaved(
                    worker.time_job, baseline_worker.time_job, num_rounds=5
                )
                seconds = [total / case.num_expressions for total in call_seconds]
                yield Measurement(case.name, seconds, baseline_seconds, worker.get_peak_memory())
    with Worker() as venice_worker, Worker() as prediction_worker:
        venice_worker.set_job(_build_venice_job, weights, device)
        prediction_worker.set_job(_build_prediction_job, weights, device, DEFAULT_CASE)
        timings = time_interleaved(venice_worker.time_job, prediction_worker.time_job, num_rounds=3)
        yield Measurement("Venice, against one prediction", *timings)


def benchmark_testing(work_directory: Path, device: str) -> Iterator[Measurement]:
    weights = prepare_model_and_data(work_directory)
    small_image_count, large_image_count = (1, 5) if device == "cpu" else (5, NUM_IMAGES)
    peak_bytes = []

    def run_test_net(num_images: int) -> ProcessUsage:
        settings = {
            "MODEL.WEIGHTS": weights,
            "MODEL.DEVICE": device,
            "OUTPUT_DIR": work_directory / "tested",
            "DATASETS.TEST": work_directory / f"{num_images}.jsonl",
        }
        overrides = flatten_settings(settings)
        return run_python("tools/test_net.py", "--config-file", CONFIG_FILE, *overrides)

    def time_additional_expression() -> float:
        """Subtract the time of a smaller dataset, to exclude the startup time."""
        small_usage = run_test_net(small_image_count)
        large_usage = run_test_net(large_image_count)
        peak_bytes.append(large_usage.peak_bytes)
        num_expressions = len(EXPRESSIONS) * (large_image_count - small_image_count)
        return (large_usage.seconds - small_usage.seconds) / num_expressions

    with Worker() as baseline_worker:
        baseline_worker.set_job(build_baseline_job, device)
        timings = time_interleaved(
            time_additional_expression,
            baseline_worker.time_job,
            num_rounds=2 if device == "cpu" else 1,
        )
        yield Measurement("test_net.py, each further expression", *timings, max(peak_bytes))


def benchmark_startup(work_directory: Path, device: str) -> Iterator[Measurement]:
    weights = prepare_model_and_data(work_directory)
    # Each run gets a new output directory, because `predict` resumes in an existing one.
    output_directories = (work_directory / f"masks_{index}" for index in itertools.count())

    def run_predict() -> ProcessUsage:
        command = ["predict", "--weights", weights, "--device", device]
        command += [work_directory / "0.jpg", TYPICAL_EXPRESSION]
        return run_command(*command, "--output", next(output_directories))

    imports = "import torch, detectron2.modeling; from transformers import BertModel"
    minimal_program = f"{imports}; torch.load({str(weights)!r})"
    peak_bytes = run_predict().peak_bytes
    timings = time_interleaved(
        lambda: run_predict().seconds,
        lambda: run_python("-c", minimal_program).seconds,
        num_rounds=3,
    )
    yield Measurement("predict, against imports and reading the file", *timings, peak_bytes)
    (help_seconds,) = time_interleaved(lambda: run_command("--help").seconds, num_rounds=3)
    yield Measurement("--help", help_seconds)
