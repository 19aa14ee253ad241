"""From a binary mask to its connected components, bounding box and polygons."""

import cv2
import numpy as np
from pycocotools import mask as coco

from hdc_venice.data import masks
from hdc_venice.utils.components import label_mask_components

# The highest label of `label_components`. An untrained model's mask can have thousands of
# components.
MAX_COMPONENTS = 100
# `trace_polygons` tries these tolerances, in pixels, until the IoU between the simplified polygons
# and the mask reaches `MIN_POLYGON_IOU`.
SIMPLIFICATION_TOLERANCES = (3.0, 1.5, 0.9, 0.6, 0)
MIN_POLYGON_IOU = 0.99
_PARENT_COLUMN = 3  # The column of a contour's parent in the hierarchy of `cv2.findContours`.
Corners = tuple[float, float, float, float]


def label_components(mask: np.ndarray) -> np.ndarray:
    """Label the 8-connected components of an (H, W) bool mask.

    Returns:
        (H, W) uint8: 0 for the background, and from 1 in order of decreasing area. Components
        beyond `MAX_COMPONENTS` share the last label.
    """
    label_map = label_mask_components(mask)
    areas = np.bincount(label_map[label_map > 0], minlength=1)
    label_count = len(areas)
    order = 1 + np.argsort(-areas[1:], kind="stable")
    ranks = np.zeros(label_count, np.uint8)
    ranks[order] = np.arange(1, label_count).clip(max=MAX_COMPONENTS)
    return ranks[label_map]


def compute_box(mask: np.ndarray) -> Corners:
    """Return a mask's bounding box as x1, y1, x2, y2, at the outer edges of its pixels."""
    x, y, width, height = map(float, cv2.boundingRect(mask.view(np.uint8)))
    return x, y, x + width, y + height


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return a (K, 2) polygon of x and y for each connected component of an (H, W) bool mask.

    They are simplified as far as `MIN_POLYGON_IOU` allows, so that they are easy to edit.
    """
    left, top, right, bottom = map(int, compute_box(mask))
    crop = mask[top:bottom, left:right]
    if not crop.size:
        return []
    components = _trace_rings(crop)
    mask_rle = masks.encode(crop)
    for tolerance in SIMPLIFICATION_TOLERANCES:
        polygons = [
            _connect_holes([_simplify_ring(ring, tolerance) for ring in rings])
            for rings in components
        ]
        rles = coco.frPyObjects([polygon.ravel().tolist() for polygon in polygons], *crop.shape)
        if coco.iou([coco.merge(rles)], [mask_rle], [0]) >= MIN_POLYGON_IOU:
            break
    return [polygon + np.array([left, top]) for polygon in polygons]


def join_polygons(polygons: list[np.ndarray]) -> np.ndarray:
    """Join an object's polygons into one, with zero-width seams between their nearest vertices."""
    joined, *others = polygons
    for polygon in others:
        start = _find_nearest_vertex(joined, polygon.mean(0))
        ring = np.roll(polygon, -_find_nearest_vertex(polygon, joined[start]), 0)
        joined = np.concatenate([joined[: start + 1], ring, ring[:1], joined[start:]])
    return joined


def is_solid_region(mask: np.ndarray) -> bool:
    """Whether a mask is one 4-connected component that has no hole and is not a straight line."""
    left, top, right, bottom = map(int, compute_box(mask))
    padded = np.pad(mask[top:bottom, left:right], 1)
    is_line = min(right - left, bottom - top) <= 1
    return _is_4_connected(padded) and _is_4_connected(~padded) and not is_line


def _is_4_connected(mask: np.ndarray) -> bool:
    return bool(label_mask_components(mask, connectivity=4).max() == 1)


def _find_nearest_vertex(polygon: np.ndarray, point: np.ndarray) -> int:
    return int(np.square(polygon - point).sum(1).argmin())


def _trace_rings(mask: np.ndarray) -> list[list[np.ndarray]]:
    """Return each component's outline followed by its holes, along the pixels' edges."""
    # OpenCV follows the pixels' centers. At twice the size, those round to the edges.
    upsampled = mask.repeat(2, 0).repeat(2, 1).view(np.uint8)
    contours, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = hierarchy[0, :, _PARENT_COLUMN].tolist()
    rings = [(contour[:, 0] + 1) // 2 for contour in contours]
    # Remove consecutive duplicate vertices.
    rings = [ring[(ring != np.roll(ring, 1, 0)).any(1)] for ring in rings]
    components = {index: [rings[index]] for index, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            components[parent].append(ring)
    return list(components.values())


def _simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    if not tolerance:
        return ring
    simplified = cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0]
    return simplified if len(simplified) >= 3 else ring


def _connect_holes(rings: list[np.ndarray]) -> np.ndarray:
    """Connect each hole to the outline by a zero-width seam, as a COCO polygon has no holes."""
    outline, *holes = rings
    paths = [[vertex[None]] for vertex in outline]
    for hole in holes:
        nearest = _find_nearest_vertex(outline, hole[0])
        paths[nearest] += [hole, hole[:1], outline[nearest][None]]
    return np.concatenate([points for path in paths for points in path])
