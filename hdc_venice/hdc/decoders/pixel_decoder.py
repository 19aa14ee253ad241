"""The deformable pixel decoder, which has Mask2Former's layout and initial values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdc_venice.acceleration.functional import softmax_short_rows
from hdc_venice.hdc.layers import (
    MLP,
    Recomputable,
    apply_channels_first,
    cache_constant,
    resize_like,
)
from hdc_venice.ops import ms_deform_attn, ms_deform_attn_reference

NUM_LEVELS = 3
NUM_POINTS = 4  # Sampling points per query, head and level.
CHANNELS_PER_GROUP = 8
POSITION_TEMPERATURE = 10000.0  # The base of the sinusoidal position encoding's frequencies.
Shapes = tuple[tuple[int, int], ...]


class LevelGeometry(NamedTuple):
    """The positions of the S cells of all levels, coarsest level first."""

    shapes: Shapes  # Each level's height and width.
    spatial_shapes: Tensor  # (NUM_LEVELS, 2) the same, as a tensor
    centers: Tensor  # (S, 2) x and y, from 0 to 1
    cell_sizes: Tensor  # (NUM_LEVELS, 1, 2) a cell's width and height, as fractions of its level
    level_indices: Tensor  # (S) the level of each cell
    position_encoding: Tensor  # (S, C) sinusoidal


@cache_constant
def _get_level_geometry(shapes: Shapes, hidden_dim: int, device: torch.device) -> LevelGeometry:
    spatial_shapes = torch.tensor(shapes, device=device)
    grids = [
        torch.cartesian_prod(
            torch.arange(height, device=device), torch.arange(width, device=device)
        )
        for height, width in shapes
    ]
    level_indices = torch.cat(
        [torch.full_like(grid[:, 0], index) for index, grid in enumerate(grids)]
    )
    coordinates = torch.cat(grids)  # (S, 2) row and column
    level_sizes = spatial_shapes[level_indices]
    num_frequencies = hidden_dim // 4
    exponents = -torch.arange(num_frequencies, device=device) / num_frequencies
    frequencies = POSITION_TEMPERATURE**exponents
    angles = 2 * math.pi * ((coordinates + 1) / (level_sizes + 1e-6))[..., None] * frequencies
    return LevelGeometry(
        shapes=shapes,
        spatial_shapes=spatial_shapes,
        centers=((coordinates + 0.5) / level_sizes).flip(1),
        cell_sizes=1 / spatial_shapes.flip(1)[:, None],
        level_indices=level_indices,
        position_encoding=torch.stack([angles.sin(), angles.cos()], -1).flatten(1),
    )


class DeformableLayer(Recomputable):
    """A post-norm transformer layer with multi-scale deformable self-attention."""

    def __init__(self, hidden_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.offsets = nn.Linear(hidden_dim, num_heads * NUM_LEVELS * NUM_POINTS * 2)
        self.weights = nn.Linear(hidden_dim, num_heads * NUM_LEVELS * NUM_POINTS)
        self.value = nn.Linear(hidden_dim, hidden_dim)
        self.project = nn.Linear(hidden_dim, hidden_dim)
        self.norm1 = nn.LayerNorm(hidden_dim)
        self.mlp = MLP(hidden_dim, 4 * hidden_dim, hidden_dim)
        self.norm2 = nn.LayerNorm(hidden_dim)
        self._init_weights()

    @torch.no_grad()
    def _init_weights(self) -> None:
        for layer in (self.value, self.project, *self.mlp):
            nn.init.xavier_uniform_(layer.get_parameter("weight"))
        for parameter in (self.value.bias, self.project.bias, self.offsets.weight):
            parameter.zero_()
        for parameter in self.weights.parameters():
            parameter.zero_()
        # Each head initially samples in its own direction, 1 to NUM_POINTS cells away.
        angles = torch.arange(self.num_heads) * 2 * math.pi / self.num_heads
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        directions /= directions.abs().amax(1, keepdim=True)
        initial_offsets = directions[:, None, None] * torch.arange(1, NUM_POINTS + 1)[:, None]
        self.offsets.bias.copy_(initial_offsets.expand(-1, NUM_LEVELS, -1, -1).flatten())

    def forward(self, x: Tensor, position_embedding: Tensor, geometry: LevelGeometry) -> Tensor:
        """(B, S, C) -> (B, S, C)."""
        query = x + position_embedding
        offsets = self.offsets(query).unflatten(2, (self.num_heads, -1))
        # With the constants expanded per head, these products run over long contiguous rows.
        scales = geometry.cell_sizes.expand(-1, NUM_POINTS, -1).flatten()
        centers = geometry.centers.repeat(1, NUM_LEVELS * NUM_POINTS)[:, None]
        locations = torch.addcmul(centers, offsets, scales).unflatten(
            3, (NUM_LEVELS, NUM_POINTS, 2)
        )
        weights = softmax_short_rows(self.weights(query).unflatten(2, (self.num_heads, -1)))
        value = self.value(x).unflatten(2, (self.num_heads, -1))
        weights = weights.unflatten(3, (NUM_LEVELS, NUM_POINTS))
        if torch.compiler.is_exporting():  # ONNX has no such operator.
            attention_output = ms_deform_attn_reference(value, geometry.shapes, locations, weights)
        else:
            attention_output = ms_deform_attn(value, geometry.spatial_shapes, locations, weights)
        x = self.norm1(x + self.project(attention_output))
        return self.norm2(x + self.mlp(x))


class ChannelsLastGroupNorm(nn.GroupNorm):
    """Group normalization of (B, H, W, C), with `CHANNELS_PER_GROUP` channels in each group."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels // CHANNELS_PER_GROUP, channels)

    def forward(self, x: Tensor) -> Tensor:
        return apply_channels_first(super().forward, x)


class DeformableEncoder(nn.Module):
    """Deformable attention over three maps, coarsest first."""

    def __init__(
        self, in_channels: Sequence[int], *, hidden_dim: int, num_heads: int, num_layers: int
    ) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(
            nn.Sequential(nn.Linear(channels, hidden_dim), ChannelsLastGroupNorm(hidden_dim))
            for channels in in_channels
        )
        self.level_embed = nn.Parameter(torch.randn(NUM_LEVELS, hidden_dim))
        self.layers = nn.ModuleList(
            DeformableLayer(hidden_dim, num_heads) for _ in range(num_layers)
        )

    def encode_levels(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Project each (B, H, W, C) map to `hidden_dim` channels, and attend across all maps."""
        levels = [project(x) for project, x in zip(self.inputs, features, strict=True)]
        shapes = tuple((x.shape[1], x.shape[2]) for x in levels)
        tokens = torch.cat([x.flatten(1, 2) for x in levels], 1)
        geometry = _get_level_geometry(shapes, tokens.shape[2], tokens.device)
        level_embedding = self.level_embed.index_select(0, geometry.level_indices)
        position_embedding = (geometry.position_encoding + level_embedding).to(tokens.dtype)
        for layer in self.layers:
            tokens = layer(tokens, position_embedding, geometry)
        outputs = tokens.split([height * width for height, width in shapes], 1)
        return [
            x.unflatten(1, shape).contiguous() for x, shape in zip(outputs, shapes, strict=True)
        ]


class PixelDecoder(DeformableEncoder):
    """Deformable attention at strides 32, 16 and 8, then one FPN step to stride 4."""

    # `install_fast_layers` turns the layers named here into Winograd convolutions.
    winograd_layer_names = ("smooth",)

    def __init__(
        self, *, in_channels: Sequence[int], hidden_dim: int, num_heads: int, num_layers: int
    ) -> None:
        stride4_channels, *coarser_channels = in_channels
        super().__init__(
            coarser_channels[::-1],
            hidden_dim=hidden_dim,
            num_heads=num_heads,
            num_layers=num_layers,
        )
        self.lateral = nn.Linear(stride4_channels, hidden_dim, bias=False)
        self.lateral_norm = ChannelsLastGroupNorm(hidden_dim)
        self.smooth = nn.Conv2d(hidden_dim, hidden_dim, 3, padding=1, bias=False)
        self.smooth_norm = ChannelsLastGroupNorm(hidden_dim)
        self.output = nn.Linear(hidden_dim, hidden_dim)
        for projection in self.inputs:
            nn.init.xavier_uniform_(projection.get_parameter("0.weight"))
            nn.init.zeros_(projection.get_parameter("0.bias"))
        for weight in (self.lateral.weight, self.smooth.weight, self.output.weight):
            nn.init.kaiming_uniform_(weight, a=1)
        nn.init.zeros_(self.output.bias)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Map (B, H, W, C) at strides 4, 8, 16 and 32 to (B, H, W, hidden_dim) at 16, 8 and 4."""
        stride4, *coarser_features = features
        _, stride16, stride8 = self.encode_levels(coarser_features[::-1])
        x = self.lateral_norm(self.lateral(stride4))
        x = x + resize_like(stride8, stride4)
        x = self.smooth_norm(apply_channels_first(self.smooth, x)).relu()
        return [stride16, stride8, self.output(x)]
