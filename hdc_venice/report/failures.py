"""Classifying each prediction as correct or as a type of failure, from the masks alone."""

from collections.abc import Sequence

import numpy as np

from hdc_venice.data import Record, masks
from hdc_venice.data.record import Rle
from hdc_venice.metrics import Scorer
from hdc_venice.utils.components import label_mask_components

MIN_CORRECT_IOU = 0.5
# A connected component outside the targets counts as an extra object if its area is at least this
# fraction of the mean target area.
MIN_EXTRA_AREA_FRACTION = 0.25
OUTCOME_DESCRIPTIONS = {
    "missed": 'There is a target, but the prediction is "none" or empty.',
    "false alarm": 'There is no target, but the prediction is not "none".',
    "wrong object": "The mask lies mostly elsewhere, and covers less than half of each target.",
    "wrong count": "The mask covers at least half of some targets but not of others, or has an "
    "extra part elsewhere of at least a quarter of a target's size. The IoU can be 50 or more.",
    "poor outline": "The mask is on the targets, but its IoU is under 50.",
    "right": "The IoU is at least 50, with no target left out and no extra object. Or there is no "
    'target, and the prediction is "none".',
}


def classify_prediction(
    scorer: Scorer, record: Record, gt_masks: Sequence[Rle], mask: Rle, row: np.void, iou: float
) -> str:
    """Return a key of `OUTCOME_DESCRIPTIONS`.

    Args:
        gt_masks, mask: each target's mask and the predicted one, at the scorer's comparison size.
        row, iou: the sample's row of `ROW_DTYPE`, and its IoU.
    """
    if not record.targets:
        return "right" if row["no_target"] else "false alarm"
    if row["no_target"] or not row["predicted_area"]:
        return "missed"
    mask = scorer.fill_box_targets(mask, record)
    is_half_covered = [
        2 * masks.compute_intersection_area(mask, gt_mask) >= masks.compute_area(gt_mask)
        for gt_mask in gt_masks
        if masks.compute_area(gt_mask)
    ]
    if not any(is_half_covered) and 2 * row["intersection_area"] < row["predicted_area"]:
        return "wrong object"
    if any(is_half_covered) and not all(is_half_covered):
        return "wrong count"
    min_extra_area = MIN_EXTRA_AREA_FRACTION * row["target_area"] / len(gt_masks)
    if row["predicted_area"] - row["intersection_area"] >= min_extra_area:
        allowed_mask = masks.compute_union(*gt_masks, scorer.draw_ignored_mask(record))
        if _has_extra_component(mask, allowed_mask, min_extra_area):
            return "wrong count"
    return "right" if iou >= MIN_CORRECT_IOU else "poor outline"


def _has_extra_component(mask: Rle, allowed_mask: Rle, min_area: float) -> bool:
    """Whether `mask` has several connected components, one of which is an extra object.

    Such a component has at least `min_area` pixels, and under a tenth of them in `allowed_mask`.
    """
    # Decoded masks are column-major, so their transposes are contiguous.
    label_map = label_mask_components(masks.decode(mask).T)
    if label_map.max() < 2:
        return False
    is_allowed = masks.decode(allowed_mask).T
    label_count = int(label_map.max()) + 1
    areas = np.bincount(label_map[label_map > 0], minlength=label_count)[1:]
    allowed_areas = np.bincount(label_map[is_allowed], minlength=label_count)[1:]
    is_extra = (areas >= min_area) & (10 * allowed_areas < areas)
    return bool(is_extra.any())
