"""Evaluating Venice on samples whose images it was not fitted on.

Venice re-ranks the candidate masks of a host model. Its gate replaces the host's prediction only if
the predicted failure probability exceeds a threshold.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hdc_venice.utils.errors import InputError
from hdc_venice.utils.hashing import hash_to_unit_interval
from hdc_venice.venice.baselines import HEURISTICS
from hdc_venice.venice.fitting.cache import Cache
from hdc_venice.venice.fitting.loop import fit, select_on_cache
from hdc_venice.venice.model import Venice
from hdc_venice.venice.recipe import Recipe

SWEEP_THRESHOLDS = tuple(step / 20 for step in range(21))
TOP_K_VALUES = (2, 3, 5, 7, 10, 20, 50)


class HeldOutResults(NamedTuple):
    """Venice's selections on M held-out samples."""

    sample_indices: Tensor  # (M) the samples' indices in the cache
    choice: Tensor  # (M) the candidate that Venice selects
    failure: Tensor  # (M) its failure probability
    rule_choice: Tensor  # (M) the candidate that the tuned rule selects
    sweep_choices: Tensor  # (M, T) Venice's selection at each of `SWEEP_THRESHOLDS`
    top_k_choices: Tensor  # (M, K) its selection among the host's top k, for `TOP_K_VALUES`


def evaluate_held_out(venice: Venice, cache: Cache, sample_indices: Tensor) -> HeldOutResults:
    selection = select_on_cache(venice, cache, sample_indices)
    flags = cache.gather_flags(sample_indices)
    scalars = cache.gather_scalars(sample_indices)

    sweep_choices = []
    for threshold in SWEEP_THRESHOLDS:
        gate = venice.gate._replace(threshold=threshold)
        sweep_choices.append(gate.select_candidates(selection.failure, selection.gains, flags))

    host_scores = HEURISTICS["host"](scalars).masked_fill(~flags.valid, -torch.inf)
    ranks = host_scores.argsort(dim=1, descending=True, stable=True).argsort(1)
    top_k_choices = []
    for k in TOP_K_VALUES:
        top_k_flags = flags._replace(valid=flags.valid & (ranks < k))
        choice = venice.gate.select_candidates(selection.failure, selection.gains, top_k_flags)
        top_k_choices.append(choice)

    return HeldOutResults(
        sample_indices,
        selection.choice,
        selection.failure,
        rule_choice=venice.rule.select_candidates(scalars),
        sweep_choices=torch.stack(sweep_choices, 1),
        top_k_choices=torch.stack(top_k_choices, 1),
    )


def assign_folds(image_keys: Tensor, num_folds: int) -> Tensor:
    """Divide the images into folds of equal size, and return each sample's fold index."""
    hashes = hash_to_unit_interval(image_keys, "folds")
    unique_hashes, image_ranks = np.unique(hashes, return_inverse=True)
    if not 2 <= num_folds <= len(unique_hashes):
        raise InputError(
            f"--folds must be between 2 and the number of images ({len(unique_hashes)}), got "
            f"{num_folds}"
        )
    return torch.from_numpy(image_ranks % num_folds)


def cross_validate(
    cache: Cache, recipe: Recipe, num_folds: int, device: torch.device | str = "cpu"
) -> tuple[HeldOutResults, list[str]]:
    """Evaluate each fold with a Venice that was fitted and tuned on the other folds.

    Returns:
        The results for all samples in the order of `cache`, and each fold's `Venice.summary`.
    """
    folds = assign_folds(cache.images, num_folds)
    fold_results = []
    summaries = []
    for fold in range(num_folds):
        venice = fit(cache, recipe, sample_indices=flags_to_indices(folds != fold), device=device)
        fold_results.append(evaluate_held_out(venice, cache, flags_to_indices(folds == fold)))
        summaries.append(venice.summary)
    results = HeldOutResults(*(torch.cat(tensors) for tensors in zip(*fold_results, strict=True)))
    cache_order = results.sample_indices.argsort()
    return HeldOutResults(*(tensor[cache_order] for tensor in results)), summaries


def flags_to_indices(flags: Tensor) -> Tensor:
    return flags.nonzero()[:, 0]
