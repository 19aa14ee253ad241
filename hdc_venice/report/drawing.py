"""Drawing masks that may overlap or be tiny, on small copies of their images."""

import itertools
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from hdc_venice.data import masks
from hdc_venice.data.images import read_reduced_image
from hdc_venice.data.record import Rle, Size
from hdc_venice.visualization.overlay import COLORS, EXTRA_COLORS, resize_to_fit

type Color = tuple[int, int, int]

GT_COLORS = [COLORS["truth"], *EXTRA_COLORS]
PREDICTION_COLORS = [COLORS["prediction"]]
# The following lengths are in pixels of the resized image.
OUTLINE_WIDTH = 2
TINY_MASK_SIZE = 6  # A mask that fits in a square of this size also gets a ring.
RING_RADIUS = 12
HATCH_PERIOD = 8


def read_thumbnail(path: str, longer_edge: int) -> Image.Image:
    return resize_to_fit(read_reduced_image(path, longer_edge), longer_edge)


def resize_for_display(mask: Rle, size: Size) -> Rle:
    """Resize `mask` so that a tiny or thin one survives, which nearest neighbor would drop."""
    resized_mask = masks.resize_rle(mask, size)
    if masks.compute_area(resized_mask) > TINY_MASK_SIZE**2 or not masks.compute_area(mask):
        return resized_mask
    height, width = size
    source_height, source_width = mask["size"]
    rows, columns = np.nonzero(masks.decode(mask))
    pixels = masks.decode(resized_mask)
    pixels[rows * height // source_height, columns * width // source_width] = True
    return masks.encode(pixels)


def draw_outlines(
    image: np.ndarray, object_masks: Sequence[np.ndarray], colors: Sequence[Color]
) -> np.ndarray:
    """Outline each mask, and dim what none of them covers. Without masks, nothing is dimmed.

    Args:
        image: (H, W, 3) uint8.
        object_masks: each (H, W) bool.
    """
    if not object_masks:
        return image
    is_covered = np.any(object_masks, axis=0)
    overlay = np.ascontiguousarray(np.where(is_covered[..., None], image, image // 5 * 3))
    kernel = np.ones((2 * OUTLINE_WIDTH + 1, 2 * OUTLINE_WIDTH + 1), np.uint8)
    is_interior = np.zeros_like(is_covered)
    is_interior[OUTLINE_WIDTH:-OUTLINE_WIDTH, OUTLINE_WIDTH:-OUTLINE_WIDTH] = True
    for mask, color in zip(object_masks, itertools.cycle(colors), strict=False):
        pixels = np.ascontiguousarray(mask, np.uint8)
        # The outline is outside the mask, except at the image's border, where there is no room.
        overlay[cv2.dilate(pixels, kernel) > (mask & is_interior)] = color
        left, top, width, height = cv2.boundingRect(pixels)
        if 0 < max(width, height) <= TINY_MASK_SIZE:
            center = (left + width // 2, top + height // 2)
            cv2.circle(overlay, center, RING_RADIUS, color, OUTLINE_WIDTH, cv2.LINE_AA)
    return overlay


def draw_hatching(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a copy of `image` with white and black stripes over the (H, W) bool `mask`."""
    phases = np.indices(mask.shape).sum(axis=0) % HATCH_PERIOD
    overlay = image.copy()
    overlay[mask & (phases < 2)] = 255
    overlay[mask & (phases == 2)] = 0
    return overlay
