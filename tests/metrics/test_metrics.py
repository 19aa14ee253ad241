"""The `score` command, the scorer and the bootstrap."""

import json
import random
from collections import defaultdict
from statistics import mean
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from hdc_venice.data import Dataset, Record, Target, masks
from hdc_venice.metrics import RlePrediction, Scorer, score_predictions
from hdc_venice.metrics.bootstrap import bootstrap_mean
from hdc_venice.metrics.scorer import join_rows
from tests.support import write_lines


class StripeSample(NamedTuple):
    """A sample whose masks are stripes of 10 rows, given as (start, stop) columns."""

    gt_columns: tuple[int, int] | None
    predicted_columns: tuple[int, int]
    no_target: bool  # Whether the prediction is "no target".


# The tests' expected values for these samples are those of the official evaluator.
WORKED_EXAMPLE = [
    StripeSample((0, 10), (0, 8), no_target=False),
    StripeSample((0, 20), (10, 30), no_target=False),
    StripeSample((0, 10), (0, 15), no_target=True),
    StripeSample((0, 10), (0, 10), no_target=False),
    StripeSample(None, (0, 5), no_target=True),
    StripeSample(None, (0, 4), no_target=False),
    StripeSample(None, (0, 0), no_target=False),
]
CORRECT_TARGET = StripeSample((0, 9), (0, 9), no_target=False)
CORRECT_NO_TARGET = StripeSample(None, (0, 0), no_target=True)


def make_stripe_mask(columns, size=(480, 480)):
    mask = np.zeros(size, bool)
    mask[:10, slice(*columns)] = True
    return masks.encode(mask)


@pytest.fixture
def score_command(tmp_path, cli):
    """Runs `score` on `samples`, after `edit` has transformed the list of prediction entries."""

    def run_score(samples, *options, edit=list, size=(480, 480)):
        height, width = size
        Image.new("RGB", (width, height)).save(tmp_path / "image.png")
        records = []
        entries = []
        for index, sample in enumerate(samples):
            targets = []
            if sample.gt_columns:
                targets.append({"segmentation": make_stripe_mask(sample.gt_columns, size)})
            records.append({"image": "image.png", "expression": "x", "targets": targets})
            mask = make_stripe_mask(sample.predicted_columns, size)
            entries.append({"id": index, "no_target": sample.no_target, "mask": mask})
        dataset_path = write_lines(tmp_path / "dataset.jsonl", records)
        predictions_path = write_lines(tmp_path / "predictions.jsonl", edit(entries))
        return cli("score", "--dataset", dataset_path, "--predictions", predictions_path, *options)

    return run_score


def update_first_entry(**changes):
    return lambda entries: [entries[0] | changes, *entries[1:]]


@pytest.mark.parametrize("protocol", ["official", "original"])
def test_score_matches_the_worked_example(score_command, protocol):
    metrics = score_command(WORKED_EXAMPLE, "--protocol", protocol, edit=reversed).json()
    by_targets = metrics.pop("by_targets")
    del metrics["by_size"], metrics["by_category"]
    assert metrics.pop("protocol") == protocol
    assert metrics.pop("C-acc") is None
    expected = {
        "samples": 7,
        "gIoU": 100 * 47 / 15 / 7,
        "cIoU": 100 * 280 / 690,
        "N-acc": 100 / 3,
        "T-acc": 75,
        "always_none": 100 * 3 / 7,
        "empty_masks": 100 * 3 / 7,  # Two have `no_target` set, and the last mask is empty.
        "Pr@0.7": 50,
        "Pr@0.8": 50,
        "Pr@0.9": 25,
    }
    assert metrics == pytest.approx(expected, rel=1e-14)
    assert [group["samples"] for group in by_targets.values()] == [3, 4, 0]
    assert by_targets["one"]["gIoU"] == pytest.approx(100 * (0.8 + 1 / 3 + 1) / 4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([CORRECT_TARGET, CORRECT_TARGET, CORRECT_NO_TARGET], [100] * 5),
        ([CORRECT_TARGET], [100, 100, None, 100, 100]),
        ([CORRECT_NO_TARGET], [100, None, 100, None, None]),
    ],
)
def test_score_gives_null_for_metrics_without_samples(score_command, samples, expected):
    metrics = score_command(samples).json()
    assert [metrics[key] for key in ("gIoU", "cIoU", "N-acc", "T-acc", "Pr@0.7")] == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda entries: entries[:-1], "1 ids are missing: 6"),
        (lambda entries: [*entries, entries[2] | {"id": "2"}], "line 8: the id '2' occurs twice"),
        (lambda entries: [*entries, entries[2] | {"id": 70}], "'70' is not in"),
        (
            update_first_entry(mask=make_stripe_mask((0, 1), (240, 240))),
            "line 1: id '0': the mask is 240 wide",
        ),
        (update_first_entry(mask=None), "`mask`"),
        (update_first_entry(no_target="false"), "`no_target` must be true or false"),
        (update_first_entry(counts={"object": 1}), "id 1 has none"),
    ],
)
def test_score_rejects_an_invalid_predictions_file(score_command, edit, message):
    assert score_command(WORKED_EXAMPLE, edit=edit).is_input_error("predictions.jsonl", message)


def test_score_accepts_the_official_size_only_under_that_protocol(score_command):
    samples = [StripeSample((0, 10), (0, 10), no_target=False)]
    size = (480, 240)
    use_official_size = update_first_entry(mask=make_stripe_mask((0, 20)))
    for edit in (list, use_official_size):
        result = score_command(samples, "--protocol", "official", edit=edit, size=size)
        assert result.json()["gIoU"] == 100
    assert score_command(samples, edit=use_official_size, size=size).is_input_error("480 wide")


def test_count_accuracy_rounds_half_to_even_and_ignores_no_target(score_command):
    counts_by_sample = [
        {"object": 1.49},
        [0.5],
        {"object": 1, "cat": -3},
        {"object": 1, "cat": 0.6},
        {},
        [-2],
        [0.51],
    ]

    def add_counts(entries):
        pairs = zip(entries, counts_by_sample, strict=True)
        return [entry | {"counts": counts} for entry, counts in pairs]

    metrics = score_command(WORKED_EXAMPLE, edit=add_counts).json()
    assert metrics["C-acc"] == pytest.approx(100 * 4 / 7)


class DenseSample(NamedTuple):
    gt_mask: np.ndarray
    predicted_mask: np.ndarray
    no_target: bool  # Whether the prediction is "no target".
    has_target: bool  # Whether the ground truth has a target.
    ref: int  # The id of the group of expressions that R-RefCOCO averages over.


class Overlap(NamedTuple):
    intersection: int
    union: int

    @property
    def iou(self):
        return self.intersection / self.union if self.union else 0.0


def compute_overlap(gt_mask, predicted_mask):
    return Overlap((gt_mask & predicted_mask).sum(), (gt_mask | predicted_mask).sum())


def compute_mean_percent(values):
    return 100 * mean(map(float, values)) if values else None


def compute_cumulative_iou(overlaps):
    union = sum(overlap.union for overlap in overlaps)
    return 100 * sum(overlap.intersection for overlap in overlaps) / union if union else None


def compute_grefcoco_reference(samples):
    overlaps = []
    target_ious = []
    for sample in samples:
        overlap = compute_overlap(sample.gt_mask, sample.predicted_mask)
        if sample.no_target:
            overlap = Overlap(0, overlap.union if sample.has_target else 0)
        overlaps.append(overlap)
        if sample.has_target:
            target_ious.append(overlap.iou)
    negative_hits = [sample.no_target for sample in samples if not sample.has_target]
    positive_hits = [not sample.no_target for sample in samples if sample.has_target]
    return {
        "gIoU": compute_mean_percent(target_ious + negative_hits),
        "cIoU": compute_cumulative_iou(overlaps),
        "N-acc": compute_mean_percent(negative_hits),
        "T-acc": compute_mean_percent(positive_hits),
        "Pr@0.7": compute_mean_percent([iou >= 0.7 for iou in target_ious]),
    }


def compute_reference_metrics(samples, evaluator):
    """Apply each benchmark's definitions to dense masks."""
    if evaluator == "grefcoco":
        return compute_grefcoco_reference(samples)
    positives = defaultdict(list)
    negatives = defaultdict(list)
    for sample in samples:
        group = sample.ref if evaluator == "rrefcoco" else 0  # Ref-ZOM pools all samples.
        predicted_mask = sample.predicted_mask & (not sample.no_target)
        overlaps_by_group = positives if sample.has_target else negatives
        overlaps_by_group[group].append(compute_overlap(sample.gt_mask, predicted_mask))
    miou = compute_mean_percent(
        [mean(float(overlap.iou) for overlap in overlaps) for overlaps in positives.values()]
    )
    negative_recall = compute_mean_percent(
        [mean(float(overlap.union == 0) for overlap in overlaps) for overlaps in negatives.values()]
    )
    if evaluator == "refzom":
        return {"mIoU": miou, "oIoU": compute_cumulative_iou(positives[0]), "Acc": negative_recall}
    robust_ious = [
        (compute_cumulative_iou(overlaps + negatives[group]) or 0) / 100
        for group, overlaps in positives.items()
    ]
    return {"mIoU": miou, "mRR": negative_recall, "rIoU": compute_mean_percent(robust_ious)}


def generate_dense_sample(rng):
    gt_mask, predicted_mask = rng.random((2, 4, 5)) < rng.choice([0, 0.5, 0.9], (2, 1, 1))
    has_target = bool(rng.random() < 0.6)
    no_target = bool(rng.random() < 0.3)
    ref = int(rng.integers(4))
    return DenseSample(gt_mask & has_target, predicted_mask, no_target, has_target, ref)


@pytest.mark.parametrize("evaluator", ["grefcoco", "refzom", "rrefcoco"])
def test_scorer_matches_the_reference_in_any_order(evaluator):
    rng = np.random.default_rng(0)
    for _ in range(60):
        samples = [generate_dense_sample(rng) for _ in range(rng.integers(1, 12))]
        records = []
        for index, sample in enumerate(samples):
            targets = (Target(masks.encode(sample.gt_mask)),) if sample.has_target else ()
            records.append(Record(index, "x", "x", targets, (4, 5), sample.ref))
        scorer = Scorer(Dataset("random", records, evaluator=evaluator))
        packed_rows = []
        for index, (record, sample) in enumerate(zip(records, samples, strict=True)):
            prediction = RlePrediction(masks.encode(sample.predicted_mask), sample.no_target)
            packed_rows.append(scorer.compare_predictions(index, record, prediction).tobytes())
        metrics = scorer.compute_metrics(join_rows(packed_rows))
        expected = compute_reference_metrics(samples, evaluator)
        assert {key: metrics[key] for key in expected} == pytest.approx(expected)
        random.Random(0).shuffle(packed_rows)
        assert json.dumps(scorer.compute_metrics(join_rows(packed_rows))) == json.dumps(metrics)


def test_bootstrap_mean_resamples_images_and_not_expressions():
    image_values = np.random.default_rng(0).normal(0.1, 0.2, 400)
    estimate = bootstrap_mean(image_values.repeat(25), np.arange(400).repeat(25))
    standard_error = 100 * image_values.std() / np.sqrt(400)
    assert estimate.mean == pytest.approx(100 * image_values.mean())
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * standard_error, rel=0.1)


def test_bootstrap_mean_gives_the_widest_interval_for_one_image():
    assert bootstrap_mean([0.1] * 9, [7] * 9) == pytest.approx((10, -100, 100))


def test_score_predictions_breaks_down_by_category_and_size(tmp_path):
    def make_square(size, category):
        return {"segmentation": [[0, 0, size, 0, size, size, 0, size]], "category": category}

    targets_by_sample = [
        [make_square(5, "cup")],
        [make_square(20, "cup"), make_square(10, "dog")],
        [make_square(50, "dog")],
        [],
    ]
    record = {"image": "none.png", "height": 100, "width": 100, "expression": "it"}
    records = [record | {"targets": targets} for targets in targets_by_sample]
    predicted_mask = np.zeros((100, 100), bool)
    predicted_mask[:10, :10] = True
    entry = {"no_target": False, "mask": masks.encode(predicted_mask)}
    entries = [entry | {"id": index} for index in range(len(records))]
    metrics = score_predictions(
        write_lines(tmp_path / "dataset.jsonl", records),
        write_lines(tmp_path / "predictions.jsonl", entries),
    )
    groups = metrics["by_size"] | metrics["by_category"]
    assert {name: (group["samples"], group["gIoU"]) for name, group in groups.items()} == {
        "small": (1, 25),
        "medium": (1, 25),
        "large": (1, 4),
        "cup": (2, 25),
        "dog": (2, pytest.approx(14.5)),
    }
