"""Simple ways to select a candidate, as baselines for Venice.

Venice re-ranks the N candidate masks of a host model, whose own prediction is the default.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hdc_venice.venice.candidates import gather_candidates, masked_argmax
from hdc_venice.venice.features import SCALAR_COLUMNS, Features

# The values that `tune_rule` searches.
NO_TARGET_THRESHOLDS = (None, *(step / 20 for step in range(1, 21)))
AREA_THRESHOLDS = (0.0, *torch.logspace(-4, -1, 19).tolist())
NEWTON_ITERATIONS = 25


class ScalarFeatures(NamedTuple):
    """The features that the baselines read. Each has shape (B, N)."""

    score: Tensor  # The host's confidence
    mean: Tensor  # The mask's mean probability
    peak: Tensor  # The mask's maximum probability
    area: Tensor  # The mask's area, as a fraction of the image
    no_target: Tensor
    valid: Tensor
    is_default: Tensor

    @classmethod
    def from_features(cls, features: Features, scalars: Tensor | None = None) -> "ScalarFeatures":
        """Read the `SCALAR_COLUMNS` of `features.values`, unless they are passed as `scalars`."""
        if scalars is None:
            scalars = features.values[..., SCALAR_COLUMNS]
        mean, peak, area, _, score = scalars.unbind(2)
        return cls(score, mean, peak, area, features.no_target, features.valid, features.is_default)


# The heuristics of table 4 of the Venice-H1 paper. Each returns (B, N) values, and the mask with
# the highest is selected.
HEURISTICS: dict[str, Callable[[ScalarFeatures], Tensor]] = {
    "host": lambda scalars: scalars.score.masked_fill(scalars.is_default, torch.inf),
    "max confidence": lambda scalars: scalars.peak,
    "score x area": lambda scalars: scalars.score * scalars.area,
    "score x mean": lambda scalars: scalars.score * scalars.mean,
}


class Rule(NamedTuple):
    """Selects the best mask by a heuristic, or the no-target candidate if the host has one and
    either threshold is met. Venice files store the fields by name."""

    heuristic: str = "host"  # A key of `HEURISTICS`
    no_target_above: float | None = None  # On the no-target score. None follows the host's default.
    area_below: float = 0.0  # On the best mask's area, as a fraction of the image

    def select_candidates(self, scalars: ScalarFeatures) -> Tensor:
        """Return the (B) indices of the selected candidates."""
        is_no_target = scalars.valid & scalars.no_target
        is_mask = scalars.valid & ~is_no_target
        mask_indices = masked_argmax(HEURISTICS[self.heuristic](scalars), is_mask)
        no_target_indices = masked_argmax(scalars.score, is_no_target)
        if self.no_target_above is None:
            is_likely = (scalars.is_default & is_no_target).any(1)
        else:
            is_likely = gather_candidates(scalars.score, no_target_indices) > self.no_target_above
        is_small = gather_candidates(scalars.area, mask_indices) < self.area_below
        selects_no_target = is_no_target.any(1) & (is_likely | is_small)
        return torch.where(selects_no_target, no_target_indices, mask_indices)


def tune_rule(scalars: ScalarFeatures, ious: Tensor) -> Rule:
    """Return the rule with the highest mean IoU, given the candidates' (B, N) `ious`."""
    if scalars.no_target.any():
        search_grid = itertools.product(HEURISTICS, NO_TARGET_THRESHOLDS, AREA_THRESHOLDS)
        rules = list(itertools.starmap(Rule, search_grid))
    else:
        rules = [Rule(heuristic) for heuristic in HEURISTICS]

    def compute_total_iou(rule: Rule) -> float:
        return gather_candidates(ious, rule.select_candidates(scalars)).sum().item()

    return max(rules, key=compute_total_iou)


def select_with_logistic_gate(
    scalars: ScalarFeatures, is_failure: Tensor, is_training: Tensor
) -> Tensor:
    """Select by score x area where a logistic regression predicts failure, and else the default.

    This is the learned baseline of the Venice-H1 paper.

    Args:
        is_failure: (B) bool, whether the host fails on each sample.
        is_training: (B) bool, the samples on which the regression is fitted.

    Returns:
        (B) indices of the selected candidates, for all samples.
    """
    default_indices = masked_argmax(scalars.is_default.float(), scalars.valid)
    stacked = torch.stack([scalars.score, scalars.mean, scalars.peak, scalars.area], 2)
    inputs = torch.cat([gather_candidates(stacked, default_indices), stacked.flatten(1)], 1)
    mean = inputs[is_training].mean(0)
    std = inputs[is_training].std(0, correction=0) + 1e-6
    inputs = F.pad((inputs - mean) / std, (0, 1), value=1).double()  # The last column is the bias.
    weights = _fit_logistic_regression(inputs[is_training], is_failure[is_training].double())
    heuristic_indices = Rule("score x area").select_candidates(scalars)
    return torch.where(inputs @ weights > 0, heuristic_indices, default_indices)


def _fit_logistic_regression(inputs: Tensor, labels: Tensor) -> Tensor:
    """Return the (C) weights for (M, C) `inputs`, by Newton's method with an L2 penalty of 1."""
    weights = inputs.new_zeros(inputs.shape[1])
    identity = torch.eye(inputs.shape[1])
    for _ in range(NEWTON_ITERATIONS):
        probabilities = (inputs @ weights).sigmoid()
        hessian = inputs.T * (probabilities * (1 - probabilities)) @ inputs + identity
        gradient = inputs.T @ (probabilities - labels) + weights
        weights -= torch.linalg.solve(hessian, gradient)
    return weights
