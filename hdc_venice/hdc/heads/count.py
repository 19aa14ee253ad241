"""HDC's multi-adaptive object counting (MAC), and the prediction of whether a target exists.

Shapes: B expressions, N queries, C channels, K classes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hdc_venice.hdc.layers import MLP

EXISTENCE_HIDDEN_DIMS = (64, 128, 64)


class CountHead(nn.Module):
    """Predicts the object count of each class and the no-target logits (HDC equations 9 and 11).

    Args:
        num_classes: K. With 0, no counts are predicted.
        from_counts: predict existence from the detached counts, not from the pooled query.
    """

    def __init__(self, *, hidden_dim: int, num_classes: int, from_counts: bool) -> None:
        super().__init__()
        self.from_counts = from_counts
        self.count = (
            MLP(hidden_dim, 2 * hidden_dim, 2 * hidden_dim, num_classes) if num_classes else None
        )
        self.existence = MLP(num_classes if from_counts else hidden_dim, *EXISTENCE_HIDDEN_DIMS, 2)

    def forward(
        self, queries: Sequence[Tensor], query_weights: Tensor, pooled_query: Tensor
    ) -> tuple[Tensor, Tensor]:
        """
        Args:
            queries: each level's (B, N, C) query.
            query_weights: (B, N) each query's weight in the sum of the counts over the queries.
            pooled_query: (B, C).

        Returns:
            (B, K) counts, and (B, 2) logits in which index 1 means no target.
        """
        if self.count is None:
            counts = pooled_query[:, :0]
        else:
            query_counts = self.count(torch.stack(list(queries))).float().mean(0)
            counts = (query_counts * query_weights[..., None]).sum(1)
        existence_input = counts.detach() if self.from_counts else pooled_query
        return counts, self.existence(existence_input).float()
