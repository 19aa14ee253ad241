"""The runs of a sweep that fit only the Venice re-ranker, on cached candidate masks.

The candidates come from the host, the model whose masks Venice chooses among. A `Recipe` holds
Venice's hyperparameters.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from hdc_venice.engine.output_directory import VENICE_FILE
from hdc_venice.engine.sweep.runs import (
    HASH_LENGTH,
    RowDirectories,
    Run,
    SplitResult,
    get_seed_directory,
    write_result,
)
from hdc_venice.engine.sweep.specification import Sweep, to_overrides
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import read_text
from hdc_venice.utils.hashing import hash_json, hash_to_hex
from hdc_venice.venice import Cache, Recipe, fit
from hdc_venice.venice.analysis.summary import Analysis, analyze_cache
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.fitting.cache import MANIFEST_FILE

CROSS_VALIDATION_NAME = "cross-validation"


def plan_venice_runs(
    sweep: Sweep,
    root: Path,
    cache_directories: Sequence[Path],
    test_directories: Sequence[Path],
    device: torch.device,
) -> dict[str, list[Run]]:
    """Validate every row's recipe, and return a run for each seed, by row name.

    Args:
        root: the directory of the runs.
        cache_directories: the samples to fit on.
        test_directories: the caches to test on. Without any, the runs cross-validate.
    """
    recipes = {}
    for row in sweep.rows:
        settings = sweep.settings | row.settings
        # `ENABLED` applies only to a sweep that also trains the host.
        settings.pop("MODEL.VENICE.ENABLED", None)
        with prefix_errors(f"{row.name}, with --cache"):
            recipes[row.name] = Recipe.from_file(row.config_file, to_overrides(settings))
    cache = Cache.open(*cache_directories)
    test_caches = {str(directory): Cache.open(directory) for directory in test_directories}
    for name, test_cache in test_caches.items():
        with prefix_errors(name):
            cache.host.require_compatible(test_cache.host)
    if sweep.metric_names:
        raise InputError("with --cache, the columns are fixed. Remove `metrics` from the sweep")
    cache_hashes = [_hash_cache(entry) for entry in (cache, *test_caches.values())]
    directories = RowDirectories(root)
    runs_by_row: dict[str, list[Run]] = {}
    for name, row_recipe in recipes.items():
        runs_by_row[name] = []
        inputs_hash = hash_json([row_recipe.to_node(), cache_hashes], 2 * HASH_LENGTH)
        for seed in sweep.seeds:
            directory = get_seed_directory(directories.find_or_assign(name, inputs_hash), seed)
            recipe = dataclasses.replace(row_recipe, seed=seed)
            execute = functools.partial(
                _fit_and_test, recipe, cache, test_caches, device, directory
            )
            runs_by_row[name].append(Run(directory, execute))
    return runs_by_row


def _hash_cache(cache: Cache) -> str:
    manifests = [name + read_text(Path(name, MANIFEST_FILE)) for name in cache.source_names]
    return hash_to_hex(*manifests, cache.ious.numpy().tobytes(), cache.images.numpy().tobytes())


def _fit_and_test(
    recipe: Recipe,
    cache: Cache,
    test_caches: Mapping[str, Cache],
    device: torch.device,
    directory: Path,
) -> None:
    if test_caches:
        venice = fit(cache, recipe, device=device)
        venice.save(directory / VENICE_FILE)
        result = {
            name: _summarize_analysis(test_cache, analyze_cache(test_cache, venice, device=device))
            for name, test_cache in test_caches.items()
        }
    else:
        analysis = analyze_cache(cache, recipe=recipe, device=device)
        result = {CROSS_VALIDATION_NAME: _summarize_analysis(cache, analysis)}
    write_result(directory, result)


def _summarize_analysis(cache: Cache, analysis: Analysis) -> SplitResult:
    sample_indices = analysis.results.sample_indices
    return SplitResult(
        metrics=analysis.metrics,
        ious=gather_candidates(cache.ious[sample_indices], analysis.results.choice).tolist(),
        image_keys=cache.images[sample_indices].tolist(),
        samples_hash=hash_json(sample_indices.tolist()),
    )
