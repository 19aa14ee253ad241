"""Multi-level mask aggregation, MMA (equations 7 and 8 of the HDC paper).

At each resolution, or level, the semantic decoder gives N queries and a semantic map with one
channel per query. A kernel projects those N channels to background and target logits.

Shapes: B expressions, N queries.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hdc_venice.hdc.layers import MLP, resize_bilinear


def _build_kernel_head(hidden_dim: int) -> nn.Sequential:
    return nn.Sequential(
        MLP(hidden_dim, hidden_dim, hidden_dim, hidden_dim), nn.Linear(hidden_dim, 2)
    )


class LevelKernels(nn.Module):
    """The HDC paper's kernels: each level's query gives the (B, N, 2) kernel of its own map."""

    def __init__(self, *, hidden_dim: int, num_levels: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(_build_kernel_head(hidden_dim) for _ in range(num_levels))

    def forward(self, queries: Sequence[Tensor], maps: Sequence[Tensor]) -> list[Tensor]:
        return [head(query) for head, query in zip(self.heads, queries, strict=True)]


class GatedKernels(nn.Module):
    """The kernels of the HDC authors' released model: one kernel, gated per level and query.

    The kernel comes from the last level's query, and a gate is a learned sigmoid weight. The
    authors gate the maps and sum them. Gating the kernel gives the same mask with less work.
    `row_gates` holds each level's gate over the queries.
    """

    def __init__(self, *, hidden_dim: int, num_levels: int, num_queries: int) -> None:
        super().__init__()
        self.head = _build_kernel_head(hidden_dim)
        self.level_gate = nn.Linear(hidden_dim, 1)
        self.row_gates = nn.ModuleList(
            MLP(num_queries, max(1, num_queries // 4), num_queries, bias=False)
            for _ in range(num_levels)
        )

    def forward(self, queries: Sequence[Tensor], maps: Sequence[Tensor]) -> list[Tensor]:
        kernel = self.head(queries[-1])
        kernels = []
        for query, semantic_map, query_gate in zip(queries, maps, self.row_gates, strict=True):
            level_weight = self.level_gate(query.detach().mean(1)).sigmoid()
            mean_logits = query_gate(semantic_map.mean((2, 3)))
            max_logits = query_gate(semantic_map.amax((2, 3)))
            query_weights = (mean_logits + max_logits).sigmoid()
            kernels.append(kernel * (level_weight * query_weights)[..., None])
        return kernels


def apply_kernel(kernel: Tensor, semantic_map: Tensor) -> Tensor:
    """Project a (B, N, H, W) map by a (B, N, 2) kernel to (B, 2, H, W) logits (equation 7).

    The product is computed in float32.
    """
    with torch.autocast(kernel.device.type, enabled=False):
        logits = kernel.float().mT @ semantic_map.float().flatten(2)
    return logits.unflatten(2, semantic_map.shape[2:])


def aggregate_masks(masks: Sequence[Tensor], weights: Sequence[float]) -> list[Tensor]:
    """Return the cumulative weighted sums of the levels' (B, 2, H, W) `masks` (equation 8).

    The coarsest level comes first, and each sum has the size of its last level.
    """
    cumulative_masks: list[Tensor] = []
    for mask, weight in zip(masks, weights, strict=True):
        aggregated = weight * mask
        if cumulative_masks:
            aggregated = aggregated + resize_bilinear(cumulative_masks[-1], mask.shape[2:])
        cumulative_masks.append(aggregated)
    return cumulative_masks
