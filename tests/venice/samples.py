"""Synthetic candidate masks with known correct choices, for fitting the Venice re-ranker."""

import numpy as np
import torch

from hdc_venice.venice import Candidates, Recipe, label

TINY_RECIPE = Recipe(width=16, heads=2, members=2, tune_share=0.5, batch=64, rate=5e-3)
SAMPLES_PER_IMAGE = 3


def make_bar_logits(widths):
    """Return (..., 8, 16) logits that are positive on the first (...) `widths` columns."""
    return np.where(np.arange(16) < widths[..., None, None], 4.0, -4.0).repeat(8, -2)


def make_candidates(num_samples, seed=0, *, has_signal=True, num_candidates=3):
    """Return candidates with random scores, and ground-truth masks that each equal one candidate.

    With `has_signal`, that candidate's embedding identifies it. Otherwise, the masks are disjoint
    and no feature identifies it.
    """
    rng = np.random.default_rng(seed)
    shape = (num_samples, num_candidates)
    correct_indices = rng.integers(num_candidates, size=num_samples)
    embeddings = rng.normal(size=(*shape, 4))
    if has_signal:
        logits = make_bar_logits(rng.integers(1, 17, shape))
        embeddings[range(num_samples), correct_indices, 0] += 5
    else:
        left_edges = 4 * rng.random(shape).argsort()
        logits = np.minimum(make_bar_logits(left_edges + 4), -make_bar_logits(left_edges))
    scores = rng.random(shape)
    return Candidates(logits, scores, embeddings), logits[range(num_samples), correct_indices] > 0


def make_labeled_samples(num_samples, seed=0, first_image_key=0, **options):
    candidates, gt_masks = make_candidates(num_samples, seed, **options)
    image_keys = first_image_key + torch.arange(num_samples) // SAMPLES_PER_IMAGE
    return label(candidates, gt_masks, image_keys.tolist())
