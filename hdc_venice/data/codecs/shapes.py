"""Parsing and validating polygons, boxes and RLEs. pycocotools does not validate its input."""

import math

import numpy as np
from pycocotools import mask as coco

from hdc_venice.data.images import MAX_PIXELS
from hdc_venice.data.record import Box, Polygons, Rle
from hdc_venice.utils.errors import InputError

# Limits on the input, which keep pycocotools from overflowing or allocating too much memory.
MAX_COORDINATE = 1e6
MAX_RUN_COUNT = 20_000_000
MIN_POLYGON_POINTS = 3


def parse_segmentation(value: object) -> Polygons | Rle:
    """Parse a COCO `segmentation`. Polygons below `MIN_POLYGON_POINTS` are dropped."""
    if isinstance(value, dict):
        return parse_rle(value)
    if not isinstance(value, list):
        raise InputError("a segmentation must be a list of polygons or an RLE object")
    if value and all(isinstance(item, dict) for item in value):
        return _merge_rles([parse_rle(item) for item in value])
    polygons = value if all(isinstance(item, list) for item in value) else [value]
    for polygon in polygons:
        if len(_check_coordinates(polygon, "a polygon")) % 2:
            raise InputError(f"a polygon has an odd number of coordinates, {len(polygon)}")
    if len(polygons) >= MIN_POLYGON_POINTS and all(len(polygon) == 2 for polygon in polygons):
        raise InputError("write a polygon as [[x1, y1, x2, y2, ...]], not as a list of points")
    return [polygon for polygon in polygons if len(polygon) >= 2 * MIN_POLYGON_POINTS]


def _merge_rles(rles: list[Rle]) -> Rle:
    size = rles[0]["size"]
    if any(rle["size"] != size for rle in rles):
        raise InputError("the RLEs of one segmentation differ in size")
    return {"size": size, "counts": coco.merge(rles)["counts"].decode()}


def parse_box(value: object) -> Box:
    """Parse a COCO `bbox`: x, y, width, height."""
    box = _check_coordinates(value, "a bbox")
    if len(box) != 4 or min(box[2:]) < 0:
        raise InputError(f"a bbox must be x, y, width, height, not {box!r:.60}")
    x, y, width, height = box
    return Box([[x, y, x, y + height, x + width, y + height, x + width, y]])


def _check_coordinates(value: object, description: str) -> list[float]:
    if not (isinstance(value, list) and set(map(type, value)) <= {int, float}):
        raise InputError(f"{description} must be a list of numbers")
    if value and not (
        -MAX_COORDINATE <= min(value) <= max(value) <= MAX_COORDINATE and math.isfinite(sum(value))
    ):
        raise InputError(f"{description} must have finite coordinates up to {MAX_COORDINATE:,.0f}")
    return value


def parse_rle(value: object) -> Rle:
    """Parse an RLE whose `counts` are a list, a string or bytes. The result has a string."""
    fields = value if isinstance(value, dict) else {}
    size = fields.get("size")
    counts = fields.get("counts")
    if not (isinstance(size, list) and list(map(type, size)) == [int, int] and min(size) > 0):
        raise InputError(
            'an RLE must be {"size": [height, width], "counts": ...}, with integers above 0'
        )
    height, width = size
    pixel_count = height * width
    if pixel_count > MAX_PIXELS:
        raise InputError(f"an RLE of size {size} exceeds the limit of {MAX_PIXELS:,} pixels")
    if not isinstance(counts, list | str | bytes) or not 0 < len(counts) <= MAX_RUN_COUNT:
        raise InputError(
            f"an RLE's counts must be a list or a string of 1 to {MAX_RUN_COUNT:,} items"
        )
    if not isinstance(counts, list):
        runs = unpack_runs(counts.encode(errors="replace") if isinstance(counts, str) else counts)
    elif all(type(run) is int and 0 <= run <= pixel_count for run in counts):
        runs = np.array(counts)
    else:
        raise InputError(f"an RLE's counts must be integers from 0 to {pixel_count}")
    if runs.min() < 0 or runs.max() > pixel_count or runs.sum() != pixel_count:
        raise InputError(f"an RLE's counts do not add up to its size, {height} x {width}")
    # pycocotools treats an empty run as the end of the mask, so merge the runs around each.
    nonempty_indices = np.flatnonzero(runs)
    starts = np.flatnonzero(np.diff(nonempty_indices % 2, prepend=-1))
    merged_runs = np.add.reduceat(runs[nonempty_indices], starts).tolist()
    if nonempty_indices[0] % 2:  # An RLE always starts with a run of background.
        merged_runs.insert(0, 0)
    compressed = coco.frPyObjects({"size": size, "counts": merged_runs}, *size)
    return {"size": size, "counts": compressed["counts"].decode()}


def unpack_runs(compressed: bytes) -> np.ndarray:
    """Decode COCO's compressed `counts` to run lengths.

    Each character is 48 plus a 6-bit code: a continuation flag (32) and 5 bits of a signed integer,
    least significant first. From the fourth on, each integer is the difference from the run two
    before it.
    """
    codes = np.frombuffer(compressed, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes < 32)
    lengths = np.diff(ends, prepend=-1)
    if codes.min() < 0 or codes.max() > 63 or codes[-1] >= 32 or lengths.max() > 7:
        raise InputError("an RLE's counts are not in COCO's compressed format")
    starts = ends - lengths + 1
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(lengths))
    sign_bits = codes[ends] >> 4
    runs = np.add.reduceat((codes & 31) << shifts, starts) - (sign_bits << (5 * lengths))
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
