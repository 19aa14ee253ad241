"""The speed of Venice, which re-ranks a host model's candidate masks.

The random candidates have the shapes of DeRIS, the host in the Venice-H1 paper. The timed tasks are
re-ranking, labeling (computing the candidates' features and IoUs for a cache), and fitting.
"""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.harness import Job, Measurement, Worker, time_interleaved
from hdc_venice.venice import Cache, Candidates, Recipe, Samples, Venice, build_cache, fit, label
from hdc_venice.venice.fitting.loop import VeniceFitter
from hdc_venice.venice.model import Host

DERIS_HOST = Host(candidates=10, embedding_size=256)
MASK_SIZE = 120
PAPER_CONFIG_FILE = "venice/paper.yaml"
PAPER_NUM_SAMPLES = 126_000
SAMPLES_PER_IMAGE = 6
LABEL_BATCH_SIZE = 16
RERANKING_BATCH_SIZES = (1, 256)
NUM_TIMED_STEPS = 3


def _make_random_candidates(batch_size: int, device: str) -> Candidates:
    shape = (batch_size, DERIS_HOST.candidates)
    logits = torch.randn(*shape, MASK_SIZE, MASK_SIZE, device=device)
    scores = torch.randn(shape, device=device).sigmoid()
    embeddings = torch.randn(*shape, DERIS_HOST.embedding_size, device=device)
    return Candidates(logits, scores, embeddings)


def _build_reranking_job(config_file: str | None, batch_size: int, device: str) -> Job:
    venice = Venice(Recipe.from_file(config_file), DERIS_HOST).to(device)
    candidates = _make_random_candidates(batch_size, device)
    return lambda: venice(candidates)


def _build_labeling_job(device: str) -> Callable[[], Samples]:
    candidates = _make_random_candidates(LABEL_BATCH_SIZE, device)
    gt_masks = torch.rand(LABEL_BATCH_SIZE, 480, 480) > 0.5
    return lambda: label(candidates, gt_masks, range(LABEL_BATCH_SIZE))


def write_random_cache(directory: Path, num_samples: int) -> None:
    """Write a cache that repeats the features of one batch, with random IoUs."""
    template_batch = _build_labeling_job("cpu")()

    def produce_samples(indices: range) -> list[Samples]:
        template_indices = torch.arange(len(indices)) % LABEL_BATCH_SIZE
        samples = Samples(*(tensor[template_indices] for tensor in template_batch))
        ious = torch.rand(len(indices), DERIS_HOST.candidates)
        return [samples._replace(ious=ious, images=torch.tensor(indices) // SAMPLES_PER_IMAGE)]

    build_cache(directory, num_samples, produce_samples)


def _time_paper_steps(cache_directory: Path) -> list[float]:
    """Time fitting steps with Venice-H1's hyperparameters.

    The whole cache is read first, as in an epoch.
    """
    cache = Cache.open(cache_directory)
    fitter = VeniceFitter(cache, Recipe.from_file(PAPER_CONFIG_FILE))
    for indices in torch.randperm(len(cache)).split(fitter.recipe.batch):
        cache.gather_features(indices)
    fitter.run_step(0)  # A warmup.
    seconds = []
    for step_index in range(1, NUM_TIMED_STEPS + 1):
        start = time.perf_counter()
        fitter.run_step(step_index)
        seconds.append(time.perf_counter() - start)
    return seconds


def _time_paper_fit(cache_directory: Path, device: str) -> float:
    start = time.perf_counter()
    fit(Cache.open(cache_directory), Recipe.from_file(PAPER_CONFIG_FILE), device=device)
    return time.perf_counter() - start


def _time_per_sample(worker: Worker, batch_size: int) -> list[float]:
    (batch_seconds,) = time_interleaved(worker.time_job, num_rounds=3)
    return [seconds / batch_size for seconds in batch_seconds]


def run_benchmarks(work_directory: Path, device: str) -> Iterator[Measurement]:
    cache_directory = work_directory / "paper_cache"
    with Worker() as worker:
        for recipe_name, config_file in (("default", None), ("paper's", PAPER_CONFIG_FILE)):
            for batch_size in RERANKING_BATCH_SIZES:
                worker.set_job(_build_reranking_job, config_file, batch_size, device)
                name = f"re-rank a sample, {recipe_name} recipe, batch {batch_size}"
                yield Measurement(name, _time_per_sample(worker, batch_size))
        worker.set_job(_build_labeling_job, device)
        name = "label a sample for the cache, at 480²"
        yield Measurement(name, _time_per_sample(worker, LABEL_BATCH_SIZE))
        worker.call_function(write_random_cache, cache_directory, PAPER_NUM_SAMPLES)
    with Worker() as worker:
        if device == "cpu":
            timed_work = "a step"
            seconds = worker.call_function(_time_paper_steps, cache_directory)
        else:
            timed_work = "20 epochs"
            seconds = [worker.call_function(_time_paper_fit, cache_directory, device)]
        name = f"the paper's recipe on {PAPER_NUM_SAMPLES:,} samples, {timed_work}"
        yield Measurement(name, seconds, peak_bytes=worker.get_peak_memory())
