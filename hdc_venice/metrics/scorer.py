"""Comparing predictions with the ground truth, one sample at a time.

The protocol sets the size at which masks are compared. `official` follows the benchmark's own
evaluator, which resizes them to `OFFICIAL_SIZE` (except ReasonSeg's). `original` keeps the image's
size. Each comparison gives a row: one sample's pixel counts, of the type `ROW_DTYPE`.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hdc_venice.data import Dataset, Record, masks
from hdc_venice.data.images import ImageSizeCache
from hdc_venice.data.record import Rle, Size
from hdc_venice.metrics.summary import COUNTS_MISSING, ROW_DTYPE, compute_metrics
from hdc_venice.utils.errors import InputError

PROTOCOLS = ("official", "original")
OFFICIAL_SIZE = (480, 480)


class RlePrediction(NamedTuple):
    mask: Rle
    no_target: bool
    counts: Mapping[str, float] | None = None  # The predicted number of targets, by category.


class Scorer:
    """Scores a dataset under a protocol: by default `official` for benchmarks, else `original`."""

    def __init__(self, dataset: Dataset, protocol: str | None = None) -> None:
        self.dataset = dataset
        self.protocol = protocol or ("official" if dataset.is_benchmark else "original")
        if self.protocol not in PROTOCOLS:
            raise InputError(f"the protocol must be official or original, got {protocol!r}")
        self._get_image_size = ImageSizeCache()
        self._uses_official_size = self.protocol == "official" and dataset.evaluator != "reasonseg"

    def get_comparison_size(self, record: Record) -> Size:
        """Return the (height, width) at which this record's masks are compared."""
        return OFFICIAL_SIZE if self._uses_official_size else self._get_image_size(record)

    def draw_target_mask(self, record: Record) -> Rle:
        """Rasterize the ground truth at the comparison size, as the benchmark's loader does."""
        image_size = self._get_image_size(record)
        evaluator = self.dataset.evaluator
        if not self._uses_official_size or evaluator == "grefcoco":
            return masks.draw(record.targets, image_size, self.get_comparison_size(record))
        if evaluator in ("refcoco", "rrefcoco"):
            mask = masks.draw_without_overlaps(record.targets, image_size)
        else:
            mask = masks.draw(record.targets, image_size)
        return masks.resize_rle(mask, OFFICIAL_SIZE)

    def draw_ignored_mask(self, record: Record) -> Rle:
        """Rasterize the regions in which predicted pixels are not counted."""
        image_size = self._get_image_size(record)
        return masks.draw(record.ignore, image_size, self.get_comparison_size(record))

    def compare_predictions(
        self, index: int, record: Record, *predictions: RlePrediction
    ) -> np.ndarray:
        """Return a row of `ROW_DTYPE` for each prediction.

        Args:
            index: the index of `record` in the dataset.
            predictions: with masks at the image's size or at the comparison size.
        """
        gt_mask = self.draw_target_mask(record)
        image_area = np.prod(gt_mask["size"])
        target_area = masks.compute_area(gt_mask)
        gt_or_ignored_mask = None
        if record.ignore:
            gt_or_ignored_mask = masks.compute_union(gt_mask, self.draw_ignored_mask(record))
        rows = []
        for prediction in predictions:
            mask = self.fill_box_targets(self._resize_mask(prediction.mask, record), record)
            predicted_area = masks.compute_area(mask)
            intersection_area = masks.compute_intersection_area(mask, gt_mask)
            if gt_or_ignored_mask is not None:
                unpenalized_area = masks.compute_intersection_area(mask, gt_or_ignored_mask)
                predicted_area -= unpenalized_area - intersection_area
            no_target = prediction.no_target
            # ReasonSeg has no no-target flag: an empty mask means no target.
            if self.dataset.evaluator == "reasonseg":
                if no_target:
                    predicted_area = 0
                    intersection_area = 0
                no_target = predicted_area == 0
            rows.append(
                (
                    index,
                    record.ref,
                    len(record.targets),
                    image_area,
                    target_area,
                    predicted_area,
                    intersection_area,
                    no_target,
                    _compare_counts(prediction.counts, record),
                )
            )
        return np.array(rows, ROW_DTYPE)

    def compute_metrics(self, rows: np.ndarray) -> dict[str, Any]:
        """Return the metrics from `rows`, which has every sample in the dataset's order."""
        metrics: dict[str, Any] = {"protocol": self.protocol}
        metrics |= compute_metrics(rows, self.dataset.evaluator, self._indices_by_category)
        if self._box_sample_count:
            metrics["with_boxes"] = self._box_sample_count
        return metrics

    def _resize_mask(self, mask: Rle, record: Record) -> Rle:
        comparison_size = self.get_comparison_size(record)
        if tuple(mask["size"]) == comparison_size:
            return mask
        masks.require_size("the mask", mask["size"], self._get_image_size(record))
        return masks.resize_rle(mask, comparison_size)

    def fill_box_targets(self, mask: Rle, record: Record) -> Rle:
        """Inside each box target, replace `mask` with its bounding rectangle.

        A box does not give its object's outline, so only the extent can be scored.
        """
        if self.dataset.is_benchmark or not _has_box_target(record):
            return mask
        image_size = self._get_image_size(record)
        comparison_size = self.get_comparison_size(record)
        box_masks = [
            masks.draw([target], image_size, comparison_size)
            for target in record.targets
            if target.is_box
        ]
        return masks.fill_bounding_boxes(mask, box_masks)

    @functools.cached_property
    def _box_sample_count(self) -> int:
        if self.dataset.is_benchmark:
            return 0
        return sum(map(_has_box_target, self.dataset))

    @functools.cached_property
    def _indices_by_category(self) -> dict[str, list[int]]:
        """For each category that occurs, the indices of the samples with such a target."""
        sample_indices: dict[str, list[int]] = {name: [] for name in self.dataset.categories}
        for index, record in enumerate(self.dataset):
            for name in record.count_categories():
                sample_indices[name].append(index)
        return {name: indices for name, indices in sample_indices.items() if indices}


def _has_box_target(record: Record) -> bool:
    return any(target.is_box for target in record.targets)


def _compare_counts(counts: Mapping[str, float] | None, record: Record) -> int:
    """Return the `counts_correct` field of a row."""
    if counts is None:
        return COUNTS_MISSING
    rounded_counts = {name: round(count) for name, count in counts.items() if round(count) > 0}
    return int(rounded_counts == record.count_categories())


def join_rows(chunks: Iterable[bytes | bytearray]) -> np.ndarray:
    """Unpack rows of `ROW_DTYPE` and sort them by index, so no metric depends on the sharding."""
    rows = np.frombuffer(b"".join(chunks), ROW_DTYPE)
    return rows[np.argsort(rows["index"], kind="stable")]
