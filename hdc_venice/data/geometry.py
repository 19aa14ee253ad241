"""Checks for targets that are in the wrong units, or were drawn on another copy of the image.

An overhang is the distance by which a target extends past an edge of its image.
"""

import math

import numpy as np

from hdc_venice.data.record import Box, Polygons, Shape, Size, ValidationReport
from hdc_venice.utils.errors import InputError

# A target is an error if its overhang exceeds this fraction of the image's size, and most of its
# bounding box is outside the image.
MAX_OVERHANG = 0.5
# A target is suspicious if its overhang exceeds this fraction of the image's size.
SUSPICIOUS_OVERHANG = 0.1
MAX_ROUNDING_OVERHANG = 2  # In pixels. A box with at most this overhang still fits its image.
# A dataset is rejected if its suspicious targets exceed both this count and this fraction.
MAX_SUSPICIOUS_COUNT = 2
MAX_SUSPICIOUS_FRACTION = 0.2
# A wrong box format is reported only if more than this fraction of all boxes overhang.
MIN_OVERHANGING_FRACTION = 0.1
# A shape with all coordinates below this is taken to be normalized. It is above 1 because
# normalized coordinates exceed 1 slightly at the image's edges.
MAX_NORMALIZED_COORDINATE = 1.1
_COORDINATE_HINT = (
    "Give coordinates in pixels of this copy of the image, and a bbox as x, y, width, height"
)


def require_pixel_units(shape: Shape) -> None:
    """Reject polygons and boxes whose coordinates look normalized to the range from 0 to 1."""
    if not (isinstance(shape, list) and shape):
        return
    top_left, bottom_right = compute_polygon_bounds(shape)
    coordinates = shape.to_bbox() if isinstance(shape, Box) else [*top_left, *bottom_right]
    if (bottom_right > top_left).all() and np.abs(coordinates).max() < MAX_NORMALIZED_COORDINATE:
        raise InputError(
            "its coordinates are all from 0 to 1, like fractions of the image's size. Give them "
            "in pixels"
        )


def require_box_area(box: Box, area: object) -> None:
    """Reject a box whose declared `area` is that of its four numbers read as x1, y1, x2, y2."""
    x, y, width, height = box.to_bbox()
    if not (isinstance(area, int | float) and width > x and height > y):
        return
    area_as_corners = round((width - x) * (height - y), 6)
    if area == area_as_corners and not math.isclose(area, width * height):
        raise InputError(
            f"its `area` {area:g} shows that its `bbox` is x1, y1, x2, y2. {_COORDINATE_HINT}"
        )


def compute_polygon_bounds(polygons: Polygons) -> tuple[np.ndarray, np.ndarray]:
    """Return the (x, y) of the top left and of the bottom right corner of the bounding box."""
    points = np.concatenate(polygons).reshape(-1, 2)
    return points.min(0), points.max(0)


class _CornerFormatDetector:
    """Detects boxes that fit their images as x1, y1, x2, y2, but not as x, y, width, height."""

    def __init__(self) -> None:
        self._box_count = 0
        self._origin_count = 0  # Boxes at the origin are the same in both formats.
        self._all_fit_as_corners = True
        self._overhanging_locations: list[str] = []

    def add_box(self, location: str, box: Box, size: Size) -> None:
        x, y, width, height = box.to_bbox()
        max_y, max_x = (length + MAX_ROUNDING_OVERHANG for length in size)
        self._box_count += 1
        if x == y == 0:
            self._origin_count += 1
        if not (x < width <= max_x and y < height <= max_y):
            self._all_fit_as_corners = False
        if x + width > max_x or y + height > max_y:
            self._overhanging_locations.append(location)

    def find_corner_box(self) -> str | None:
        """Return the location of the first overhanging box, if the boxes look like corners."""
        has_evidence = self._all_fit_as_corners and 2 * self._origin_count <= self._box_count
        is_frequent = len(self._overhanging_locations) > MIN_OVERHANGING_FRACTION * self._box_count
        return self._overhanging_locations[0] if has_evidence and is_frequent else None


class TargetBoundsChecker:
    """Checks each target against its image, and then the dataset for too many suspicious ones."""

    def __init__(self) -> None:
        self._target_count = 0
        self._empty_locations: list[str] = []
        self._overhanging_locations: list[str] = []
        self._corner_detector = _CornerFormatDetector()

    def check_target(self, location: str, shape: Shape, size: Size, area: int) -> None:
        """Count a target of `area` pixels, and reject it if it is far outside its image."""
        self._target_count += 1
        if isinstance(shape, list) and shape:
            if _check_overhang(shape, size) > SUSPICIOUS_OVERHANG:
                self._overhanging_locations.append(location)
            if isinstance(shape, Box):
                self._corner_detector.add_box(location, shape, size)
        if not area:
            self._empty_locations.append(location)

    def report_errors(self, report: ValidationReport) -> None:
        """Add the errors that only all targets together reveal."""
        empty_count = len(self._empty_locations)
        if 2 * empty_count > self._target_count + 1:
            report.errors.append(
                f"{self._empty_locations[0]}: covers no pixel, like {empty_count} of the "
                f"{self._target_count} targets. Give coordinates in pixels and masks that are not "
                "blank, and leave `targets` empty for a no-target sample"
            )
        overhanging_count = len(self._overhanging_locations)
        max_count = max(MAX_SUSPICIOUS_COUNT, MAX_SUSPICIOUS_FRACTION * self._target_count)
        if overhanging_count > max_count:
            report.errors.append(
                f"{self._overhanging_locations[0]}: extends well outside its image, like "
                f"{overhanging_count} of the {self._target_count} targets. {_COORDINATE_HINT}"
            )
        elif location := self._corner_detector.find_corner_box():
            report.errors.append(
                f"{location}: its bbox extends outside its image, and every bbox would fit if it "
                f"were two corners, x1, y1, x2, y2. {_COORDINATE_HINT}. If it already is, clip it "
                "to the image"
            )


def _check_overhang(polygons: Polygons, size: Size) -> float:
    """Return the largest overhang as a fraction, and reject polygons far outside the image."""
    height, width = size
    image_extent = np.array([width, height])
    top_left, bottom_right = compute_polygon_bounds(polygons)
    overhang = (np.maximum(-top_left, bottom_right - image_extent) / image_extent).max()
    inside_area = np.prod(bottom_right.clip(0, image_extent) - top_left.clip(0, image_extent))
    is_mostly_outside = (
        overhang > MAX_OVERHANG and inside_area < np.prod(bottom_right - top_left) / 2
    )
    if is_mostly_outside or (top_left > image_extent).any() or (bottom_right < 0).any():
        left, top = top_left
        right, bottom = bottom_right
        raise InputError(
            f"it spans x {left:g} to {right:g} and y {top:g} to {bottom:g}, far outside an image "
            f"that is {width} wide and {height} high. {_COORDINATE_HINT}"
        )
    return overhang
