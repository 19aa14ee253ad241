"""Deciding whether two thumbnails show one image, neighboring video frames, or distinct images.

All tests are local. A mean over the whole image would miss the small objects in which the images
of a fixed camera differ.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

THUMBNAIL_SIZE = 128
MIN_COMPARISON_SIZE = 32  # Thumbnails of small images are reduced, but not below this size.
BLUR_SIGMA = 0.5  # In pixels. A Gaussian blur precedes every comparison.
# A pixel has changed if it differs by more than PIXEL_TOLERANCE gray levels plus CONTRAST_TOLERANCE
# times the local contrast. Resampling and JPEG errors grow with the contrast.
PIXEL_TOLERANCE = 14
CONTRAST_TOLERANCE = 0.35
# Noise across the whole image multiplies that tolerance by
# noise_factor = clip(NOISE_GAIN * the NOISE_QUANTILE of the relative errors, 1, MAX_NOISE_FACTOR).
NOISE_QUANTILE = 0.96
NOISE_GAIN = 9
MAX_NOISE_FACTOR = 3
# The mean absolute difference of two copies is at most COPY_MEAN_TOLERANCE gray levels plus
# COPY_STD_TOLERANCE times the image's standard deviation.
COPY_MEAN_TOLERANCE = 3
COPY_STD_TOLERANCE = 0.15
MAX_CAMERA_SHIFT = 0.25  # Between neighboring frames, as a fraction of the image's side.
MIN_ALIGNMENT_GAIN = 1.25  # The factor by which a camera shift must reduce the difference.
MOTION_RADIUS = 5  # How far an object may move between frames, in thumbnail pixels.
# A nearby color matches that of a changed pixel if it differs by at most this fraction of the
# pixel's difference between the two images.
COLOR_TOLERANCE = 0.18
# A pixel's color may be extrapolated by this multiple of its difference between the two images.
MAX_EXTRAPOLATION = 2
# A changed pixel is novel if no unchanged pixel nearby has its color. Neighboring frames satisfy
# novel_count < MAX_NOVEL_RATIO * control_count + NOVEL_PIXELS_PER_NOISE * (noise_factor - 1),
# where `_count_novel_pixels` gives both counts.
MAX_NOVEL_RATIO = 0.3
NOVEL_PIXELS_PER_NOISE = 3
MAX_CHANGED_FRACTION = 0.4  # If more pixels have changed, the images are not neighboring frames.
MAX_SAMPLED_PIXELS = 128  # The number of changed pixels that `_count_novel_pixels` examines.


class Thumbnail(NamedTuple):
    pixels: np.ndarray  # (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3) uint8.
    source_size: int  # The shorter side of the image.

    @classmethod
    def from_image(cls, image: Image.Image) -> "Thumbnail":
        size = THUMBNAIL_SIZE, THUMBNAIL_SIZE
        resized = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=4)
        return cls(np.asarray(resized), min(image.size))


def is_copy(first_thumbnail: Thumbnail, second_thumbnail: Thumbnail) -> bool:
    """Whether the images differ only as much as resizing and lossy compression explain."""
    first, second = _resize_to_common_size(first_thumbnail, second_thumbnail)
    difference = np.abs(first - second)
    if difference.mean() > COPY_MEAN_TOLERANCE + COPY_STD_TOLERANCE * _compute_mean_std(first):
        return False
    is_changed, _ = _find_changed_pixels(first, second)
    return not is_changed.any()


def is_neighboring_frame(first_thumbnail: Thumbnail, second_thumbnail: Thumbnail) -> bool:
    """Whether a camera shift, a change of exposure and small object motions explain the difference.

    An object that moves a little overlaps its earlier position, so the colors of the changed pixels
    also occur among the unchanged pixels nearby. Those of a new object do not: they are novel.
    """
    first, second = _align_images(*_resize_to_common_size(first_thumbnail, second_thumbnail))
    max_difference = min(_compute_mean_std(first), _compute_mean_std(second)) / 2
    exposure_change = np.median((first - second)[::4, ::4], axis=(0, 1))
    second = second + exposure_change
    if max(np.abs(exposure_change).max(), np.abs(first - second).mean()) > max_difference:
        return False
    is_changed, noise_factor = _find_changed_pixels(first, second)
    if not is_changed.any():
        return True
    if is_changed.mean() > MAX_CHANGED_FRACTION:
        return False
    novel_count, control_count = _count_novel_pixels(first, second, is_changed, noise_factor)
    return novel_count < MAX_NOVEL_RATIO * control_count + NOVEL_PIXELS_PER_NOISE * (
        noise_factor - 1
    )


def _count_novel_pixels(
    first: np.ndarray, second: np.ndarray, is_changed: np.ndarray, noise_factor: float
) -> tuple[int, int]:
    """Count the sampled changed pixels with a color that no unchanged pixel nearby has.

    Returns:
        That count, and as a control the count for neighborhoods elsewhere in the image.
    """
    window_shape = (2 * MOTION_RADIUS + 1,) * 2
    magnitude = np.abs(first - second).max(2) * is_changed
    # Only strongly changed pixels are sampled, as noise affects them least.
    local_maximum = cv2.dilate(magnitude, np.ones(window_shape, np.uint8))
    coordinates = np.argwhere(magnitude > local_maximum / 2)
    rows, columns = coordinates[:: len(coordinates) // MAX_SAMPLED_PIXELS + 1].T
    colors = np.stack([first[rows, columns], second[rows, columns]])
    colors = colors[..., None, None]  # (2, N, 3, 1, 1)
    changes = colors - colors[::-1]
    color_tolerances = np.maximum(
        COLOR_TOLERANCE * magnitude[rows, columns], PIXEL_TOLERANCE * (noise_factor - 1)
    )[:, None, None, None]
    unchanged = np.where(is_changed[..., None], np.nan, (first + second) / 2)
    padding = (MOTION_RADIUS, MOTION_RADIUS)
    unchanged = np.pad(unchanged, (padding, padding, (0, 0)), constant_values=np.nan)
    windows = np.moveaxis(sliding_window_view(unchanged, (*window_shape, 3))[:, :, 0], -1, 2)

    def count_at_offset(offset: int) -> int:
        nearby = windows[(rows + offset) % first.shape[0], (columns + offset) % first.shape[1]]
        residuals = nearby - colors
        # An edge that moves by part of a pixel causes only part of the change, so the unchanged
        # color may lie further along the same direction.
        steps = (residuals * changes).sum(2, keepdims=True) / (changes**2).sum(2, keepdims=True)
        residuals -= steps.clip(0, MAX_EXTRAPOLATION) * changes
        has_match = (np.abs(residuals) <= color_tolerances).all(2).any((2, 3))
        return int((~has_match.all(0)).sum())

    return count_at_offset(0), count_at_offset(len(first) // 3)


def _resize_to_common_size(first: Thumbnail, second: Thumbnail) -> list[np.ndarray]:
    """Reduce both to half the smaller source's size, as JPEG stores color at half resolution."""
    size = min(first.source_size, second.source_size) // 2
    size = min(max(size, MIN_COMPARISON_SIZE), THUMBNAIL_SIZE)
    images = (thumbnail.pixels.astype(np.float32) for thumbnail in (first, second))
    resized = (cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA) for image in images)
    return [cv2.GaussianBlur(image, (0, 0), BLUR_SIGMA) for image in resized]


def _compute_mean_std(image: np.ndarray) -> float:
    """Return the mean of the channels' standard deviations."""
    return float(cv2.meanStdDev(image)[1].mean())


def _find_changed_pixels(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (H, W) mask of changed pixels, and the noise factor of their tolerance."""
    kernel = np.ones((3, 3), np.uint8)
    # Use the lower of the two contrasts, so that a new object does not raise its own tolerance.
    contrast = np.minimum(
        *(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, kernel) for image in (first, second))
    )
    # An edge in one channel causes JPEG errors in all three.
    contrast = np.maximum.reduce(cv2.split(contrast))[..., None]
    errors = np.abs(first - second) / (PIXEL_TOLERANCE + CONTRAST_TOLERANCE * contrast)
    sample = errors[::2, ::2]
    # Errors above the tolerance are changes of content, which must not count as noise.
    noise_level = float(np.quantile(sample * (sample < 1), NOISE_QUANTILE))
    noise_factor = min(max(NOISE_GAIN * noise_level, 1), MAX_NOISE_FACTOR)
    return np.maximum.reduce(cv2.split(errors)) > noise_factor, noise_factor


def _align_images(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Undo a camera shift, if there is one, and return the region that both images show."""
    size = len(first)
    window = cv2.createHanningWindow((size, size), cv2.CV_32F)
    first_gray, second_gray = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (first, second))
    (dx, dy), _ = cv2.phaseCorrelate(
        first_gray - first_gray.mean(), second_gray - second_gray.mean(), window
    )
    if not max(abs(dx), abs(dy)) <= MAX_CAMERA_SHIFT * size:
        return first, second
    shifted = cv2.warpAffine(second, np.array([[1, 0, -dx], [0, 1, -dy]]), (size, size))
    rows, columns = (
        slice(max(0, -math.floor(shift)), size - max(0, math.ceil(shift))) for shift in (dy, dx)
    )
    # On a plain background, the estimated shift may be that of an object. A camera shift changes
    # most pixels, so accept the shift only if it reduces the upper quartile of the differences.
    before, after = (
        np.quantile(np.abs(first - image)[rows, columns, 1], 0.75) for image in (second, shifted)
    )
    if before <= MIN_ALIGNMENT_GAIN * after:
        return first, second
    return first[rows, columns], shifted[rows, columns]
