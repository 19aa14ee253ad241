"""The selector between a clause's object candidate, its dense candidate and no target.

A clause is one parsed noun phrase. Its object candidate is a union of object proposals, and its
dense candidate is the mask that the dense head predicts from SigLIP 2's similarity maps.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor, nn

HIDDEN_DIM = 32
MAX_STANDARD_SCORE = 4.0  # Standardized features are clamped to this magnitude.


class MaskSource(enum.IntEnum):
    OBJECT = 0
    DENSE = 1


class SelectorFeatures(NamedTuple):
    """The selector's input. Each tensor is a scalar, and no feature identifies a name."""

    object_presence: Tensor
    object_score: Tensor
    referring_score: Tensor
    object_quality: Tensor
    category_logit: Tensor
    category_agreement: Tensor
    object_log_area: Tensor
    dense_presence: Tensor
    dense_quality: Tensor
    dense_log_area: Tensor
    is_dense_empty: Tensor
    candidate_iou: Tensor
    object_coverage: Tensor
    dense_coverage: Tensor
    object_similarity: Tensor
    is_category: bool
    is_person: bool
    is_elliptical: bool
    is_part: bool
    has_category_word: bool
    is_compound: bool
    has_relation: bool
    has_direction: bool
    log_word_count: float

    def to_tensor(self) -> Tensor:
        """Return the (F) features as float32."""
        device = self.object_presence.device
        return torch.stack([torch.as_tensor(x, dtype=torch.float32, device=device) for x in self])


class SelectorLogits(NamedTuple):
    iou: Tensor  # (B, 2) each `MaskSource`'s expected IoU, which is 0 if there is no target
    correctness: Tensor  # (B, 2) whether each source's IoU is at least 0.5
    no_target: Tensor  # (B, 1)


class SourceSelector(nn.Module):
    """A linear model plus a small MLP, on standardized `SelectorFeatures`."""

    def __init__(self) -> None:
        super().__init__()
        num_features = len(SelectorFeatures._fields)
        self._output_sizes = [len(MaskSource), len(MaskSource), 1]
        num_outputs = sum(self._output_sizes)
        self.mean = nn.Buffer(torch.zeros(num_features))
        self.std = nn.Buffer(torch.ones(num_features))
        self.linear = nn.Linear(num_features, num_outputs)
        self.mlp = nn.Sequential(
            nn.Linear(num_features, HIDDEN_DIM), nn.GELU(), nn.Linear(HIDDEN_DIM, num_outputs)
        )

    def forward(self, features: Tensor) -> SelectorLogits:
        """Predict from (B, F) `features`, in the order of `SelectorFeatures`."""
        x = ((features - self.mean) / self.std).clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        return SelectorLogits(*(self.linear(x) + self.mlp(x)).split(self._output_sizes, 1))
