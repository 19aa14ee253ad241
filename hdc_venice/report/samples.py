"""The samples of a report: the data from which report.js draws them, and those in its galleries."""

import collections
import functools
import io
import itertools
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from hdc_venice.data.images import read_reduced_image
from hdc_venice.data.record import Rle
from hdc_venice.report.drawing import resize_for_display
from hdc_venice.report.failures import MIN_CORRECT_IOU, OUTCOME_DESCRIPTIONS
from hdc_venice.report.runs import ScoredPredictions, TestSet
from hdc_venice.utils.progress import show_progress
from hdc_venice.visualization.overlay import format_data_uri, resize_to_fit

MAX_GALLERY_ITEMS = 8
# One run wins a sample against another if its IoU is higher by more than this.
MIN_IOU_CHANGE = 0.01
# The longer edge of the images in a page is sqrt(MAX_TOTAL_PIXELS / the number of images), clamped
# to this range, which bounds the page's size.
MIN_IMAGE_SIZE = 160
MAX_IMAGE_SIZE = 640
MAX_TOTAL_PIXELS = 1500 * 384**2
NUM_THREADS = 4  # For reading images.
WEBP_QUALITY = 60
WEBP_EFFORT = 1  # Pillow's `method`, from 0 (fastest) to 6 (smallest file).


class ImageEntry(TypedDict):
    uri: str
    width: int
    height: int


class PredictionEntry(TypedDict):
    iou: float  # In percent.
    outcome: str
    mask: int | None  # An index into `SampleStore.mask_counts`, or None for "no target".
    change: int  # 1 if the first run wins the sample against this one, -1 if it loses, else 0.


class SampleEntry(TypedDict):
    id: str
    expression: str
    imageName: str
    image: int  # An index into `SampleStore.images`.
    targets: list[int]  # Indices into `SampleStore.mask_counts`, as is `ignored`.
    ignored: int | None
    predictions: list[PredictionEntry]


class SampleStore:
    """The images and masks of a page. Each is stored once, however many samples have it."""

    def __init__(self, test_sets: Iterable[TestSet]) -> None:
        paths_by_key = {
            key: path
            for test_set in test_sets
            for key, path in zip(test_set.image_keys, test_set.dataset.images, strict=True)
        }
        self._image_indices = {key: index for index, key in enumerate(paths_by_key)}
        self._mask_indices: dict[str, int] = {}
        size = math.isqrt(MAX_TOTAL_PIXELS // len(paths_by_key))
        size = min(max(size, MIN_IMAGE_SIZE), MAX_IMAGE_SIZE)
        with ThreadPoolExecutor(NUM_THREADS) as pool:
            entries = pool.map(functools.partial(_encode_image, size=size), paths_by_key.values())
            self.images = list(show_progress(entries, "Reading images", total=len(paths_by_key)))

    @property
    def mask_counts(self) -> list[str]:
        """The `counts` of each COCO RLE, which has the size of its sample's stored image."""
        return list(self._mask_indices)

    def add_samples(
        self, test_set: TestSet, prediction_sets: Sequence[ScoredPredictions]
    ) -> list[SampleEntry]:
        """Store the masks of each sample, and return the entries that refer to them."""
        changes = [compute_changes(prediction_sets[0], other) for other in prediction_sets]
        entries = []
        for index, record in enumerate(show_progress(test_set.dataset, "Storing masks")):
            image_key = test_set.image_keys[test_set.dataset.image_indices[index]]
            image_index = self._image_indices[image_key]
            add_mask = functools.partial(self._add_mask, self.images[image_index])
            predictions = [
                PredictionEntry(
                    iou=_round_iou(scored.ious[index]),
                    outcome=scored.outcomes[index],
                    mask=None if scored.rows["no_target"][index] else add_mask(scored.masks[index]),
                    change=int(run_changes[index]),
                )
                for scored, run_changes in zip(prediction_sets, changes, strict=True)
            ]
            ignored = add_mask(test_set.scorer.draw_ignored_mask(record)) if record.ignore else None
            entries.append(
                SampleEntry(
                    id=str(record.id),
                    expression=record.expression,
                    imageName=Path(record.image).name,
                    image=image_index,
                    targets=[add_mask(mask) for mask in test_set.gt_masks[index]],
                    ignored=ignored,
                    predictions=predictions,
                )
            )
        return entries

    def _add_mask(self, image: ImageEntry, mask: Rle) -> int:
        counts = resize_for_display(mask, (image["height"], image["width"]))["counts"]
        return self._mask_indices.setdefault(counts, len(self._mask_indices))


def _encode_image(path: str, size: int) -> ImageEntry:
    image = read_reduced_image(path, size)
    image = resize_to_fit(image, min(size, max(image.size)))
    buffer = io.BytesIO()
    image.save(buffer, "webp", quality=WEBP_QUALITY, method=WEBP_EFFORT)
    uri = format_data_uri(buffer.getvalue(), "image/webp")
    return ImageEntry(uri=uri, width=image.width, height=image.height)


def _round_iou(iou: float) -> float:
    """Round to a tenth of a percent, but never up to `MIN_CORRECT_IOU`."""
    percent = round(100 * float(iou), 1)
    return percent if iou >= MIN_CORRECT_IOU else min(percent, 100 * MIN_CORRECT_IOU - 0.1)


def compute_changes(predictions: ScoredPredictions, baseline: ScoredPredictions) -> np.ndarray:
    """Return (N): 1 where `predictions` wins against `baseline`, -1 where it loses, else 0."""
    iou_changes = predictions.ious - baseline.ious
    return np.sign(iou_changes).astype(int) * (np.abs(iou_changes) > MIN_IOU_CHANGE)


class Gallery(NamedTuple):
    sample_count: int  # Including the samples that are not shown.
    shown_indices: list[int]


def select_outcome_galleries(predictions: ScoredPredictions) -> dict[str, Gallery]:
    """For each outcome, select samples evenly from the lowest IoU to the highest."""
    sorted_indices = np.argsort(predictions.ious, kind="stable")
    sorted_outcomes = np.array(predictions.outcomes)[sorted_indices]
    galleries = {}
    for outcome in OUTCOME_DESCRIPTIONS:
        indices = sorted_indices[sorted_outcomes == outcome]
        item_count = min(MAX_GALLERY_ITEMS, len(indices))
        positions = np.linspace(0, len(indices) - 1, item_count).round().astype(int)
        galleries[outcome] = Gallery(len(indices), indices[positions].tolist())
    return galleries


def select_wins(
    winner: ScoredPredictions, loser: ScoredPredictions, image_indices: Sequence[int]
) -> Gallery:
    """Select the samples with the largest IoU gains of `winner`, from each type of win in turn.

    A type is a pair of outcomes. The largest wins overall would nearly all be of one type, as a
    correct "no target" gains the whole IoU. Each image is shown once.
    """
    win_count = int((compute_changes(winner, loser) > 0).sum())
    indices_by_type = collections.defaultdict(list)
    for index in np.argsort(loser.ious - winner.ious, kind="stable")[:win_count].tolist():
        indices_by_type[loser.outcomes[index], winner.outcomes[index]].append(index)
    indices_by_image: dict[int, int] = {}
    for index in itertools.chain.from_iterable(itertools.zip_longest(*indices_by_type.values())):
        if index is not None:
            indices_by_image.setdefault(image_indices[index], index)
    return Gallery(win_count, list(indices_by_image.values())[:MAX_GALLERY_ITEMS])
