"""The Venice-H1 paper's analyses of the re-ranker's gain, computed from cached features alone.

The host is the model whose candidate masks Venice re-ranks, and the default is its own prediction.
A failure is a sample on which another candidate's IoU is higher by more than `failure_margin`.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.venice.analysis.cross_validation import (
    SWEEP_THRESHOLDS,
    TOP_K_VALUES,
    HeldOutResults,
    assign_folds,
    cross_validate,
    evaluate_held_out,
    flags_to_indices,
)
from hdc_venice.venice.baselines import HEURISTICS, Rule, select_with_logistic_gate
from hdc_venice.venice.candidates import gather_candidates
from hdc_venice.venice.fitting.cache import Cache
from hdc_venice.venice.fitting.loop import fit, select_on_cache
from hdc_venice.venice.model import Venice
from hdc_venice.venice.recipe import Recipe

HARMFUL_IOU_LOSS = 0.01  # A switch is harmful if it lowers the IoU by more than this.
SEVERITY_BIN_EDGES = (-1.0, 0.0, 0.1, 0.3, 0.5, 1.0)  # The first bin holds the gaps of exactly 0.
DEFAULT_BASELINE_FOLDS = 4  # For the logistic gate, if Venice itself is not cross-validated.
MAX_ROC_POINTS = 200

Metrics = dict[str, Any]


class Analysis(NamedTuple):
    metrics: Metrics  # The content of analysis.json. IoUs and rates are in percent.
    results: HeldOutResults


def analyze_cache(
    cache: Cache,
    venice: Venice | None = None,
    *,
    recipe: Recipe | None = None,
    num_folds: int = 4,
    device: torch.device | str = "cpu",
) -> Analysis:
    """Evaluate `venice` on the images that it was not fitted on, or cross-validate `recipe`."""
    if venice is None:
        recipe = recipe or Recipe()
        results, summaries = cross_validate(cache, recipe, num_folds, device)
        num_baseline_folds = num_folds
    else:
        recipe = venice.recipe
        unseen_indices = _find_unseen_samples(venice, cache)
        results = evaluate_held_out(venice.to(device), cache, unseen_indices)
        summaries = [venice.summary]
        num_baseline_folds = DEFAULT_BASELINE_FOLDS
    evaluator = _SelectionEvaluator(cache, results.sample_indices, recipe.failure_margin)
    metrics = {
        "samples": len(results.sample_indices),
        "images": len(evaluator.image_keys.unique()),
        "left_out": len(cache) - len(results.sample_indices),
        "folds": num_folds if venice is None else None,
        "recipe": dataclasses.asdict(recipe),
        "fittings": summaries,
        "host": evaluator.compute_host_metrics(),
        "venice": evaluator.compute_rates_with_intervals(results.choice),
        "baselines": _evaluate_baselines(evaluator, results, num_baseline_folds),
        "severity": evaluator.compute_change_by_severity(results.choice),
        "gate": _compute_roc(results.failure, evaluator.is_failure),
        "sweep": _evaluate_threshold_sweep(evaluator, results),
        "top_k": _evaluate_top_k(evaluator, results),
    }
    if len(cache.source_names) > 1:
        metrics["datasets"] = _evaluate_each_dataset(cache, results, recipe)
        if venice is None:
            metrics["leave_one_out"] = _evaluate_leave_one_out(cache, recipe, device)
    return Analysis(metrics, results)


def _find_unseen_samples(venice: Venice, cache: Cache) -> Tensor:
    with prefix_errors("Venice"):
        venice.host.require_compatible(cache.host)
    sample_indices = flags_to_indices(~torch.isin(cache.images, venice.seen_images))
    if len(sample_indices) == 0:
        raise InputError(
            "Venice was fitted on every image of this cache. Pass another cache, or omit --venice "
            "to cross-validate"
        )
    return sample_indices


class _SelectionEvaluator:
    """Computes metrics on M samples of a cache. Each `choice` is (M) candidate indices."""

    def __init__(self, cache: Cache, sample_indices: Tensor, failure_margin: float) -> None:
        self.cache = cache
        self.sample_indices = sample_indices
        self.image_keys = cache.images[sample_indices]
        self.default = cache.default[sample_indices]
        self.gt_gains = cache.gt_gains[sample_indices]
        self.default_ious = gather_candidates(cache.ious[sample_indices], self.default)
        self.oracle_gains = self.gt_gains.amax(1)  # The "gap" to the best candidate.
        self.is_failure = self.oracle_gains > failure_margin

    def gather_iou_changes(self, choice: Tensor) -> Tensor:
        return gather_candidates(self.gt_gains, choice)

    def compute_host_metrics(self) -> Metrics:
        errors = 1 - self.default_ious
        return {
            "mIoU": _compute_mean_percent(self.default_ious),
            "best": _compute_mean_percent(self.default_ious + self.oracle_gains),
            "gap": _compute_mean_percent(self.oracle_gains),
            "failure_rate": _compute_mean_percent(self.is_failure),
            "error_in_failures": _compute_ratio_percent(errors[self.is_failure], errors),
        }

    def compute_rates(self, choice: Tensor) -> Metrics:
        changes = self.gather_iou_changes(choice)
        return {
            "change": _compute_mean_percent(changes),
            "change_on_failures": _compute_mean_percent(changes[self.is_failure]),
            "change_elsewhere": _compute_mean_percent(changes[~self.is_failure]),
            "interventions": _compute_mean_percent(choice != self.default),
            "harmful_switches": _compute_mean_percent(changes < -HARMFUL_IOU_LOSS),
            "gap_closed": _compute_ratio_percent(changes, self.oracle_gains),
        }

    def compute_rates_with_intervals(self, choice: Tensor) -> Metrics:
        changes = self.gather_iou_changes(choice)
        intervals = {
            "change": self.compute_interval(changes),
            "change_on_failures": self.compute_interval(changes, self.is_failure),
            "interventions": self.compute_interval(choice != self.default),
            "harmful_switches": self.compute_interval(changes < -HARMFUL_IOU_LOSS),
        }
        return self.compute_rates(choice) | {"intervals": intervals}

    def compute_interval(
        self, values: Tensor, subset: Tensor | slice = slice(None)
    ) -> list[float] | None:
        """Return the 95% interval of the mean of `values[subset]`, or None if that is empty."""
        if len(values[subset]) == 0:
            return None
        estimate = bootstrap_mean(values[subset], self.image_keys[subset])
        return [estimate.low, estimate.high]

    def compute_change_by_severity(self, choice: Tensor) -> list[Metrics]:
        changes = self.gather_iou_changes(choice)
        bins = []
        for low, high in itertools.pairwise(SEVERITY_BIN_EDGES):
            is_in_bin = (self.oracle_gains > low) & (self.oracle_gains <= high)
            bins.append(
                {
                    "gap": "0" if high == 0 else f"{100 * low:.0f} to {100 * high:.0f}",
                    "samples": int(is_in_bin.sum()),
                    "change": _compute_mean_percent(changes[is_in_bin]),
                }
            )
        return bins


def _evaluate_threshold_sweep(
    evaluator: _SelectionEvaluator, results: HeldOutResults
) -> list[Metrics]:
    return [
        {
            "threshold": threshold,
            "coverage": _compute_mean_percent(results.failure > threshold),
            **evaluator.compute_rates(choice),
        }
        for threshold, choice in zip(SWEEP_THRESHOLDS, results.sweep_choices.T, strict=True)
    ]


def _evaluate_top_k(evaluator: _SelectionEvaluator, results: HeldOutResults) -> list[Metrics]:
    num_candidates = evaluator.cache.host.candidates
    metrics = []
    for k, choice in zip(TOP_K_VALUES, results.top_k_choices.T, strict=True):
        metrics.append({"k": min(k, num_candidates), **evaluator.compute_rates(choice)})
        if k >= num_candidates:
            break
    return metrics


def _evaluate_baselines(
    evaluator: _SelectionEvaluator, results: HeldOutResults, num_folds: int
) -> dict[str, Metrics]:
    scalars = evaluator.cache.gather_scalars(evaluator.sample_indices)
    choices = {name: Rule(name).select_candidates(scalars) for name in HEURISTICS if name != "host"}
    if len(evaluator.image_keys.unique()) >= num_folds:
        folds = assign_folds(evaluator.image_keys, num_folds)
        logistic_choice = evaluator.default.clone()
        for fold in range(num_folds):
            is_held_out = folds == fold
            fold_choice = select_with_logistic_gate(scalars, evaluator.is_failure, ~is_held_out)
            logistic_choice[is_held_out] = fold_choice[is_held_out]
        choices["logistic gate"] = logistic_choice
    choices["tuned rule"] = results.rule_choice

    venice_changes = evaluator.gather_iou_changes(results.choice)
    metrics = {}
    for name, choice in choices.items():
        differences = venice_changes - evaluator.gather_iou_changes(choice)
        metrics[name] = {
            **evaluator.compute_rates_with_intervals(choice),
            "venice_lead": _compute_mean_percent(differences),
            "venice_lead_interval": evaluator.compute_interval(differences),
        }
    return metrics


def _compute_roc(failure_probabilities: Tensor, is_failure: Tensor) -> Metrics:
    """Return the ROC curve of the failure prediction, and the area under it."""
    if is_failure.all() or not is_failure.any():
        return {"AUC": None, "false_alarms": [], "hits": []}
    # Samples with equal probabilities share a rank, and so one point of the curve.
    _, ranks = np.unique(-failure_probabilities.numpy(), return_inverse=True)

    def compute_cumulative_rate(is_counted: Tensor) -> np.ndarray:
        return np.append(0, np.bincount(ranks, is_counted).cumsum()) / int(is_counted.sum())

    true_positive_rate = compute_cumulative_rate(is_failure)
    false_positive_rate = compute_cumulative_rate(~is_failure)
    positions = np.linspace(0, len(true_positive_rate) - 1, MAX_ROC_POINTS)
    point_indices = np.unique(positions.round().astype(int))
    return {
        "AUC": float(np.trapezoid(true_positive_rate, false_positive_rate)),
        "false_alarms": false_positive_rate[point_indices].tolist(),
        "hits": true_positive_rate[point_indices].tolist(),
    }


def _summarize_subset(
    cache: Cache,
    sample_indices: Tensor,
    choice: Tensor,
    failure_probabilities: Tensor,
    recipe: Recipe,
) -> Metrics:
    evaluator = _SelectionEvaluator(cache, sample_indices, recipe.failure_margin)
    return {
        "samples": len(sample_indices),
        **evaluator.compute_host_metrics(),
        **evaluator.compute_rates_with_intervals(choice),
        "AUC": _compute_roc(failure_probabilities, evaluator.is_failure)["AUC"],
    }


def _evaluate_each_dataset(
    cache: Cache, results: HeldOutResults, recipe: Recipe
) -> dict[str, Metrics]:
    metrics = {}
    for source_index, name in enumerate(cache.source_names):
        subset = cache.source_indices[results.sample_indices] == source_index
        if subset.any():
            metrics[name] = _summarize_subset(
                cache,
                results.sample_indices[subset],
                results.choice[subset],
                results.failure[subset],
                recipe,
            )
    return metrics


def _evaluate_leave_one_out(
    cache: Cache, recipe: Recipe, device: torch.device | str
) -> dict[str, Metrics | None]:
    """Evaluate each dataset with a Venice that was fitted on all images that are not in it."""
    metrics: dict[str, Metrics | None] = {}
    for source_index, name in enumerate(cache.source_names):
        test_indices = flags_to_indices(cache.source_indices == source_index)
        fitting_indices = flags_to_indices(~torch.isin(cache.images, cache.images[test_indices]))
        if len(fitting_indices) == 0:
            metrics[name] = None
            continue
        venice = fit(cache, recipe, sample_indices=fitting_indices, device=device)
        selection = select_on_cache(venice, cache, test_indices)
        metrics[name] = _summarize_subset(
            cache, test_indices, selection.choice, selection.failure, recipe
        )
    return metrics


def _compute_mean_percent(values: Tensor) -> float | None:
    return 100 * values.double().mean().item() if len(values) else None


def _compute_ratio_percent(numerators: Tensor, denominators: Tensor) -> float | None:
    total = denominators.double().sum().item()
    return 100 * numerators.double().sum().item() / total if total else None
