"""Masks as COCO run-length encodings (RLE): rasterizing targets, resizing, and counting pixels.

An RLE scans its mask in column-major order. A transition is a position in that order at which the
mask changes between background and foreground.
"""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from hdc_venice.data.codecs.shapes import unpack_runs
from hdc_venice.data.images import read_mask
from hdc_venice.data.record import Label, Polygons, Rle, Shape, Size, Target
from hdc_venice.utils.errors import InputError

MAX_OUTLINE_LENGTH = 5_000_000  # In pixels. Rasterizing takes memory in proportion to it.
_SWAPPED_SIZE_HINT = (
    ". Width and height are swapped, as when a tool ignores the EXIF orientation. Label Studio "
    "ignores it on export, though it displays the image upright, and so also stretches its "
    "polygons. Apply the orientation to the image files (`mogrify -auto-orient`), and export "
    "again. If the tool displayed the image unrotated, remove the orientation tag instead"
)


def encode(mask: np.ndarray) -> Rle:
    """Encode an (H, W) bool mask, up to twice as fast as pycocotools' `encode`.

    A column-major mask is not copied.
    """
    pixels = np.asarray(mask, dtype=bool).ravel("F")
    transitions = np.flatnonzero(pixels[1:] != pixels[:-1]) + 1
    if pixels[0]:
        transitions = np.concatenate([[0], transitions])
    return _encode_transitions(transitions, mask.shape)


def decode(rle: Rle) -> np.ndarray:
    """Return the (H, W) bool mask."""
    return coco.decode(rle).view(bool)


def to_image(mask: np.ndarray) -> Image.Image:
    """Convert an (H, W) bool mask to a grayscale image, white on black."""
    return Image.fromarray(mask * np.uint8(255))


def create_empty(size: Size) -> Rle:
    height, width = size
    return _to_json_rle(coco.frPyObjects({"size": size, "counts": [height * width]}, height, width))


def compute_area(rle: Rle) -> int:
    return int(coco.area(rle))


def compute_intersection_area(first: Rle, second: Rle) -> int:
    return compute_area(coco.merge([first, second], intersect=True))


def compute_union(*rles: Rle) -> Rle:
    return _to_json_rle(coco.merge(rles))


def fill_bounding_boxes(mask: Rle, boxes: Sequence[Rle]) -> Rle:
    """Add to `mask` the bounding rectangle of its intersection with each of `boxes`."""
    rectangles = coco.toBbox([coco.merge([mask, box], intersect=True) for box in boxes])
    return compute_union(mask, *coco.frPyObjects(rectangles, *mask["size"]))


def resize_rle(rle: Rle, size: Size) -> Rle:
    """Resize by Pillow's nearest neighbor, as the benchmarks' loaders do, without decoding."""
    if tuple(rle["size"]) == size:
        return rle
    source_height, source_width = rle["size"]
    height, width = size
    transitions = unpack_runs(rle["counts"].encode()).cumsum()
    source_rows = _compute_nearest_indices(source_height, height)
    source_offsets = _compute_nearest_indices(source_width, width) * source_height
    # Each output column copies a source column, which has `transitions[start:end]`.
    starts = transitions.searchsorted(source_offsets)
    ends = transitions.searchsorted(source_offsets + source_height)
    counts = ends - starts
    columns = np.repeat(np.arange(width), counts)
    copied = transitions[np.arange(len(columns)) + (ends - counts.cumsum())[columns]]
    within_columns = columns * height + source_rows.searchsorted(copied - source_offsets[columns])
    # A column may also start with another value than the previous one ended with.
    previous_ends = np.concatenate([[0], ends[:-1]])
    between_columns = np.flatnonzero((starts + previous_ends) % 2) * height
    # Two transitions at one position cancel.
    positions, multiplicities = np.unique(
        np.concatenate([within_columns, between_columns]), return_counts=True
    )
    is_kept = (multiplicities % 2 == 1) & (positions < height * width)
    return _encode_transitions(positions[is_kept], size)


def draw(targets: Sequence[Target], size: Size, output_size: Size | None = None) -> Rle:
    """Rasterize the union of the targets of an image of `size`.

    Args:
        output_size: the size of the result, by default `size`. Polygons are scaled to it before
            they are rasterized, as in gRefCOCO's evaluator.
    """
    output_size = output_size or size
    rles = [rle for target in targets for rle in _rasterize_shape(target.shape, size, output_size)]
    return compute_union(*rles) if rles else create_empty(output_size)


def draw_without_overlaps(targets: Sequence[Target], size: Size) -> Rle:
    """Rasterize as LAVT's RefCOCO loader does: where polygons overlap, there is background."""
    rles = [rle for target in targets for rle in _rasterize_shape(target.shape, size, size)]
    if len(rles) < 2:
        return compute_union(*rles) if rles else create_empty(size)
    return encode(coco.decode(rles).sum(2) == 1)


def require_size(description: str, actual_size: Sequence[int], image_size: Size) -> None:
    """Reject a mask or an annotation, named by `description`, that is not of `image_size`."""
    if tuple(actual_size) == image_size:
        return
    height, width = actual_size
    image_height, image_width = image_size
    hint = _SWAPPED_SIZE_HINT if (width, height) == image_size else ""
    raise InputError(
        f"{description} is {width} wide and {height} high, but the image is {image_width} wide "
        f"and {image_height} high{hint}"
    )


def _rasterize_shape(shape: Shape, size: Size, output_size: Size) -> list[Rle]:
    """Return one RLE of `output_size` for each polygon, or a single one for any other shape."""
    if isinstance(shape, list):
        return _rasterize_polygons(shape, size, output_size)
    if isinstance(shape, dict):
        description = "the RLE"
        rle = shape
    elif isinstance(shape, Label):
        description = f"the mask {shape.path}"
        rle = encode(read_mask(shape.path, shape.value))
    else:
        description = f"the mask {shape}"
        rle = encode(read_mask(shape))
    require_size(description, rle["size"], size)
    return [resize_rle(rle, output_size)]


def _rasterize_polygons(polygons: Polygons, size: Size, output_size: Size) -> list[Rle]:
    if not polygons:
        return []
    height, width = size
    output_height, output_width = output_size
    scale = output_width / width, output_height / height
    scaled_polygons = [np.reshape(polygon, (-1, 2)) * scale for polygon in polygons]
    outline_length = sum(np.abs(points[1:] - points[:-1]).sum() for points in scaled_polygons)
    if outline_length > MAX_OUTLINE_LENGTH:
        raise InputError(
            f"a polygon's outline is longer than {MAX_OUTLINE_LENGTH:,} pixels. Simplify it, or "
            "give the mask as RLE"
        )
    return coco.frPyObjects([points.ravel() for points in scaled_polygons], *output_size)


@functools.lru_cache(maxsize=1024)
def _compute_nearest_indices(source_length: int, output_length: int) -> np.ndarray:
    """Return the index of the source pixel that Pillow samples for each output pixel of a row."""
    indices = Image.fromarray(np.arange(source_length, dtype=np.int32)[None])
    return np.asarray(indices.resize((output_length, 1), Image.Resampling.NEAREST), np.int64)[0]


def _encode_transitions(transitions: np.ndarray, size: Sequence[int]) -> Rle:
    height, width = size
    runs = np.diff(np.concatenate([[0], transitions, [height * width]]))
    return _to_json_rle(coco.frPyObjects({"size": size, "counts": runs.tolist()}, height, width))


def _to_json_rle(rle: Rle) -> Rle:
    """Convert pycocotools' RLE, which has bytes and NumPy integers, to JSON types."""
    return {"size": [int(length) for length in rle["size"]], "counts": rle["counts"].decode()}
