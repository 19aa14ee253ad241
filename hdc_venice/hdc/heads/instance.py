"""Predicting one mask for each referred object. This is not in the HDC paper.

A cell is a position of the second finest feature map. A seed is the cell from which an instance
query is initialized.

Shapes: I images, B expressions, Q instance queries, P = h w cells, H x W pixels at stride 4.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.hdc.decoders.semantic_decoder import QueryAttention
from hdc_venice.hdc.encoders.text import Queries
from hdc_venice.hdc.layers import (
    MLP,
    gather_rows,
    get_coordinate_grid,
    matmul_per_image,
    repeat_per_expression,
    resize_bilinear,
)

MASK_DIM = 32  # The channels of the mask features, and of each query's kernel for them.
NUM_LAYERS = 2
# A seed's inputs besides its cell's features: the 4 channels of `get_coordinate_grid`, and the mask
# logit.
NUM_SEED_FEATURES = 5
# A query's outputs besides its kernel: a center offset (2), falloffs (2), the weight of HDC's mask
# logits, a bias and a score.
NUM_MASK_PARAMETERS = 7
LOGIT_TEMPERATURE = 4  # Divides the mask logits for seed selection and for the seeds' inputs.
OFFSET_DIVISOR = 4  # A mask's center is its seed's position plus offset / OFFSET_DIVISOR.
# Along each axis, a mask logit decreases with the distance from the mask's center:
# penalty = FALLOFF_SCALE * softplus(falloff) * distance ** 2
FALLOFF_SCALE = 8
MAX_SEED_DISTANCE = 4  # Larger squared distances from earlier seeds add no priority.


class InstanceLogits(NamedTuple):
    """The mask and the score of each instance query. Q is 0 without an `InstanceHead`."""

    logits: Tensor  # (B, Q, H, W) at stride 4
    scores: Tensor  # (B, Q) the logit that a query holds a target that no other query holds


class InstanceLayer(nn.Module):
    """A transformer layer in which instance queries attend to each other and to the expression."""

    def __init__(self, hidden_dim: int, num_heads: int) -> None:
        super().__init__()
        self.attention = QueryAttention(hidden_dim, num_heads, bias=True)
        self.mlp = MLP(hidden_dim, 2 * hidden_dim, hidden_dim)
        self.norm1 = nn.LayerNorm(hidden_dim)
        self.norm2 = nn.LayerNorm(hidden_dim)

    def forward(self, instance_queries: Tensor, language: Queries) -> Tensor:
        """(B, Q, C) -> (B, Q, C)."""
        num_queries = instance_queries.shape[1]
        bias = None if language.bias is None else F.pad(language.bias, (num_queries, 0))
        source = torch.cat([instance_queries, language.embeddings], 1)
        x = self.norm1(instance_queries + self.attention(instance_queries, source, bias))
        return self.norm2(x + self.mlp(x))


class InstanceHead(nn.Module):
    """Split HDC's mask into instances.

    Queries start from seed cells with high mask logits, so they need not learn to locate objects.
    """

    def __init__(
        self, *, hidden_dim: int, num_heads: int, num_queries: int, pixel_dim: int
    ) -> None:
        super().__init__()
        # A learned embedding for each query index.
        self.order = nn.Parameter(torch.randn(num_queries, hidden_dim) / 2)
        # Computes the initial queries from the seeds' features.
        self.start = MLP(hidden_dim + NUM_SEED_FEATURES, hidden_dim, hidden_dim)
        self.layers = nn.ModuleList(InstanceLayer(hidden_dim, num_heads) for _ in range(NUM_LAYERS))
        self.pixels = nn.Linear(pixel_dim, MASK_DIM)  # Projects pixels to mask features.
        self.head = MLP(hidden_dim, hidden_dim, MASK_DIM + NUM_MASK_PARAMETERS)

    def forward(
        self, cell_features: Tensor, pixel_features: Tensor, logits: Tensor, language: Queries
    ) -> InstanceLogits:
        """
        Args:
            cell_features: (I, h, w, C) the second finest feature map.
            pixel_features: (I, H, W, D) the feature map at stride 4.
            logits: (B, H, W) HDC's mask at stride 4.
        """
        batch_size = logits.shape[0]
        cell_features = repeat_per_expression(cell_features, batch_size)
        cell_grid_size = cell_features.shape[1:3]
        cell_logits = resize_bilinear(logits.detach()[:, None], cell_grid_size).flatten(1)
        cell_grid = get_coordinate_grid(*cell_grid_size, cell_features.device).flatten(0, 1)
        cell_coordinates = cell_grid[:, :2]
        cell_features = cell_features.flatten(1, 2)
        seeds = _select_seeds(
            cell_features.detach(), cell_coordinates, cell_logits, len(self.order)
        )
        seed_features = [
            gather_rows(cell_features, seeds),
            gather_rows(cell_grid.expand(batch_size, -1, -1), seeds),
            gather_rows(cell_logits[..., None] / LOGIT_TEMPERATURE, seeds),
        ]
        instance_queries = self.start(torch.cat(seed_features, 2)) + self.order
        for layer in self.layers:
            instance_queries = layer(instance_queries, language)

        kernels, parameters = self.head(instance_queries).split([MASK_DIM, NUM_MASK_PARAMETERS], 2)
        mask_features = self.pixels(pixel_features).flatten(1, 2)
        similarity = matmul_per_image(kernels, mask_features).unflatten(2, logits.shape[1:])
        parameters = parameters.float()[..., None, None]
        offset_y, offset_x, falloff_y, falloff_x, logit_weight, bias, scores = parameters.unbind(2)
        # A mask also decays with the distance from its center, which separates similar objects.
        pixel_grid = get_coordinate_grid(*logits.shape[1:], logits.device)
        seed_y, seed_x = cell_coordinates[seeds][..., None, None].unbind(2)
        distance_y = pixel_grid[:, :1, 0] - seed_y - offset_y / OFFSET_DIVISOR
        penalty_y = distance_y.square() * (FALLOFF_SCALE * F.softplus(falloff_y))
        distance_x = pixel_grid[:1, :, 1] - seed_x - offset_x / OFFSET_DIVISOR
        penalty_x = distance_x.square() * (FALLOFF_SCALE * F.softplus(falloff_x))
        masks = similarity + logit_weight * logits[:, None] + (bias - penalty_y) - penalty_x
        return InstanceLogits(masks, scores[..., 0, 0])


def _select_seeds(features: Tensor, coordinates: Tensor, logits: Tensor, num_seeds: int) -> Tensor:
    """Select cells by farthest-point sampling, weighted by their probability of being a target.

    Args:
        features: (B, P, C).
        coordinates: (P, 2).
        logits: (B, P) mask logits.

    Returns:
        (B, num_seeds) cell indices.
    """
    unit_features = F.normalize(features.float(), dim=2)
    points = torch.cat([unit_features, coordinates.expand(features.shape[0], -1, -1)], 2)
    squared_norms = points.square().sum(2)
    likelihood = (F.logsigmoid(logits) / LOGIT_TEMPERATURE).exp()
    priority = MAX_SEED_DISTANCE * likelihood
    seeds = []
    for _ in range(num_seeds):
        seed = priority.argmax(1, keepdim=True)
        seeds.append(seed)
        seed_point = gather_rows(points, seed)
        squared_distances = (
            squared_norms + squared_norms.gather(1, seed) - 2 * (seed_point @ points.mT)[:, 0]
        )
        priority = priority.minimum(likelihood * squared_distances)
    return torch.cat(seeds, 1)
