"""The hierarchical semantic decoder, HSD (section 3.2 of the HDC paper).

It alternates two modules at each resolution, or level. Semantic-to-mask (STM) compares the language
queries with the pixels, which gives a semantic map with one channel per query. Semantic-to-query
(STQ) refines the queries from that map. Equation numbers are the paper's, and the released model is
the one that its authors published.

Shapes: I images, B expressions, N queries, P = H W pixels, C channels.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.acceleration.functional import sum_with_dropout
from hdc_venice.hdc.encoders.text import Queries
from hdc_venice.hdc.layers import MLP, Recomputable, matmul_per_image, resize_bilinear, split_heads

# What `LanguageReactivation` attends to: the decoder's input query, or the current level's input.
Reactivation = Literal["original", "input", "none"]
Grid = tuple[int, int]


class Dropouts(NamedTuple):
    """The dropout probabilities of semantic maps, STQ's residuals and language reactivation."""

    maps: float
    residuals: float
    reactivation: float


class PerHeadProjection(nn.Linear):
    """A linear layer that is never called: STM multiplies by each head's parameters itself."""

    def split_parameters(self, num_heads: int) -> tuple[Tensor, Tensor]:
        """Return the (num_heads, D, C) weight and the (num_heads, 1, D) bias."""
        return self.weight.unflatten(0, (num_heads, -1)), self.bias.view(num_heads, 1, -1)


class SemanticToMask(nn.Module):
    """STM: compute the semantic map from the queries and the pixels (equations 1 to 4).

    There are far fewer queries than pixels, so the pixels' key and value projections are applied
    to the queries instead, which gives the same result.

    Args:
        semantic: if False, the map is the attention scores of equation 1, averaged over the heads.
        gathers: compute the attention output (equation 2) even if `semantic` is False.
    """

    def __init__(self, hidden_dim: int, num_heads: int, *, semantic: bool, gathers: bool) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.language_key = nn.Linear(hidden_dim, hidden_dim)
        self.vision_key = PerHeadProjection(hidden_dim, hidden_dim)
        self.language_value = nn.Linear(hidden_dim, hidden_dim) if semantic else None
        self.vision_value = (
            PerHeadProjection(hidden_dim, hidden_dim) if semantic or gathers else None
        )

    def compute_scores(self, queries: Queries, pixels: Tensor) -> Tensor:
        """Equation 1: (B, N, C) and (I, P, C) -> (B, num_heads, N, P) attention scores."""
        key = split_heads(self.language_key(queries.embeddings), self.num_heads)
        key = key * key.shape[-1] ** -0.5
        weight, bias = self.vision_key.split_parameters(self.num_heads)
        scores = matmul_per_image((key @ weight).flatten(1, 2), pixels)
        return scores.unflatten(1, (self.num_heads, -1)) + key @ bias.mT

    def compute_attention_output(self, scores: Tensor, pixels: Tensor) -> Tensor | None:
        """Equation 2: the (B, num_heads, N, C / num_heads) attention output, or None if unused."""
        if self.vision_value is None:
            return None
        weight, bias = self.vision_value.split_parameters(self.num_heads)
        pooled_pixels = matmul_per_image(scores.softmax(3).flatten(1, 2), pixels.mT)
        return pooled_pixels.unflatten(1, (self.num_heads, -1)) @ weight.mT + bias

    def compute_maps(
        self, queries: Queries, scores: Tensor, attention_output: Tensor | None, dropout: float
    ) -> tuple[Tensor, Tensor]:
        """Equations 3 and 4: the (B, N, P) semantic map, without and with per-head dropout."""
        if self.language_value is None or attention_output is None:
            attention_map = scores.mean(1)
            return attention_map, F.dropout(attention_map, dropout)
        value = split_heads(self.language_value(queries.embeddings), self.num_heads)
        affinity = attention_output @ value.mT / self.num_heads  # (B, num_heads, N, N)
        if queries.bias is not None:
            scores = scores + queries.bias[:, None, :, None].to(scores.dtype)
        attention_weights = scores.softmax(2)
        if dropout:
            head_maps = affinity @ attention_weights
            return head_maps.sum(1), sum_with_dropout(head_maps, dropout)
        semantic_map = affinity.transpose(1, 2).flatten(2) @ attention_weights.flatten(1, 2)
        return semantic_map, semantic_map


class QueryAttention(nn.Module):
    """Multi-head cross-attention between two short sequences."""

    def __init__(self, hidden_dim: int, num_heads: int, *, bias: bool) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = nn.Linear(hidden_dim, hidden_dim, bias=bias)
        self.key = nn.Linear(hidden_dim, hidden_dim, bias=bias)
        self.value = nn.Linear(hidden_dim, hidden_dim, bias=bias)
        self.project = nn.Linear(hidden_dim, hidden_dim)

    def forward(self, x: Tensor, source: Tensor, bias: Tensor | None) -> Tensor:
        """(B, N, C) and (B, M, C) -> (B, N, C). `bias` (B, M) is added to the attention scores."""
        query = split_heads(self.query(x), self.num_heads)
        key = split_heads(self.key(source), self.num_heads)
        value = split_heads(self.value(source), self.num_heads)
        mask = None if bias is None else bias[:, None, None].to(query.dtype)
        attention_output = F.scaled_dot_product_attention(query, key, value, mask)
        return self.project(attention_output.transpose(1, 2).flatten(2))


class SemanticToQuery(nn.Module):
    """STQ: refine the queries by attending to a summary of the semantic map (equations 5, 6).

    The residual connections and the norms are those of the released model.
    """

    def __init__(self, hidden_dim: int, num_heads: int, num_pixels: int, dropout: float) -> None:
        super().__init__()
        self.summarize = MLP(num_pixels, 2 * hidden_dim, hidden_dim)
        self.attention = QueryAttention(hidden_dim, num_heads, bias=False)
        self.output = nn.Linear(hidden_dim, hidden_dim)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_dim) for _ in range(3))
        self.dropout = nn.Dropout(dropout)

    def forward(self, queries: Queries, semantic_map: Tensor) -> Tensor:
        """(B, N, C) and (B, N, P) -> (B, N, C)."""
        summary = self.norms[0](queries.embeddings + self.dropout(self.summarize(semantic_map)))
        attention_output = self.attention(queries.embeddings, summary, queries.bias)
        x = self.norms[1](queries.embeddings + self.dropout(attention_output))
        return F.gelu(self.norms[2](x + self.dropout(self.output(x))))


class DecoderLayer(Recomputable):
    """An STM and its STQ. Without STQ, the next query is the attention output of equation 2.

    Args:
        grid: the height and width of the semantic map that STQ takes.
    """

    def __init__(
        self, stm: SemanticToMask, stq: SemanticToQuery | None, dropout: float, grid: Grid
    ) -> None:
        super().__init__()
        self.stm = stm
        self.stq = stq
        self.dropout = dropout
        self.grid = grid

    def forward(self, queries: Queries, pixels: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        """Return the (B, N, C) next query and the (B, N, P) semantic map, whose size is `grid`."""
        scores = self.stm.compute_scores(queries, pixels)
        attention_output = self.stm.compute_attention_output(scores, pixels)
        dropout = self.dropout if self.training else 0.0
        semantic_map, stq_input = self.stm.compute_maps(queries, scores, attention_output, dropout)
        if self.stq is None:
            assert attention_output is not None, "without STQ, STM must compute equation 2"
            return attention_output.transpose(1, 2).flatten(2), semantic_map
        if tuple(grid) != self.grid:  # STQ has a weight for each pixel.
            stq_input = resize_bilinear(stq_input.unflatten(2, grid), self.grid).flatten(2)
        return self.stq(queries, stq_input), semantic_map


class LanguageReactivation(nn.Module):
    """Cross-attention from the refined query to an earlier one, between two levels."""

    def __init__(self, hidden_dim: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = QueryAttention(hidden_dim, num_heads, bias=True)
        self.norm = nn.LayerNorm(hidden_dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, queries: Queries, language: Tensor) -> Tensor:
        attention_output = self.attention(queries.embeddings, language, queries.bias)
        return self.norm(queries.embeddings + self.dropout(attention_output))


class SemanticDecoder(nn.Module):
    """The hierarchical semantic decoder: refine the query against successively finer features.

    Args:
        grids: each level's height and width, at the input size that STQ's weights are made for.
        num_heads: the number of attention heads in STQ and in language reactivation.
        num_map_heads: the number of attention heads in STM.
        num_layers: the number of `DecoderLayer`s in each level.
        stm, stq: whether each module is enabled. The paper's ablations disable them.
    """

    def __init__(
        self,
        *,
        grids: Sequence[Grid],
        hidden_dim: int,
        num_heads: int,
        num_map_heads: int,
        num_layers: int,
        reactivation: Reactivation,
        dropouts: Dropouts,
        stm: bool,
        stq: bool,
    ) -> None:
        super().__init__()

        def build_layer(grid: Grid, is_last: bool) -> DecoderLayer:
            stm_module = SemanticToMask(
                hidden_dim, num_map_heads, semantic=stm and (stq or is_last), gathers=not stq
            )
            stq_module = None
            if stq:
                stq_module = SemanticToQuery(
                    hidden_dim, num_heads, math.prod(grid), dropouts.residuals
                )
            return DecoderLayer(stm_module, stq_module, dropouts.maps, grid)

        self.reactivation = reactivation
        self.level_embed = nn.Parameter(torch.randn(len(grids), hidden_dim))
        self.levels = nn.ModuleList(
            nn.ModuleList(build_layer(grid, index == num_layers - 1) for index in range(num_layers))
            for grid in grids
        )
        num_reactivations = 0 if reactivation == "none" else len(grids) - 1
        self.reactivations = nn.ModuleList(
            LanguageReactivation(hidden_dim, num_heads, dropouts.reactivation)
            for _ in range(num_reactivations)
        )

    def forward(
        self, queries: Queries, features: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """
        Args:
            features: one (I, H, W, C) map per level, coarsest first.

        Returns:
            Each level's (B, N, C) query, and each level's (B, N, H, W) semantic map.
        """
        original_query = queries.embeddings
        level_queries = []
        semantic_maps = []
        for index, (level, feature_map) in enumerate(zip(self.levels, features, strict=True)):
            grid = feature_map.shape[1:3]
            pixels = feature_map.flatten(1, 2) + self.level_embed[index].to(feature_map.dtype)
            input_query = queries.embeddings
            for layer in level.children():
                query, semantic_map = layer(queries, pixels, grid)
                queries = Queries(query, queries.bias, queries.weight)
            if index < len(self.reactivations):
                language = original_query if self.reactivation == "original" else input_query
                query = self.reactivations[index](queries, language)
                queries = Queries(query, queries.bias, queries.weight)
            level_queries.append(query)
            semantic_maps.append(semantic_map.unflatten(2, grid))
        return level_queries, semantic_maps
