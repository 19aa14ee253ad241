"""Matching box-only annotations to the masks that they bound.

Label Studio imports an annotation as one rectangle and one region per polygon, and exports each of
these as a separate annotation.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pycocotools import mask as coco

from hdc_venice.data.categories import normalize_category_name
from hdc_venice.data.coco import Id, Instance
from hdc_venice.data.geometry import compute_polygon_bounds
from hdc_venice.data.record import Box, Polygons, Rle
from hdc_venice.utils.errors import InputError, format_list

BoxMode = Literal["keep", "drop", "merge"]

# In pixels. Two boxes count as equal if no edge differs by more than this.
MAX_EDGE_DISTANCE = 1.0
MIN_MATCH_IOU = 0.8  # A box still matches a slightly edited mask down to this IoU.
# A box and a mask's bounding box are unrelated if their intersection is below this fraction of the
# smaller one. It is also the IoU from which an unmatched box is reported as ambiguous.
MIN_OVERLAP = 0.5


def match_boxes(
    instances: Mapping[Id, Instance], mode: BoxMode | None, *, is_label_studio: bool
) -> dict[Id, list[Id]]:
    """Map each box on an image that only bounds masks to the ids of those masks.

    Args:
        mode: the value of `--boxes`. With None, an ambiguous box raises `InputError`.
    """
    box_ids = [key for key, instance in instances.items() if isinstance(instance.shape, Box)]
    mask_ids = [key for key, instance in instances.items() if not isinstance(instance.shape, Box)]
    if mode == "keep" or not (box_ids and mask_ids):
        return {}
    corners = {key: _compute_corners(instance.shape) for key, instance in instances.items()}
    box_ids.sort(key=lambda key: _compute_area(corners[key]))
    boxes = np.array([corners[key] for key in box_ids])[:, None]  # (B, 1, 4)
    mask_boxes = np.array([corners[key] for key in mask_ids])  # (M, 4)
    names = {key: normalize_category_name(instance.category) for key, instance in instances.items()}
    same_category = np.array([[names[key]] for key in box_ids]) == [names[key] for key in mask_ids]
    is_exact = _is_equal(boxes, mask_boxes)  # (B, M), like the following matrices
    # Pair the boxes one-to-one with the masks of their category that they bound exactly.
    is_pair = np.zeros_like(is_exact)
    for row, column in np.argwhere(is_exact & same_category):
        is_pair[row, column] = not (is_pair[row].any() or is_pair[:, column].any())
    smaller_area = np.minimum(_compute_area(boxes), _compute_area(mask_boxes))
    overlaps = _compute_intersection(boxes, mask_boxes) >= MIN_OVERLAP * smaller_area
    # A mask may have been relabeled without its box.
    is_candidate = (overlaps & same_category) | is_exact
    is_member = is_pair | (is_candidate & ~is_pair.any(0))

    matches: dict[Id, list[Id]] = {}
    for row, box_id in enumerate(box_ids):
        columns = np.flatnonzero(is_member[row])
        if not columns.size:
            continue
        member_ids = [mask_ids[column] for column in columns]
        union = np.r_[mask_boxes[columns, :2].min(0), mask_boxes[columns, 2:].max(0)]
        iou = _compute_iou(corners[box_id], union)
        if len(columns) == 1:
            is_match = is_pair[row].any() or iou >= MIN_MATCH_IOU
        else:  # The masks are components of one object, unless one of them fills the box alone.
            is_match = _is_equal(corners[box_id], union) and not is_pair[row].any()
        is_exclusive = (is_member[:, columns].sum(0) == 1).all()
        is_same_category = same_category[row, columns].all()
        if mode or (is_match and is_exclusive and is_same_category):
            matches[box_id] = member_ids
        elif is_label_studio or (iou >= MIN_OVERLAP and is_same_category):
            raise InputError(
                f"annotation {box_id} is only a box, and overlaps the masks of annotations "
                f"{format_list(member_ids)}, so the number of objects is ambiguous. Pass "
                "`--boxes drop` if each mask is an object and such boxes are left over from an "
                "import, `--boxes merge` if the masks in a box are one object, or `--boxes keep` "
                "if each box is another object"
            )
    return matches


def _compute_corners(shape: Polygons | Rle) -> np.ndarray:
    """Return the bounding box as x1, y1, x2, y2."""
    if isinstance(shape, dict):
        x, y, width, height = coco.toBbox(shape)
        return np.array([x, y, x + width, y + height])
    return np.concatenate(compute_polygon_bounds(shape))


def _is_equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.abs(first - second).max(-1) <= MAX_EDGE_DISTANCE


def _compute_area(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).prod(-1)


def _compute_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    return (bottom_right - top_left).clip(0).prod(-1)


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    intersection = _compute_intersection(first, second)
    return float(intersection / (_compute_area(first) + _compute_area(second) - intersection))
