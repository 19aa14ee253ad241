"""Estimating an object's opacity and its own colors from a coarse mask and the image."""

import itertools

import cv2
import numpy as np

WORKING_SIZE = 768  # The longer edge at which the filters are fitted. They are applied at any size.
# A model's mask is accurate to about (longer edge / MASK_CELLS) pixels, which is the filter radius.
MASK_CELLS = 96
COLOR_REGULARIZATION = 1e-3  # A variance, for colors from 0 to 1. Weaker edges are ignored.
REFINEMENT_STEPS = 3
# The factors by which the opacity is scaled around 0.5, after each refinement step and at the end.
STEP_CONTRAST = 3.0
FINAL_CONTRAST = 2.0
# The final blur of the opacity, in pixels. It makes each edge pixel partly transparent, so that
# `estimate_foreground` recolors it.
EDGE_SIGMA = 0.5
# `estimate_foreground` adds opacity**RESIDUAL_EXPONENT times the unexplained color. With an
# exponent above 1, an overestimated opacity leaves less of the background.
RESIDUAL_EXPONENT = 4
MIN_WEIGHT = 1e-5  # An epsilon that keeps weighted averages from dividing by zero.
# For each pair of color channels, the channel of `_compute_moments` that holds their product.
PRODUCT_CHANNELS = np.array([[3, 4, 5], [4, 6, 7], [5, 7, 8]])


def estimate_alpha(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Move the edge of a mask to the nearby edges of the image, and soften it.

    This iterates the guided filter, and upsamples its coefficients (He and Sun, 2015).

    Args:
        pixels: (H, W, 3) uint8.
        mask: (H, W) bool.

    Returns:
        (H, W) uint8 opacity.
    """
    guide = _resize_to_working_size(pixels).astype(np.float32) / 255
    coarse_mask = _resize_to_working_size(mask * np.uint8(255)).astype(np.float32) / 255
    radius = max(1, round(max(coarse_mask.shape) / MASK_CELLS))
    core = _find_core(coarse_mask, radius)
    alpha = coarse_mask
    moments = _compute_moments(guide)
    window_moments = _average_windows(moments, radius)
    for _ in range(REFINEMENT_STEPS):
        coefficients = _fit_guided_filter(guide, window_moments, alpha, radius)
        alpha = _apply_guided_filter(guide, coefficients, STEP_CONTRAST)
        alpha = np.maximum(alpha, core)
    radius = max(1, radius // 3)
    coefficients = _fit_guided_filter(guide, _average_windows(moments, radius), alpha, radius)
    coefficients = cv2.resize(coefficients, mask.shape[::-1])
    alpha = _apply_guided_filter(pixels / np.float32(255), coefficients, FINAL_CONTRAST)
    return cv2.GaussianBlur(cv2.convertScaleAbs(alpha, alpha=255), (0, 0), EDGE_SIGMA)


def estimate_foreground(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Remove the background's color from partly transparent pixels, where it would be a halo.

    This adapts the estimator of Forte and Pitié (2021).

    Args:
        pixels: (H, W, 3) uint8.
        alpha: (H, W) uint8.

    Returns:
        (H, W, 3) uint8. It equals `pixels` where `alpha` is 255, and is black where it is 0.
    """
    small_pixels = _resize_to_working_size(pixels).astype(np.float32)
    small_alpha = _resize_to_working_size(alpha).astype(np.float32) / 255
    radius = max(2, round(max(small_alpha.shape) / MASK_CELLS))
    rows, columns = np.nonzero((alpha > 0) & (alpha < 255))
    small_rows = rows * small_alpha.shape[0] // alpha.shape[0]
    small_columns = columns * small_alpha.shape[1] // alpha.shape[1]
    foreground, background = (
        _average_colors(small_pixels, weights, radius)[small_rows, small_columns]
        for weights in (small_alpha**4, (1 - small_alpha) ** 4)
    )
    opacity = alpha[rows, columns, None] / 255
    residual = pixels[rows, columns] - opacity * foreground - (1 - opacity) * background
    colors = cv2.copyTo(pixels, alpha)
    colors[rows, columns] = (
        (foreground + opacity**RESIDUAL_EXPONENT * residual).round().clip(0, 255)
    )
    return colors


def _resize_to_working_size(array: np.ndarray) -> np.ndarray:
    scale = min(1, WORKING_SIZE / max(array.shape[:2]))
    size = [max(1, round(scale * edge)) for edge in array.shape[1::-1]]
    return cv2.resize(array, size, interpolation=cv2.INTER_AREA)


def _average_windows(array: np.ndarray, radius: int) -> np.ndarray:
    return cv2.blur(array, (2 * radius + 1, 2 * radius + 1))


def _average_colors(colors: np.ndarray, weights: np.ndarray, radius: int) -> np.ndarray:
    weights = weights + MIN_WEIGHT
    sums = _average_windows(colors * weights[..., None], radius)
    return sums / _average_windows(weights, radius)[..., None]


def _find_core(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return (H, W) float32, which is 1 on the pixels of `mask` that must stay opaque.

    These are the parts narrower than the filter, which would erase them, and the centers of all
    other parts.
    """
    distances = cv2.distanceTransform((mask > 0.5).astype(np.uint8), cv2.DIST_L2, 3)
    local_maxima = cv2.dilate(distances, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8))
    return (distances > np.where(local_maxima > radius, local_maxima / 2, 0)).astype(np.float32)


def _compute_moments(guide: np.ndarray) -> np.ndarray:
    """(H, W, 3) -> (H, W, 9): the channels, and their six distinct products."""
    channels = cv2.split(guide)
    pairs = itertools.combinations_with_replacement(channels, 2)
    return cv2.merge([*channels, *(first * second for first, second in pairs)])


def _fit_guided_filter(
    guide: np.ndarray, window_moments: np.ndarray, target: np.ndarray, radius: int
) -> np.ndarray:
    """Return (H, W, 4): in each window, the affine map from (H, W, 3) `guide` to `target`.

    Args:
        window_moments: `_compute_moments(guide)`, averaged over the windows of `radius`.
    """
    target_mean = _average_windows(target, radius)
    # Outside these windows, `target` is constant, so the slopes are 0.
    edge = np.nonzero((target_mean > MIN_WEIGHT) & (target_mean < 1 - MIN_WEIGHT))
    moments = window_moments[edge]
    means = moments[:, :3]
    covariance = moments[:, PRODUCT_CHANNELS] - means[:, None] * means[:, :, None]
    covariance += COLOR_REGULARIZATION * np.eye(3, dtype=np.float32)
    cross_covariance = _average_windows(guide * cv2.merge([target] * 3), radius)[edge]
    cross_covariance -= means * target_mean[edge][:, None]
    slopes = np.linalg.solve(covariance, cross_covariance[..., None])[..., 0]
    coefficients = cv2.merge([np.zeros_like(guide), target_mean])
    coefficients[edge] += np.column_stack([slopes, -(slopes * means).sum(1)])
    return _average_windows(coefficients, radius)


def _apply_guided_filter(
    guide: np.ndarray, coefficients: np.ndarray, contrast: float
) -> np.ndarray:
    alpha = np.einsum("hwi,hwi->hw", coefficients[..., :3], guide) + coefficients[..., 3]
    return (0.5 + contrast * (alpha - 0.5)).clip(0, 1)
