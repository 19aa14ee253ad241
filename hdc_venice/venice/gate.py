"""The gate (equation 10 of the Venice-H1 paper), and the input range in which it applies.

The gate decides whether an alternative mask replaces the default, which is the prediction of the
re-ranked host model. A candidate's gain is its IoU minus the default's.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.venice.candidates import gather_candidates, masked_argmax
from hdc_venice.venice.features import Features

# The values that `search_gate` tries, from the most conservative.
SEARCH_THRESHOLDS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.0)
SEARCH_MARGINS = (0.2, 0.1, 0.05, 0.02, 0.0)

# An input's range is padded on both ends, because new samples exceed the fitted range slightly.
RELATIVE_RANGE_PADDING = 0.25  # A fraction of the range
ABSOLUTE_RANGE_PADDING = 0.05  # For inputs that were nearly constant


class Gate(NamedTuple):
    """Selects the alternative with the highest predicted gain if all three thresholds are exceeded.

    Venice files store the fields by name.
    """

    threshold: float  # The failure probability must exceed this. 1 closes the gate.
    margin: float = 0.0  # The best alternative's predicted gain must exceed this.
    gap: float = 0.0  # That gain must exceed the second best by more than this. 0 skips this test.

    def select_candidates(
        self, failure_probabilities: Tensor, gains: Tensor, features: Features
    ) -> Tensor:
        """Return (B) candidate indices. A sample with a NaN keeps its default.

        Args:
            failure_probabilities: (B) the predicted probability that the host fails.
            gains: (B, N) the predicted IoU gains.
        """
        alternative_gains = gains.masked_fill(~features.is_alternative, -torch.inf)
        is_open = (failure_probabilities > self.threshold) & (
            alternative_gains.amax(1) > self.margin
        )
        if self.gap:
            padded_gains = F.pad(alternative_gains, (0, 1), value=-torch.inf)  # N may be 1.
            best_gain, second_gain = padded_gains.topk(2).values.unbind(1)
            is_open &= best_gain - second_gain > self.gap
        return torch.where(is_open, masked_argmax(gains, features.is_alternative), features.default)


CLOSED_GATE = Gate(threshold=1.0)


def search_gate(
    failure_probabilities: Tensor, gains: Tensor, features: Features, gt_gains: Tensor
) -> Gate:
    """Return the gate with the highest mean of `gt_gains`. Ties go to the most conservative."""

    def compute_total_gain(gate: Gate) -> float:
        indices = gate.select_candidates(failure_probabilities, gains, features)
        return gather_candidates(gt_gains, indices).sum().item()

    gates = itertools.starmap(Gate, itertools.product(SEARCH_THRESHOLDS, SEARCH_MARGINS))
    return max(gates, key=compute_total_gain)


class InputRange(nn.Module):
    """The range of each of the re-ranker's C inputs on the fitting samples. It starts unbounded.

    Predictions outside the range are unreliable, so Venice keeps the default there.

    Args:
        is_checked: (C) False on the inputs that may take any value.
    """

    bounds: Tensor  # (2, C) lower and upper
    is_checked: Tensor

    def __init__(self, is_checked: Tensor) -> None:
        super().__init__()
        unbounded = torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, len(is_checked))
        self.register_buffer("bounds", unbounded, persistent=False)
        self.register_buffer("is_checked", is_checked, persistent=False)

    def fit_batches(self, batches: Iterable[Tensor]) -> None:
        """Set the bounds from (M, C) inputs of valid candidates."""
        extremes = torch.cat([torch.stack(batch.aminmax(dim=0)) for batch in batches])
        lower, upper = extremes.aminmax(dim=0)
        padding = RELATIVE_RANGE_PADDING * (upper - lower) + ABSOLUTE_RANGE_PADDING
        self.bounds.copy_(torch.stack([lower - padding, upper + padding]))

    def forward(self, inputs: Tensor, valid: Tensor) -> Tensor:
        """Return (B) whether a `valid` (B, N) candidate has (B, N, C) `inputs` out of range."""
        lower, upper = self.bounds.unbind()
        is_outside = (((inputs < lower) | (inputs > upper)) & self.is_checked).any(2)
        return (is_outside & valid).any(1)
