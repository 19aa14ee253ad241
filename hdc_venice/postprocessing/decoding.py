"""`MaskDecoder`: turns any of the masks that a model offers for one expression into objects.

A query is one of the model's object predictions, with its own mask and score. Venice is the
optional re-ranker that can replace the model's mask by another candidate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from hdc_venice.data.codecs.contours import Corners, compute_box
from hdc_venice.data.record import UNCATEGORIZED
from hdc_venice.postprocessing.cleaning import clean_logits
from hdc_venice.postprocessing.partition import partition_mask, resize_logits

MIN_OBJECT_SCORE = 0.02  # Mask cleaning removes the queries with a lower score.
# As in SAM, a mask's stability is the IoU of its versions at a higher and a lower logit threshold.
STABILITY_OFFSET = 1.0
MIN_STABILITY = 0.65  # `locate_queries` skips less stable masks.


@dataclass(frozen=True)
class PredictedObject:
    """One of the objects that the expression refers to."""

    mask: np.ndarray  # (H, W) bool at the image's size.
    score: float  # The model's probability that the expression refers to it.
    category: str = UNCATEGORIZED

    @property
    def box(self) -> Corners:
        """x1, y1, x2 and y2."""
        return compute_box(self.mask)


class MaskChoice(NamedTuple):
    """A mask of the model, of Venice or of a single query."""

    logits: np.ndarray  # (h, w) float32
    is_member: np.ndarray  # (Q) bool: the queries that the mask can consist of.
    no_target: bool


class InstanceQueries(NamedTuple):
    """The Q objects that a model found. Q is 0 for a model that predicts no instances."""

    logits: np.ndarray  # (Q, h, w) float32
    scores: np.ndarray  # (Q) the probability that the expression refers to each.
    categories: list[str]
    are_proposals: bool  # Whether the model's mask is a union of some of them.
    other_count: int = 0  # The number of trailing queries that are never part of the model's mask.


class DecodedMask(NamedTuple):
    mask: np.ndarray  # (H, W) bool
    instances: tuple[PredictedObject, ...]


@dataclass(frozen=True)
class MaskDecoder:
    """The queries of one expression, and the settings with which `Predictor` makes its masks."""

    size: tuple[int, int]  # The image's height and width.
    queries: InstanceQueries
    default_choice: MaskChoice  # The model's prediction without Venice.
    mask_threshold: float
    clean_masks: bool
    keeps_best_object: bool  # Whether the best object is returned even with a score near 0.

    def decode_mask(self, choice: MaskChoice, *, keeps_all_objects: bool = False) -> DecodedMask:
        """Clean, resize, threshold and partition the mask of `choice`."""
        if choice.no_target:
            return DecodedMask(np.zeros(self.size, bool), ())
        logits = choice.logits - to_logit(self.mask_threshold)
        is_member = choice.is_member
        if self.clean_masks:
            if not keeps_all_objects:
                is_member = self._select_likely_queries(is_member)
            logits = self._clean_logits(logits, is_member, choice.is_member & ~is_member)
        mask = (resize_logits(logits, self.size) > 0).copy()  # The copy is row-major.
        return DecodedMask(mask, build_instances(mask, logits, self.queries, is_member))

    def list_queries_at(self, column: int, row: int) -> list[MaskChoice]:
        """Return each query that covers a pixel of the image, in descending order of its logit."""
        query_count, height, width = self.queries.logits.shape
        center = (
            (column + 0.5) * width / self.size[1] - 0.5,
            (row + 0.5) * height / self.size[0] - 0.5,
        )
        values = np.array(
            [cv2.getRectSubPix(x, (1, 1), center).item() for x in self.queries.logits]
        )
        return [
            MaskChoice(self.queries.logits[index], np.arange(query_count) == index, no_target=False)
            for index in np.argsort(-values, kind="stable")
            if values[index] > to_logit(self.mask_threshold)
        ]

    def locate_queries(self) -> list[tuple[float, float]]:
        """Return x and y, in pixels of the image, deep inside the region in which each query has
        the highest logit. In descending order of stability, down to `MIN_STABILITY`."""
        logits = self.queries.logits
        _, height, width = logits.shape
        max_logits = logits.max(0, initial=to_logit(self.mask_threshold))
        outer_areas = (logits > -STABILITY_OFFSET).sum((1, 2))
        stabilities = (logits > STABILITY_OFFSET).sum((1, 2)) / outer_areas.clip(min=1)
        points = []
        for index in np.argsort(-stabilities, kind="stable"):
            region = np.pad(logits[index] == max_logits, 1).astype(np.uint8)
            distances = cv2.distanceTransform(region, cv2.DIST_L2, 3)[1:-1, 1:-1]
            _, max_distance, _, (column, row) = cv2.minMaxLoc(distances)
            if max_distance > 0 and stabilities[index] >= MIN_STABILITY:
                x = (column + 0.5) * self.size[1] / width
                y = (row + 0.5) * self.size[0] / height
                points.append((x, y))
        return points

    def _select_likely_queries(self, is_member: np.ndarray) -> np.ndarray:
        """Return `is_member` without the queries whose score is too low."""
        scores = self.queries.scores
        min_score = MIN_OBJECT_SCORE
        if self.keeps_best_object or not self.queries.are_proposals:
            min_score = min(min_score, scores[is_member].max(initial=0))
        return is_member & (scores >= min_score)

    def _clean_logits(
        self, logits: np.ndarray, is_member: np.ndarray, is_dropped: np.ndarray
    ) -> np.ndarray:
        """Remove the pixels of the `is_dropped` queries, and apply `clean_logits`."""
        member_logits = self._resize_queries(is_member, logits.shape)
        if self.queries.are_proposals and is_dropped.any():
            kept_logits = member_logits.max(0, initial=-np.inf)
            dropped_logits = self._resize_queries(is_dropped, logits.shape).max(0)
            is_removed = (dropped_logits > kept_logits) & (kept_logits <= 0)
            logits = np.where(is_removed, -np.abs(logits), logits)
        return clean_logits(logits, member_logits > to_logit(self.mask_threshold))

    def _resize_queries(self, is_selected: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """Resize the selected queries' logits to `size`, which is larger if SAM refined a mask."""
        resized = [resize_logits(logits, size) for logits in self.queries.logits[is_selected]]
        return np.array(resized, np.float32).reshape(-1, *size)


def build_instances(
    mask: np.ndarray, mask_logits: np.ndarray, queries: InstanceQueries, is_member: np.ndarray
) -> tuple[PredictedObject, ...]:
    """Partition `mask` among the `is_member` queries. See `partition_mask`."""
    indices = np.flatnonzero(is_member)
    scores = queries.scores[indices]
    masks = partition_mask(mask, mask_logits, queries.logits[indices], scores)
    return tuple(
        PredictedObject(instance_mask, float(scores[index]), queries.categories[indices[index]])
        for index, instance_mask in masks.items()
    )


def to_logit(probability: float) -> float:
    return math.log(probability / (1 - probability))
