"""Writing, parsing and scoring a predictions file."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from hdc_venice.data import Dataset, Record, load_dataset, masks
from hdc_venice.data.codecs.shapes import parse_rle
from hdc_venice.data.fields import get_field
from hdc_venice.data.images import ImageSizeCache
from hdc_venice.data.record import Rle, Size, ValidationReport
from hdc_venice.data.survey import check_targets
from hdc_venice.metrics.scorer import RlePrediction, Scorer, join_rows
from hdc_venice.metrics.summary import COUNTS_MISSING
from hdc_venice.utils.errors import InputError, format_list, prefix_errors
from hdc_venice.utils.files import StrPath, open_atomic, parse_json, read_numbered_lines

PREDICTIONS_FILE = "predictions.jsonl"
_MAX_COUNT = 1e15  # A predicted count of this magnitude or more is rejected as not finite.
_MAX_LISTED_CATEGORIES = 12


@contextlib.contextmanager
def open_merged_predictions(directory: Path, rank_paths: Iterable[Path]) -> Iterator[IO[bytes]]:
    """Open the predictions file in `directory`, for the caller to merge the ranks' files into.

    The write is atomic, and `rank_paths` are deleted only after it, so a crash loses no line.
    """
    with open_atomic(directory / PREDICTIONS_FILE) as file:
        yield file
    for path in rank_paths:
        path.unlink()


def format_prediction_line(
    record: Record, prediction: RlePrediction, without_venice: RlePrediction | None = None
) -> bytes:
    """Return a line of the predictions file.

    `without_venice` is the model's own prediction, if the Venice re-ranker replaced it.
    """
    entry: dict[str, object] = {
        "id": record.id,
        "no_target": prediction.no_target,
        "mask": prediction.mask,
    }
    if prediction.counts is not None:
        entry["counts"] = prediction.counts
    if without_venice:
        entry["without_venice"] = {
            "no_target": without_venice.no_target,
            "mask": without_venice.mask,
        }
    return json.dumps(entry).encode() + b"\n"


def score_predictions(
    dataset: Dataset | StrPath, predictions: StrPath, protocol: str | None = None
) -> dict[str, Any]:
    """Return the metrics of a file that has exactly one prediction for each sample of `dataset`."""
    scorer = Scorer(dataset if isinstance(dataset, Dataset) else load_dataset(dataset), protocol)
    validation_report = ValidationReport()
    check_targets(scorer.dataset, ImageSizeCache(), validation_report)
    validation_report.raise_if_errors()
    return scorer.compute_metrics(score_predictions_file(scorer, predictions))


def read_prediction_ids(predictions_path: StrPath) -> set[str]:
    sample_ids = set()
    for line_number, line in read_numbered_lines(predictions_path):
        with prefix_errors(f"{predictions_path}, line {line_number}"):
            sample_ids.add(str(get_field(parse_json(line), "id", str, int)))
    return sample_ids


def score_predictions_file(
    scorer: Scorer, predictions_path: StrPath, on_mask: Callable[[int, Rle], None] | None = None
) -> np.ndarray:
    """Return one row of `ROW_DTYPE` for each sample, in the dataset's order.

    Args:
        on_mask: called with each sample's index and its predicted mask at the comparison size.
    """
    dataset = scorer.dataset
    packed_rows = bytearray()
    pending_indices = {str(record.id): index for index, record in enumerate(dataset)}
    for line_number, line in read_numbered_lines(predictions_path):
        with prefix_errors(f"{predictions_path}, line {line_number}"):
            entry = parse_json(line)
            sample_id = str(get_field(entry, "id", str, int))
            if sample_id not in pending_indices:
                is_duplicate = any(str(record.id) == sample_id for record in dataset)
                cause = "occurs twice" if is_duplicate else f"is not in {dataset.name}"
                raise InputError(f"the id {sample_id!r:.60} {cause}")
            with prefix_errors(f"id {sample_id!r:.60}"):
                index = pending_indices.pop(sample_id)
                record = dataset[index]
                size = scorer.get_comparison_size(record)
                prediction = parse_prediction(entry, size, dataset.categories)
                packed_rows += scorer.compare_predictions(index, record, prediction).tobytes()
                if on_mask:
                    on_mask(index, masks.resize_rle(prediction.mask, size))
    if pending_indices:
        raise InputError(
            f"{predictions_path}: {len(pending_indices)} ids are missing: "
            f"{format_list(pending_indices)}. Every sample needs one prediction"
        )
    rows = join_rows([packed_rows])
    lacks_counts = rows["counts_correct"] == COUNTS_MISSING
    if lacks_counts.any() and not lacks_counts.all():
        first_id = dataset[int(lacks_counts.argmax())].id
        raise InputError(
            f"{predictions_path}: some lines have `counts`, but that of id {first_id!r} has none. "
            "Give `counts` on every line or on none"
        )
    return rows


def parse_prediction(entry: Any, size: Size, categories: Sequence[str]) -> RlePrediction:
    """Validate and convert one line's JSON value.

    Args:
        size: the size of the empty mask that is used if a no-target line has no `mask`.
        categories: the names for `counts`, if that is a list.
    """
    no_target = get_field(entry, "no_target", bool)
    if no_target and entry.get("mask") is None:
        mask = masks.create_empty(size)
    else:
        mask = parse_rle(get_field(entry, "mask", dict))
    counts = get_field(entry, "counts", dict, list, default=None)
    if isinstance(counts, list):
        if len(counts) != len(categories):
            raise InputError(
                f"a list of `counts` needs {len(categories)} numbers, one for each of: "
                f"{format_list(categories, _MAX_LISTED_CATEGORIES)}"
            )
        counts = dict(zip(categories, counts, strict=True))
    if counts and not all(map(_is_valid_count, counts.values())):
        raise InputError("`counts` must be finite numbers")
    return RlePrediction(mask, no_target, counts)


def _is_valid_count(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _MAX_COUNT
