"""Writing the files of a tested run without a model, and reading the data of a report."""

import json
import re
from typing import NamedTuple

import numpy as np

from hdc_venice.data import Record, Target, masks
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.record import Rle
from hdc_venice.metrics import score_predictions
from hdc_venice.report import runs
from hdc_venice.utils.files import write_json
from tests.support import write_lines

MARKUP = r"<script>alert(1)</script> $\frac$"  # HTML and TeX that a report must show as plain text.


def make_rectangle_mask(left, width=20):
    mask = np.zeros((128, 128), bool)
    mask[10:30, left : left + width] = True
    return masks.encode(mask)


class OutcomeCase(NamedTuple):
    """A sample, with the outcome (correct, or a type of error) that a report must assign to it."""

    gt_masks: tuple[Rle, ...]
    predicted_mask: Rle | None
    outcome: str


LEFT = make_rectangle_mask(0)
MIDDLE = make_rectangle_mask(40)
RIGHT = make_rectangle_mask(80)
OUTCOME_CASES = [
    OutcomeCase((LEFT,), LEFT, "right"),
    OutcomeCase((), None, "right"),
    OutcomeCase((LEFT,), None, "missed"),
    OutcomeCase((), LEFT, "false alarm"),
    OutcomeCase((LEFT,), MIDDLE, "wrong object"),
    OutcomeCase((LEFT, MIDDLE), RIGHT, "wrong object"),
    OutcomeCase((LEFT, MIDDLE), LEFT, "wrong count"),
    OutcomeCase((LEFT, MIDDLE), masks.compute_union(LEFT, MIDDLE, RIGHT), "wrong count"),
    OutcomeCase((LEFT,), make_rectangle_mask(0, width=5), "poor outline"),
    OutcomeCase((LEFT,), make_rectangle_mask(0, width=60), "poor outline"),
]


def write_predictions(path, records, predicted_masks=None):
    """Write a predictions file. By default it predicts no target for every record."""
    predicted_masks = predicted_masks or [None] * len(records)
    entries = [
        {"id": record.id, "no_target": mask is None, "mask": mask}
        for record, mask in zip(records, predicted_masks, strict=True)
    ]
    return write_lines(path, entries)


def write_run(directory, records, *, name="custom", with_samples_hash=False, predicted_masks=None):
    """Write the test results of a run. By default it predicts no target for every record."""
    dataset_path = directory / f"{name}.jsonl"
    write_jsonl(dataset_path, records)
    results_directory = directory / "inference" / name
    results_directory.mkdir(parents=True)
    predictions_path = results_directory / "predictions.jsonl"
    write_predictions(predictions_path, records, predicted_masks)
    metrics = score_predictions(dataset_path, predictions_path)
    write_json(results_directory / "metrics.json", metrics)
    origin = {"dataset": str(dataset_path), "weights": "missing.pth", "venice": ""}
    if with_samples_hash:
        origin["samples"] = runs.TestSet(str(dataset_path)).samples_hash
    write_json(results_directory / "origin.json", origin)
    return directory


def write_outcome_run(directory, image_path, repeats=1):
    """Write a run whose samples are `OUTCOME_CASES`, and return its records."""
    cases = OUTCOME_CASES * repeats
    records = [
        Record(index, str(image_path), f"case {index} {MARKUP}", tuple(map(Target, case.gt_masks)))
        for index, case in enumerate(cases)
    ]
    write_run(directory, records, predicted_masks=[case.predicted_mask for case in cases])
    return records


def read_page_data(path):
    """Return a report's embedded JSON blocks: one per test set, then one with images and masks."""
    blocks = re.findall(r'<script type="application/json"[^>]*>(.*?)</script>', path.read_text())
    return [json.loads(block) for block in blocks]
