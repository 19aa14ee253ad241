"""Deciding which pixels of a mask image are the target, from its colors and transparency."""

import cv2
import numpy as np

from hdc_venice.data.codecs.pixels import Pixels
from hdc_venice.data.record import Value
from hdc_venice.utils.errors import InputError, format_list

# An image with more colors than this may be a photograph instead of a label image.
MAX_LABEL_COLORS = 16
# The number of pixel values that an error message lists.
MAX_LISTED_VALUES = 12
MIN_SOFT_MASK_LEVEL = 64  # Integers that all stay below this are labels, not antialiasing.
# These four thresholds are fractions of the foreground's level, which is its brightest channel.
MAX_BACKGROUND_LEVEL = 1 / 8  # A brighter background does not count as black.
# An edge pixel differs by more than this from both the background and the foreground.
MIN_EDGE_DEVIATION = 1 / 4
# An edge pixel lies on a plateau if it exceeds its darkest neighbor by at most this.
MAX_PLATEAU_SLOPE = 1 / 128
# The tolerated difference between a pixel and the blurred binary mask.
MAX_BLUR_ERROR = 1 / 16
# The fraction of edge pixels that may lie on a plateau, and of mask pixels that may exceed
# `MAX_BLUR_ERROR`.
MAX_OUTLIER_FRACTION = 1 / 20
# The Gaussian blurs, in pixels, that `_is_blurred_binary_mask` tries.
BLUR_SIGMAS = (0.3, 0.6, 1, 1.5)
_KERNEL_3X3 = np.ones((3, 3), np.uint8)


def binarize_mask(pixels: Pixels) -> np.ndarray:
    """Return (H, W) bool: the one region that differs from a black or transparent background."""
    color = pixels.color
    if pixels.alpha is not None:
        alpha = pixels.alpha[..., None]
        is_visible = _threshold_two_tones(alpha)
        if is_visible is None:
            raise InputError(
                f"it has several alpha values, {_format_values(alpha)}. Make the target opaque "
                "and the rest fully transparent"
            )
        if _is_single_object(color, is_visible) and not is_visible.all():
            return is_visible
        color = color * is_visible[..., None]
    elif pixels.indices is not None and (color == color[0, 0]).all() and np.ptp(pixels.indices):
        color = pixels.indices[..., None]  # The palette has one color, so only the indices differ.
    mask = _threshold_two_tones(color)
    if mask is None:
        raise InputError(
            f"it has the values {_format_values(_get_label_map(pixels))}, so the target is "
            'ambiguous. Give the target\'s value as "value" beside "mask", or save the target '
            "white on black"
        )
    return mask


def select_label_value(pixels: Pixels, value: Value) -> np.ndarray:
    """Return (H, W) bool: where a label image has a gray level, palette index or color."""
    label_map = _get_label_map(pixels) if isinstance(value, int) else pixels.color
    mask = (label_map == np.array(value)).all(2)
    if pixels.alpha is not None:
        mask &= pixels.alpha > 0
    if not mask.any():
        raise InputError(
            f"no pixel has the value {value}. Its values are {_format_values(label_map)}"
        )
    return mask


def _get_label_map(pixels: Pixels) -> np.ndarray:
    """Return (H, W, C): the palette indices if there are any, or else the colors."""
    return pixels.color if pixels.indices is None else pixels.indices[..., None]


def _is_single_object(color: np.ndarray, is_visible: np.ndarray) -> bool:
    """Whether the visible pixels are one object: a single color, or a cutout of a photograph."""
    visible_colors = color[is_visible]
    if (visible_colors == visible_colors[:1]).all():
        return True
    has_many_colors = len(_find_unique_rows(visible_colors)) > MAX_LABEL_COLORS
    return has_many_colors and _find_flat_pixels(color)[is_visible].mean() < 0.5


def _threshold_two_tones(color: np.ndarray) -> np.ndarray | None:
    """Split (H, W, C) into one foreground color and a black background, allowing soft edges.

    Returns:
        The (H, W) bool foreground, or None if the image has further colors.
    """
    is_nonzero = color.any(2)
    nonzero_colors = color[is_nonzero]
    if (nonzero_colors == nonzero_colors[:1]).all() and np.isfinite(nonzero_colors[:1]).all():
        return is_nonzero
    levels = color.max(2).astype(np.float32)
    min_level = 0 if color.dtype.kind == "f" else MIN_SOFT_MASK_LEVEL
    if not min_level < levels.max() < np.inf or len(_find_unique_rows(nonzero_colors)) < 3:
        return None
    is_bright = levels > levels.max() / 2
    if is_bright.all():
        return None
    background = np.median(color[~is_bright], 0).astype(np.float32)
    foreground = np.median(color[is_bright], 0).astype(np.float32)
    foreground_level = foreground.max()
    deviations = np.minimum(np.abs(color - background).max(2), np.abs(color - foreground).max(2))
    # Compression and resampling give scattered deviations, whereas another label is a flat region.
    deviates = deviations > 0
    has_other_label = _find_flat_pixels(color)[deviates].sum() > deviates.sum() / 2
    if has_other_label or np.abs(background).max() > MAX_BACKGROUND_LEVEL * foreground_level:
        return None
    # A soft edge slopes down to the background, whereas a blurred label has a plateau.
    soft_mask = levels / foreground_level
    slopes = soft_mask - cv2.erode(soft_mask, _KERNEL_3X3)
    edge_slopes = slopes[deviations > MIN_EDGE_DEVIATION * foreground_level]
    if (edge_slopes <= MAX_PLATEAU_SLOPE).sum() > MAX_OUTLIER_FRACTION * len(edge_slopes):
        return None
    if slopes.max() < 0.5 or _is_blurred_binary_mask(soft_mask):
        return soft_mask > 0.5
    return None


def _is_blurred_binary_mask(soft_mask: np.ndarray) -> bool:
    """Whether (H, W) is a slightly blurred binary mask, rather than a masked photograph."""
    binary_mask = (soft_mask > 0.5).astype(np.float32)
    for sigma in BLUR_SIGMAS:
        differs = np.abs(soft_mask - cv2.GaussianBlur(binary_mask, (0, 0), sigma)) > MAX_BLUR_ERROR
        outlier_count = cv2.erode(differs.view(np.uint8), _KERNEL_3X3).sum()
        if outlier_count <= MAX_OUTLIER_FRACTION * binary_mask.sum():
            return True
    return False


def _find_flat_pixels(color: np.ndarray) -> np.ndarray:
    """Return (H, W) bool: whether each pixel belongs to a 2 x 2 block of one color."""
    corner = color[:-1, :-1]
    is_equal = (corner == color[1:, :-1]) & (corner == color[:-1, 1:]) & (corner == color[1:, 1:])
    blocks = np.pad(is_equal.all(2), 1)
    return blocks[:-1, :-1] | blocks[1:, :-1] | blocks[:-1, 1:] | blocks[1:, 1:]


def _find_unique_rows(values: np.ndarray) -> np.ndarray:
    """Return the unique rows of (N, C). Dropping consecutive repeats first makes the sort fast."""
    starts_run = np.r_[True, (values[1:] != values[:-1]).any(1)]
    return np.unique(values[starts_run], axis=0)


def _format_values(label_map: np.ndarray) -> str:
    """List the values of (H, W, C), with a gray color as a single number."""
    colors = _find_unique_rows(label_map.reshape(-1, label_map.shape[2])).tolist()
    values = (color[0] if len(set(color)) == 1 else color for color in colors)
    return format_list(values, MAX_LISTED_VALUES)
