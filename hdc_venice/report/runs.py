"""Reading a run's results, losses and config, and any model's predictions file.

Venice is the re-ranker, and the host is the model whose predictions it may replace. A protocol,
"official" or "original", sets the size at which masks are compared.
"""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from hdc_venice.data import load_dataset, masks
from hdc_venice.data.fields import get_field
from hdc_venice.data.record import Rle
from hdc_venice.data.survey import image_key
from hdc_venice.hdc.checkpoint.weights_digest import hash_weights
from hdc_venice.metrics import RlePrediction, Scorer
from hdc_venice.metrics.predictions import (
    PREDICTIONS_FILE,
    parse_prediction,
    score_predictions_file,
)
from hdc_venice.metrics.summary import compute_ious, compute_metrics
from hdc_venice.report.failures import classify_prediction
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import (
    ORIGIN_FILE,
    parse_json,
    read_json,
    read_numbered_lines,
    read_text,
)
from hdc_venice.utils.progress import show_progress
from hdc_venice.venice.fitting.records import hash_samples

# Inclusive ranges of an expression's number of words.
WORD_COUNT_BANDS = ((0, 3), (4, 6), (7, 10), (11, 20), (21, math.inf))


class TestSet:
    """The N samples of a dataset, under one protocol.

    Args:
        source: a benchmark's split, or the path of a `.jsonl` file.

    Attributes:
        image_keys: the content hash of each of `dataset.images`.
        samples_hash: the hash of the images, expressions and targets, which the `test` command
            stores in `ORIGIN_FILE`.
    """

    def __init__(self, source: str, protocol: str | None = None) -> None:
        self.source = source
        self.dataset = load_dataset(source)
        self.scorer = Scorer(self.dataset, protocol)
        try:
            self.image_keys = np.array([image_key(path) for path in self.dataset.images], np.int64)
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error
        self.samples_hash = hash_samples(self.dataset, self.image_keys[self.dataset.image_indices])

    @functools.cached_property
    def indices_by_id(self) -> dict[str, int]:
        return {str(record.id): index for index, record in enumerate(self.dataset)}

    @functools.cached_property
    def gt_masks(self) -> list[list[Rle]]:
        """For each sample, the mask of each of its targets at the comparison size."""
        draw_mask = self.scorer.draw_target_mask
        return [
            [draw_mask(record._replace(targets=(target,))) for target in record.targets]
            for record in self.dataset
        ]

    def match_samples(self, other: "TestSet") -> np.ndarray | None:
        """Return each sample's index in `other`, (N), or None unless both have the same samples.

        Samples are compared by content, so file names, ids and order may differ.
        """
        if len(self.dataset) != len(other.dataset):
            return None
        if self.samples_hash == other.samples_hash:
            return np.arange(len(self.dataset))
        order = np.argsort(self._sample_hashes, kind="stable")
        other_order = np.argsort(other._sample_hashes, kind="stable")
        indices = other_order[np.argsort(order)]
        is_equal = np.array_equal(self._sample_hashes, other._sample_hashes[indices])
        return indices if is_equal else None

    @functools.cached_property
    def _sample_hashes(self) -> np.ndarray:
        samples = zip(self.dataset, self.image_keys[self.dataset.image_indices], strict=True)
        return np.array([hash_samples([record], key) for record, key in samples])


type LoadTestSet = Callable[[str, str | None], TestSet]


class ScoredPredictions(NamedTuple):
    """A model's predictions for all N samples of a dataset, in its order."""

    rows: np.ndarray  # (N) of `ROW_DTYPE`.
    ious: np.ndarray  # (N)
    masks: list[Rle]  # At the scorer's comparison size.
    outcomes: list[str]  # Keys of `OUTCOME_DESCRIPTIONS`.

    def reorder_samples(self, indices: np.ndarray) -> "ScoredPredictions":
        return ScoredPredictions(
            rows=self.rows[indices],
            ious=self.ious[indices],
            masks=[self.masks[index] for index in indices],
            outcomes=[self.outcomes[index] for index in indices],
        )


class Results:
    """A predictions file of any model, scored on `test_set`.

    Attributes:
        rows, ious: (N) each sample's row of `ROW_DTYPE`, and its IoU.
    """

    def __init__(self, test_set: TestSet, predictions_path: Path) -> None:
        self.test_set = test_set
        self.dataset = test_set.dataset
        self.scorer = test_set.scorer
        self.name = self.dataset.name
        self.predictions_path = predictions_path
        self._masks_by_index: dict[int, Rle] = {}
        keep_mask = self._masks_by_index.__setitem__
        self.rows = score_predictions_file(self.scorer, predictions_path, keep_mask)
        self.ious = compute_ious(self.rows)
        self.metrics = self.scorer.compute_metrics(self.rows)

    def compute_metrics_by_length(self) -> dict[str, dict[str, Any]]:
        """Return the metrics of each of the `WORD_COUNT_BANDS` that has samples, by its label."""
        word_counts = np.array([len(record.expression.split()) for record in self.dataset])
        metrics_by_band = {}
        for low, high in WORD_COUNT_BANDS:
            is_in_band = (word_counts >= low) & (word_counts <= high)
            if is_in_band.any():
                label = f"{low} to {high} words" if high < math.inf else f"{low} words or more"
                band_rows = self.rows[is_in_band]
                metrics_by_band[label] = compute_metrics(band_rows, self.dataset.evaluator)
        return metrics_by_band

    @functools.cached_property
    def predictions(self) -> ScoredPredictions:
        ordered_masks = [self._masks_by_index[index] for index in range(len(self.dataset))]
        outcomes = [
            self._classify_sample(index, mask, self.rows[index], self.ious[index])
            for index, mask in enumerate(show_progress(ordered_masks, "Classifying"))
        ]
        return ScoredPredictions(self.rows, self.ious, ordered_masks, outcomes)

    def read_predictions_without_venice(self) -> ScoredPredictions | None:
        """Return the host's predictions, or None if Venice was off or the file lacks them."""
        if "venice" not in self.metrics:
            return None
        rows = self.rows.copy()
        ious = self.ious.copy()
        host_masks = self.predictions.masks.copy()
        outcomes = self.predictions.outcomes.copy()
        for index, prediction in self._read_replaced_predictions():
            host_rows = self.scorer.compare_predictions(index, self.dataset[index], prediction)
            (rows[index],) = host_rows
            (ious[index],) = compute_ious(host_rows)
            host_masks[index] = prediction.mask
            outcomes[index] = self._classify_sample(
                index, prediction.mask, rows[index], ious[index]
            )
        stored_giou = self.metrics["venice"].get("default", {}).get("gIoU", math.nan)
        if not math.isclose(100 * ious.mean(), stored_giou):
            return None
        return ScoredPredictions(rows, ious, host_masks, outcomes)

    def _classify_sample(self, index: int, mask: Rle, row: np.void, iou: float) -> str:
        gt_masks = self.test_set.gt_masks[index]
        return classify_prediction(self.scorer, self.dataset[index], gt_masks, mask, row, iou)

    def _read_replaced_predictions(self) -> Iterator[tuple[int, RlePrediction]]:
        """Yield the index of each sample that Venice changed, and the host's prediction for it."""
        for _, line in read_numbered_lines(self.predictions_path):
            line_entry = parse_json(line)
            if entry := line_entry.get("without_venice"):
                index = self.test_set.indices_by_id[str(line_entry["id"])]
                size = self.scorer.get_comparison_size(self.dataset[index])
                prediction = parse_prediction(entry, size, self.dataset.categories)
                yield index, prediction._replace(mask=masks.resize_rle(prediction.mask, size))


class TestResults(Results):
    """One dataset's results in one run. They are scored again, to detect changed files.

    Args:
        directory: `OUTPUT_DIR/inference/<dataset>`.

    Attributes:
        weights, venice_weights: the names or paths that were tested. `venice_weights` is empty if
            Venice was off.
    """

    def __init__(self, directory: Path, load_test_set: LoadTestSet = TestSet) -> None:
        self.directory = directory
        stored_metrics = read_json(directory / "metrics.json")
        origin = read_json(directory / ORIGIN_FILE)
        with prefix_errors(directory / ORIGIN_FILE):
            dataset_source = get_field(origin, "dataset", str)
            self.weights = get_field(origin, "weights", str)
            self.venice_weights = get_field(origin, "venice", str)
            tested_samples_hash = get_field(origin, "samples", str, default=None)
            self.weights_digest = get_field(origin, "weights_digest", str, default=None)
        test_set = load_test_set(dataset_source, stored_metrics["protocol"])
        super().__init__(test_set, directory / PREDICTIONS_FILE)
        self.name = directory.name
        has_same_samples = tested_samples_hash in (None, test_set.samples_hash)
        if not (has_same_samples and _are_metrics_equal(stored_metrics, self.metrics)):
            raise InputError(
                f"{directory}: {dataset_source} or the predictions have changed since this test, "
                "so its metrics are out of date. Run `hdc-venice test` again"
            )
        self.metrics = stored_metrics | self.metrics

    def require_tested_weights(self) -> None:
        """Raise `InputError` if the weight files have changed since the test."""
        current_digest = hash_weights(self.weights, self.venice_weights)
        names = [name for name in (self.weights, self.venice_weights) if name]
        if self.weights_digest:
            has_changed = current_digest != self.weights_digest
        else:  # Without a stored digest, compare timestamps.
            test_time = (self.directory / ORIGIN_FILE).stat().st_mtime
            paths = filter(Path.is_file, map(Path, names))
            has_changed = any(path.stat().st_ctime > test_time for path in paths)
        if has_changed:
            raise InputError(
                f"{' or '.join(names)} has changed since this test. Run `hdc-venice test` again "
                "for a report on the new weights"
            )


def _are_metrics_equal(stored: object, recomputed: object) -> bool:
    """Compare nested metrics, ignoring keys that only one of them has."""
    if isinstance(stored, dict) and isinstance(recomputed, dict):
        common_keys = stored.keys() & recomputed.keys()
        return all(_are_metrics_equal(stored[key], recomputed[key]) for key in common_keys)
    if isinstance(stored, float) and isinstance(recomputed, float):
        return math.isclose(stored, recomputed)
    return stored == recomputed


def read_test_results(run_directory: Path, load_test_set: LoadTestSet) -> list[TestResults]:
    """Return the results of each dataset that the run was tested on."""
    directories = sorted(path.parent for path in run_directory.glob(f"inference/*/{ORIGIN_FILE}"))
    if not directories:
        raise InputError(
            f"{run_directory}: contains no test results. Run `hdc-venice test` with it as "
            "OUTPUT_DIR, or give the path of a predictions file"
        )
    return [TestResults(directory, load_test_set) for directory in directories]


def read_losses(run_directory: Path) -> dict[str, dict[int, float]]:
    """Return each loss by iteration, from detectron2's log.

    If a resumed run repeated an iteration, the later value is used.
    """
    log_path = run_directory / "metrics.json"
    losses: dict[str, dict[int, float]] = {}
    if not log_path.exists():
        return losses
    for _, line in read_numbered_lines(log_path):
        try:
            entry = parse_json(line)
        except InputError:  # A killed run can leave an incomplete line.
            continue
        for name, value in entry.items():
            if name.startswith("loss"):
                losses.setdefault(name, {})[entry["iteration"]] = value
    return losses


def read_config_values(run_directory: Path) -> dict[str, str]:
    """Return the run's config as text by dotted key. It is empty if there is no readable one."""
    try:
        # This loader constructs only strings, lists and dictionaries.
        config = yaml.load(read_text(run_directory / "config.yaml"), yaml.BaseLoader)
    except (InputError, yaml.YAMLError):
        return {}
    return dict(_flatten_config(config)) if isinstance(config, dict) else {}


def _flatten_config(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", str(value).replace("'", "")
