"""ReasonSeg, in which each image has a LabelMe file with its expressions and polygons.

The reader follows the loader of LISA, the model that introduced this benchmark.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hdc_venice.data import masks
from hdc_venice.data.codecs.shapes import parse_segmentation
from hdc_venice.data.fields import get_field
from hdc_venice.data.formats.layout import LAYOUT_HINT
from hdc_venice.data.images import read_size
from hdc_venice.data.record import Record, Size, Target, ValidationReport, check_expression
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.files import parse_json

# The values in the label map of `_rasterize_shapes`. The background is 0.
TARGET_LABEL = 1
IGNORE_LABEL = 2


class _LabeledPolygon(NamedTuple):
    points: np.ndarray  # (K, 2) int32
    label: int
    area: int


def read_reasonseg(root: Path, report: ValidationReport, *, split: str) -> Iterator[Record]:
    """Read one split. "train" has all expressions of an image, and the others only the first."""
    directory = root / "reason_seg" / "ReasonSeg" / split
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory. {LAYOUT_HINT}")
    for image_index, image_path in enumerate(sorted(directory.glob("[!.]*.jpg"))):
        annotation_path = image_path.with_suffix(".json")
        location = str(annotation_path)
        with report.collect_errors(location):
            annotation = _read_annotation(annotation_path)
            size = read_size(image_path)
            label_map = _rasterize_shapes(get_field(annotation, "shapes", list), size)
            targets = _mask_to_targets(label_map == TARGET_LABEL)
            ignore = _mask_to_targets(label_map == IGNORE_LABEL)
            expressions = get_field(annotation, "text", list)
            if not expressions:
                raise InputError("`text` is empty")
            if split != "train":
                expressions = expressions[:1]
            for index, expression in enumerate(expressions):
                yield Record(
                    f"{image_path.stem}:{index}",
                    str(image_path),
                    check_expression(expression).strip(),
                    targets,
                    size=size,
                    ref=image_index,
                    source_location=location,
                    ignore=ignore,
                )


def _read_annotation(path: Path) -> object:
    try:
        content = path.read_bytes()
        return parse_json(content.decode("utf-8-sig"))
    except UnicodeDecodeError:  # The benchmark has files in both encodings.
        return parse_json(content.decode("cp1252", "replace"))
    except OSError as error:
        raise InputError(error.strerror) from error


def _mask_to_targets(mask: np.ndarray) -> tuple[Target, ...]:
    return (Target(masks.encode(mask)),) if mask.any() else ()


def _rasterize_shapes(shapes: list[object], size: Size) -> np.ndarray:
    """Return the (H, W) label map. As in LISA, smaller shapes are drawn over larger ones."""
    polygons = []
    for shape in shapes:
        label_name = get_field(shape, "label", str).lower()
        if label_name == "flag":  # Marks no region.
            continue
        points = _parse_points(get_field(shape, "points", list))
        area = int(np.count_nonzero(_draw_polygon(np.zeros(size, np.uint8), points, 1)))
        label = IGNORE_LABEL if "ignore" in label_name else TARGET_LABEL
        polygons.append(_LabeledPolygon(points, label, area))
    label_map = np.zeros(size, np.uint8)
    polygons.sort(key=lambda polygon: polygon.area)
    for polygon in reversed(polygons):
        _draw_polygon(label_map, polygon.points, polygon.label)
    return label_map


def _draw_polygon(label_map: np.ndarray, points: np.ndarray, label: int) -> np.ndarray:
    """Draw in place, as LISA does: with OpenCV, and including the outline."""
    import cv2

    cv2.polylines(label_map, [points], True, label)
    return cv2.fillPoly(label_map, [points], label)


def _parse_points(points: list[list[object]]) -> np.ndarray:
    if not (points and all(isinstance(point, list) and len(point) == 2 for point in points)):
        raise InputError(f"`points` must list pairs of x and y, not {points!r:.40}")
    parse_segmentation([[value for point in points for value in point]])  # Validates the values.
    return np.array(points).astype(np.int32)
