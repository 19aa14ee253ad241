"""Writing the HTML report, including the plots for which the tested model must be run again."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from hdc_venice.d2 import load_model
from hdc_venice.engine.data.loader import sort_indices_by_image
from hdc_venice.engine.data.splits import load_validated_datasets
from hdc_venice.engine.venice_training import CandidateCacheJob
from hdc_venice.predictor import Predictor
from hdc_venice.report.page import CacheAnalysis, ModelRerun, write_report
from hdc_venice.report.runs import TestResults
from hdc_venice.venice import Cache, Venice
from hdc_venice.venice.analysis.summary import analyze_cache


def generate_report(
    run_paths: Sequence[Path],
    output_path: Path | None,
    device: str | None,
    max_venice_samples: int,
    dataset_source: str | None = None,
    protocol: str | None = None,
) -> Path:
    """Write the report on the first run, compared with the others, and return its path.

    Args:
        run_paths: the runs' output directories, or predictions files.
        output_path: by default, report.html in the first run's directory, or beside its file.
        max_venice_samples: how many samples of each test set to rerun for the plots of Venice's
            gate, which decides if the re-ranker replaces the model's mask. 0 skips those plots.
        dataset_source: the dataset on which predictions files are scored.
        protocol: how the masks of predictions files are compared with the ground truth.
    """
    first_directory = run_paths[0] if run_paths[0].is_dir() else run_paths[0].parent
    output_path = output_path or first_directory / "report.html"

    @functools.lru_cache(maxsize=1)
    def load_predictor(weights: str) -> Predictor:
        return Predictor(weights, device=device)

    with tempfile.TemporaryDirectory() as temporary_directory:

        def rerun_model(results: TestResults) -> ModelRerun:
            predictor = load_predictor(results.weights)
            venice_analysis = None
            if results.venice_weights and max_venice_samples > 0:
                cache_directory = Path(temporary_directory, results.name)
                venice_analysis = _analyze_venice(
                    results, predictor.device, max_venice_samples, cache_directory
                )
            return ModelRerun(
                predict=lambda record: predictor(record.image, record.expression),
                venice_analysis=venice_analysis,
            )

        write_report(run_paths, output_path, rerun_model, dataset_source, protocol)
    return output_path


def _analyze_venice(
    results: TestResults, device: torch.device, max_samples: int, cache_directory: Path
) -> CacheAnalysis:
    """Analyze Venice's choices among the candidate masks of the first `max_samples` samples.

    The samples are taken in image order, and their candidates are cached in `cache_directory`.
    """
    (subset,) = load_validated_datasets([results.test_set.source])
    model = load_model(results.weights).to(device)
    model.cfg.MODEL.HDC.TEST.PROTOCOL = results.scorer.protocol
    is_selected = np.zeros(len(subset.is_selected), bool)
    is_selected[sort_indices_by_image(subset.dataset, subset.is_selected)[:max_samples]] = True
    job = CandidateCacheJob(model.cfg, model, [subset._replace(is_selected=is_selected)])
    job.run(cache_directory)
    cache = Cache.open(cache_directory)
    return CacheAnalysis(cache, analyze_cache(cache, Venice.load(results.venice_weights)))
