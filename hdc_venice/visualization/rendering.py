"""Cutting a mask's region out of its image, or blurring it."""

import cv2
import numpy as np
from PIL import Image

from hdc_venice.visualization.matting import MIN_WEIGHT, estimate_alpha, estimate_foreground

# Lengths are in pixels of an image whose longer edge is at most `BLUR_WORKING_SIZE`.
BLUR_WORKING_SIZE = 256
BLUR_SIGMA = 6.0
BLUR_MARGIN = 2  # The blur fades out over twice this distance outside the mask.


def render_cutout(image: Image.Image, mask: np.ndarray, *, invert: bool = False) -> Image.Image:
    """Return RGBA `image`, transparent outside (H, W) bool `mask` or, with `invert`, inside it.

    Fully transparent pixels are black, so the file does not retain the removed content.
    """
    pixels = np.asarray(image)
    alpha = estimate_alpha(pixels, mask)
    if invert:
        alpha = 255 - alpha
    cutout = Image.fromarray(estimate_foreground(pixels, alpha))
    cutout.putalpha(Image.fromarray(alpha))
    return _copy_color_profile(image, cutout)


def render_blur(image: Image.Image, mask: np.ndarray, *, invert: bool = False) -> Image.Image:
    """Return RGB `image`, blurred inside (H, W) bool `mask` or, with `invert`, outside it.

    Without `invert`, every pixel of the mask is fully blurred, and the transition lies outside it.
    With `invert`, the transition follows the image's edges.
    """
    pixels = np.asarray(image)
    scale = min(1, BLUR_WORKING_SIZE / max(image.size))
    small_size = [max(1, round(scale * edge)) for edge in image.size]
    small_pixels = cv2.resize(pixels, small_size, interpolation=cv2.INTER_AREA).astype(np.float32)
    small_mask = cv2.resize(mask * np.uint8(255), small_size, interpolation=cv2.INTER_AREA)
    if invert:
        opacity = 255 - estimate_alpha(pixels, mask)
        # Exclude the target from the blur, because its colors would form a halo.
        weights = np.float32(MIN_WEIGHT) + (small_mask == 0)
    else:
        window = (2 * BLUR_MARGIN + 1, 2 * BLUR_MARGIN + 1)
        faded_mask = cv2.blur(cv2.dilate(small_mask, np.ones(window, np.uint8)), window)
        opacity = cv2.resize(faded_mask, image.size)
        opacity[mask] = 255
        weights = np.ones(small_mask.shape, np.float32)
    sums = cv2.GaussianBlur(small_pixels * weights[..., None], (0, 0), BLUR_SIGMA)
    blurred = cv2.convertScaleAbs(sums / cv2.GaussianBlur(weights, (0, 0), BLUR_SIGMA)[..., None])
    blurred_image = Image.fromarray(cv2.resize(blurred, image.size))
    return _copy_color_profile(
        image, Image.composite(blurred_image, image, Image.fromarray(opacity))
    )


def _copy_color_profile(source: Image.Image, rendering: Image.Image) -> Image.Image:
    """Keep an RGB profile, such as a phone's Display P3, but no metadata, such as the location."""
    profile = source.info.get("icc_profile") or b""
    is_rgb_profile = profile[16:20] == b"RGB "  # The header's data color space.
    rendering.info = {"icc_profile": profile} if is_rgb_profile else {}
    return rendering
