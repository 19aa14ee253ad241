"""Drawing a mask over its image."""

import base64
import io
import itertools
import textwrap
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

# The first object's outline color, in a prediction and in the ground truth. Further objects cycle
# through `EXTRA_COLORS`.
COLORS = {"prediction": (255, 0, 200), "truth": (0, 230, 230)}
EXTRA_COLORS = [(255, 225, 0), (90, 255, 60), (255, 130, 0), (110, 170, 255), (255, 255, 255)]
MIN_OVERLAY_SIZE = 384  # Both limits apply to the longer edge, in pixels.
MAX_OVERLAY_SIZE = 1600

# Outline thickness = longer edge / this.
_IMAGE_SIZE_PER_OUTLINE_PIXEL = 128
_JPEG_QUALITY = 85
_MIN_CAPTION_WIDTH = 256
_MAX_CAPTION_LINES = 4
_MIN_FONT_SIZE = 15
_WIDTH_PER_FONT_SIZE = 36  # Font size = caption width / this.
_CHARACTERS_PER_EM = 1.8  # Characters per line = this * caption width / font size.
_LINE_SPACING = 1.3


def draw_outline(
    image: np.ndarray, mask: np.ndarray, role: Literal["prediction", "truth"] = "prediction"
) -> np.ndarray:
    """Outline each object and dim the background.

    The objects keep their colors, which the expression may refer to.

    Args:
        image: (H, W, 3) uint8.
        mask: (H, W) bool, or a label map with objects numbered from 1.
        role: a key of `COLORS`.

    Returns:
        A new (H, W, 3) image.
    """
    overlay = np.where(mask[..., None], image, image // 5 * 3)  # 60% brightness, within uint8.
    thickness = max(1, max(mask.shape) // _IMAGE_SIZE_PER_OUTLINE_PIXEL)
    kernel = np.ones((2 * thickness + 1, 2 * thickness + 1), np.uint8)
    colors = itertools.cycle([COLORS[role], *EXTRA_COLORS])
    for label, color in zip(range(1, int(mask.max()) + 1), colors, strict=False):
        object_mask = np.ascontiguousarray(mask == label, np.uint8)
        overlay[cv2.dilate(object_mask, kernel) > object_mask] = color
    return overlay


def resize_to_fit(image: Image.Image, longer_edge: int) -> Image.Image:
    """Scale `image` up or down so that its longer edge has `longer_edge` pixels."""
    width, height = (max(1, round(edge * longer_edge / max(image.size))) for edge in image.size)
    return image.resize((width, height), reducing_gap=3)


def to_data_uri(image: Image.Image, image_format: Literal["jpeg", "png"] = "jpeg") -> str:
    """Encode `image` for embedding in an HTML page."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=_JPEG_QUALITY, subsampling=0)
    return format_data_uri(buffer.getvalue(), f"image/{image_format}")


def format_data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def draw_overlay(image: Image.Image, mask: np.ndarray, *captions: str) -> Image.Image:
    """Return `image` at a size for display, with `mask` outlined and `captions` below it.

    Args:
        mask: (H, W) bool or a label map, at any size.
    """
    longer_edge = min(max(*image.size, MIN_OVERLAY_SIZE), MAX_OVERLAY_SIZE)
    resized_image = resize_to_fit(image, longer_edge)
    resized_mask = cv2.resize(
        mask.astype(np.uint8), resized_image.size, interpolation=cv2.INTER_NEAREST_EXACT
    )
    overlay = Image.fromarray(draw_outline(np.asarray(resized_image), resized_mask))
    return _append_captions(overlay, captions) if captions else overlay


def _append_captions(image: Image.Image, captions: Sequence[str]) -> Image.Image:
    width = max(image.width, _MIN_CAPTION_WIDTH)
    font_size = max(_MIN_FONT_SIZE, width // _WIDTH_PER_FONT_SIZE)
    line_length = int(_CHARACTERS_PER_EM * width / font_size)
    lines = []
    for caption in captions:
        lines += textwrap.wrap(caption, line_length, max_lines=_MAX_CAPTION_LINES)
    line_height = round(_LINE_SPACING * font_size)
    canvas = Image.new("RGB", (width, image.height + line_height * len(lines) + font_size), "white")
    canvas.paste(image)
    drawing = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(font_size)
    margin = font_size // 2
    for index, line in enumerate(lines):
        drawing.text((margin, image.height + margin + index * line_height), line, "black", font)
    return canvas
