"""The benchmarks' metrics, in percent. A metric with no samples is None.

gIoU is the mean IoU of the samples, and cIoU is the total intersection over the total union.
docs/evaluation.md defines every metric.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hdc_venice.data.record import Evaluator

COUNTS_MISSING = -1  # The value of `counts_correct` for a prediction without counts.

# The statistics that are kept for each sample. Areas are in pixels, at the comparison size.
ROW_DTYPE = np.dtype(
    [
        ("index", "i8"),  # The sample's index in its dataset.
        ("ref", "i8"),  # `Record.ref`, which the expressions of one annotated reference share.
        ("target_count", "i4"),
        ("image_area", "i4"),
        ("target_area", "i4"),
        ("predicted_area", "i4"),  # The predicted mask is counted even if `no_target` is set.
        ("intersection_area", "i4"),
        ("no_target", "?"),  # The predicted flag.
        # 1 if the predicted count of every category is correct, 0 if not, or `COUNTS_MISSING`.
        ("counts_correct", "i1"),
    ]
)

# Each size band's lower bound, as a fraction of the image's area.
SIZE_BAND_STARTS = {"small": 0.0, "medium": 0.01, "large": 0.1}

# Pr@X is the percentage of the samples with a target whose IoU is at least X.
_PRECISION_THRESHOLDS = (0.7, 0.8, 0.9)
_REFCOCO_PRECISION_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)
_ROUNDING_TOLERANCE = 1e-9


def get_size_bands(area_fractions: np.ndarray) -> np.ndarray:
    """Return the name of the size band of each of the (N) `area_fractions`."""
    band_indices = np.searchsorted(list(SIZE_BAND_STARTS.values()), area_fractions, "right") - 1
    return np.array(list(SIZE_BAND_STARTS))[band_indices]


def compute_ious(rows: np.ndarray) -> np.ndarray:
    """Return the IoU of each row of `ROW_DTYPE`, as gIoU defines it.

    A no-target sample scores 1 only if its `no_target` flag is set. An empty mask is not enough.
    """
    intersections, unions = _compute_intersections_and_unions(rows)
    return np.where(rows["target_count"] == 0, rows["no_target"], intersections / unions.clip(1))


def compute_metrics(
    rows: np.ndarray,
    evaluator: Evaluator,
    indices_by_category: Mapping[str, list[int]] | None = None,
) -> dict[str, Any]:
    """Return gRefCOCO's metrics and those of `evaluator`, overall and broken down.

    The breakdowns are by number of targets, by mean target size and by category.

    Args:
        rows: (N) of `ROW_DTYPE`.
        indices_by_category: the indices into `rows` of each category's samples.
    """
    target_counts = rows["target_count"]
    bands = get_size_bands(rows["target_area"] / target_counts.clip(1) / rows["image_area"].clip(1))
    breakdowns: dict[str, Mapping[str, np.ndarray | list[int]]] = {
        "by_targets": {
            "none": target_counts == 0,
            "one": target_counts == 1,
            "several": target_counts > 1,
        },
        "by_size": {band: (bands == band) & (target_counts > 0) for band in SIZE_BAND_STARTS},
        "by_category": indices_by_category or {},
    }
    metrics: dict[str, Any] = _compute_scalar_metrics(rows, evaluator)
    metrics["always_none"] = _compute_mean_percent(target_counts == 0)
    metrics["empty_masks"] = _compute_mean_percent(
        rows["no_target"] | (rows["predicted_area"] == 0)
    )
    for key, groups in breakdowns.items():
        metrics[key] = {
            name: _compute_scalar_metrics(rows[selection], evaluator)
            for name, selection in groups.items()
        }
    return metrics


def beats_always_none(metrics: Mapping[str, Any]) -> bool:
    """Whether gIoU exceeds the percentage of no-target samples, or all samples are no-target.

    That percentage is the gIoU of always predicting no target.
    """
    baseline = 100 * metrics["by_targets"]["none"]["samples"] / metrics["samples"]
    return metrics["gIoU"] > baseline + _ROUNDING_TOLERANCE or baseline == 100


def _compute_intersections_and_unions(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's intersection and union, with gRefCOCO's rule for a no-target prediction.

    Its intersection is 0. Its union is 0 if the sample has no target, and is otherwise unchanged.
    """
    intersections = rows["intersection_area"]
    unions = rows["target_area"].astype(np.int64) + rows["predicted_area"] - intersections
    is_correct_no_target = rows["no_target"] & (rows["target_count"] == 0)
    return np.where(rows["no_target"], 0, intersections), np.where(is_correct_no_target, 0, unions)


def _compute_scalar_metrics(rows: np.ndarray, evaluator: Evaluator) -> dict[str, float | None]:
    ious = compute_ious(rows)
    has_target = rows["target_count"] > 0
    metrics = {
        "samples": len(rows),
        "gIoU": _compute_mean_percent(ious),
        "cIoU": _compute_cumulative_iou(rows),
        "N-acc": _compute_mean_percent(rows["no_target"][~has_target]),
        "T-acc": _compute_mean_percent(~rows["no_target"][has_target]),
    }
    thresholds = _REFCOCO_PRECISION_THRESHOLDS if evaluator == "refcoco" else _PRECISION_THRESHOLDS
    for threshold in thresholds:
        metrics[f"Pr@{threshold}"] = _compute_mean_percent(ious[has_target] >= threshold)
    counts_correct = rows["counts_correct"]
    metrics["C-acc"] = _compute_mean_percent(counts_correct[counts_correct != COUNTS_MISSING])
    if evaluator == "refzom":
        return metrics | _compute_refzom_metrics(_clear_no_target_masks(rows))
    if evaluator == "rrefcoco":
        return metrics | _compute_rrefcoco_metrics(_clear_no_target_masks(rows))
    if evaluator in ("grefcoco", "reasonseg"):
        return metrics
    return metrics | {"mIoU": metrics["gIoU"], "oIoU": metrics["cIoU"]}


def _clear_no_target_masks(rows: np.ndarray) -> np.ndarray:
    """Empty the masks of no-target predictions, for benchmarks that have no such flag."""
    rows = rows.copy()
    rows["predicted_area"][rows["no_target"]] = 0
    rows["intersection_area"][rows["no_target"]] = 0
    return rows


def _compute_refzom_metrics(rows: np.ndarray) -> dict[str, float | None]:
    has_target = rows["target_count"] > 0
    return {
        "oIoU": _compute_cumulative_iou(rows[has_target]),
        "mIoU": _compute_mean_percent(compute_ious(rows[has_target])),
        "Acc": _compute_mean_percent(rows["predicted_area"][~has_target] == 0),
    }


def _compute_rrefcoco_metrics(rows: np.ndarray) -> dict[str, float | None]:
    """R-RefCOCO computes each metric per reference, and averages over the references."""
    _, ref_indices = np.unique(rows["ref"], return_inverse=True)
    has_target = rows["target_count"] > 0

    def average_over_refs(
        numerators: np.ndarray, denominators: np.ndarray, is_relevant: np.ndarray
    ) -> float | None:
        """Average the ratio of sums over the references that have a relevant sample."""
        numerator_sums = np.bincount(ref_indices, numerators)
        ratios = numerator_sums / np.bincount(ref_indices, denominators).clip(1)
        return _compute_mean_percent(ratios[np.bincount(ref_indices, is_relevant) > 0])

    is_correctly_empty = (rows["predicted_area"] == 0) & ~has_target
    intersections, unions = _compute_intersections_and_unions(rows)
    return {
        "mIoU": average_over_refs(compute_ious(rows) * has_target, has_target, has_target),
        "mRR": average_over_refs(is_correctly_empty, ~has_target, ~has_target),
        "rIoU": average_over_refs(intersections, unions, has_target),
    }


def _compute_mean_percent(values: np.ndarray) -> float | None:
    return 100 * math.fsum(values.tolist()) / len(values) if len(values) else None


def _compute_cumulative_iou(rows: np.ndarray) -> float | None:
    intersections, unions = _compute_intersections_and_unions(rows)
    return 100 * int(intersections.sum()) / int(unions.sum()) if unions.any() else None
