"""Bootstrap intervals. They resample images, as the expressions of one image are correlated."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

NUM_RESAMPLES = 2000
MIN_IMAGES = 5  # With fewer images, resampling would underestimate the uncertainty.
INTERVAL_PERCENTILES = (2.5, 97.5)


class Estimate(NamedTuple):
    """A mean with its 95% interval, in percentage points."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.2f} ({self.low:+.2f} to {self.high:+.2f})"


def bootstrap_mean(values: ArrayLike, image_keys: ArrayLike) -> Estimate:
    """Estimate the mean of per-sample values.

    Args:
        values: (N) fractions, with N >= 1.
        image_keys: (N) equal for samples on the same image.

    Returns:
        The estimate in percent. With fewer than `MIN_IMAGES` images, its interval is -100 to 100.
    """
    _, image_indices = np.unique(image_keys, return_inverse=True)
    image_sums = np.bincount(image_indices, np.asarray(values, float))
    sample_counts = np.bincount(image_indices)
    mean = float(100 * image_sums.sum() / sample_counts.sum())
    num_images = len(image_sums)
    if num_images < MIN_IMAGES:
        return Estimate(mean, -100.0, 100.0)
    rng = np.random.default_rng(0)
    resamples = (rng.integers(num_images, size=num_images) for _ in range(NUM_RESAMPLES))
    means = [image_sums[indices].sum() / sample_counts[indices].sum() for indices in resamples]
    low, high = np.percentile(means, INTERVAL_PERCENTILES)
    return Estimate(mean, float(100 * low), float(100 * high))
