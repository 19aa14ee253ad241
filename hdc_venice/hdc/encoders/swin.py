"""The Swin Transformer, in the form that segmentation models use: feature maps are padded to a
multiple of the window size, and windows never shrink."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdc_venice.acceleration.functional import attend_with_bias
from hdc_venice.config.dependencies import BUILTIN_FEATURES
from hdc_venice.hdc.layers import (
    MLP,
    Recomputable,
    apply_channels_first,
    cache_constant,
    get_coordinate_grid,
)

STAGE_NAMES = BUILTIN_FEATURES
# Added to the attention score of two cells that must not attend to each other.
MASKED_SCORE = -100.0
PATCH_SIZE = 4


class WindowLayout(NamedTuple):
    """The padding, shifting and partitioning of a grid, as one gather in each direction.

    A window has A = window_size ** 2 positions.
    """

    partition_indices: Tensor  # (windows A) the cell at each position, or H W for padding
    reverse_indices: Tensor  # (H W) the position of each cell
    # (windows, 1, A, A) MASKED_SCORE between cells that share a window only because the cyclic
    # shift wrapped around, and otherwise 0
    shift_mask: Tensor
    bias_indices: Tensor  # (A, A) the row of the position bias table for each pair of positions


@cache_constant
def _get_window_layout(
    height: int, width: int, window_size: int, shift: int, device: torch.device
) -> WindowLayout:
    def partition_grid(grid: Tensor) -> Tensor:
        blocks = grid.unflatten(1, (-1, window_size)).unflatten(0, (-1, window_size))
        return blocks.transpose(1, 2).reshape(-1, window_size * window_size)

    num_cells = height * width
    grid = torch.arange(num_cells, device=device).view(height, width)
    grid = F.pad(grid, (0, -width % window_size, 0, -height % window_size), value=num_cells)
    partition_indices = partition_grid(grid.roll((-shift, -shift), (0, 1))).flatten()

    padded_height, padded_width = grid.shape
    is_wrapped_row = torch.arange(padded_height, device=device) >= padded_height - shift
    is_wrapped_column = torch.arange(padded_width, device=device) >= padded_width - shift
    regions = partition_grid(2 * is_wrapped_row[:, None] + is_wrapped_column)
    shift_mask = MASKED_SCORE * (regions[:, None, :, None] != regions[:, None, None, :])

    positions = torch.arange(window_size * window_size, device=device)
    table_offsets = positions // window_size * (2 * window_size - 1) + positions % window_size
    bias_indices = table_offsets[:, None] - table_offsets + 2 * window_size * (window_size - 1)
    reverse_indices = partition_indices.argsort()[:num_cells]
    return WindowLayout(partition_indices, reverse_indices, shift_mask, bias_indices)


class WindowAttention(nn.Module):
    """Self-attention within shifted windows, with a relative position bias."""

    def __init__(self, channels: int, num_heads: int, window_size: int, shift: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.window_size = window_size
        self.shift = shift
        self.qkv = nn.Linear(channels, 3 * channels)
        self.project = nn.Linear(channels, channels)
        self.position_bias = nn.Parameter(torch.empty((2 * window_size - 1) ** 2, num_heads))
        nn.init.trunc_normal_(self.position_bias, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        """(B, H, W, C) -> (B, H, W, C)."""
        batch_size, height, width, channels = x.shape
        layout = _get_window_layout(height, width, self.window_size, self.shift, x.device)
        # All padding cells are equal, so one row of zeros is projected for them.
        qkv = self.qkv(F.pad(x.flatten(1, 2), (0, 0, 0, 1))).index_select(
            1, layout.partition_indices
        )
        qkv = qkv.view(-1, self.window_size**2, 3, self.num_heads, channels // self.num_heads)
        query, key, value = (projection.transpose(1, 2) for projection in qkv.unbind(2))
        bias = self.position_bias.T.index_select(1, layout.bias_indices.flatten())
        bias = bias.view(1, self.num_heads, *layout.bias_indices.shape)
        if self.shift:
            bias = (bias + layout.shift_mask).expand(batch_size, -1, -1, -1, -1).flatten(0, 1)
        output = attend_with_bias(query, key, value, bias.to(query.dtype))
        output = (
            output.transpose(1, 2)
            .reshape(batch_size, -1, channels)
            .index_select(1, layout.reverse_indices)
        )
        return self.project(output).view(x.shape)


class SwinBlock(Recomputable):
    def __init__(
        self, channels: int, num_heads: int, window_size: int, shift: int, drop_path: float
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(channels)
        self.attention = WindowAttention(channels, num_heads, window_size, shift)
        self.norm2 = nn.LayerNorm(channels)
        self.mlp = MLP(channels, 4 * channels, channels, activation="gelu")
        self.drop_path = drop_path

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_branches(x, self._draw_keep_scale(x), self._draw_keep_scale(x))

    def apply_branches(
        self, x: Tensor, attention_scale: Tensor | None, mlp_scale: Tensor | None
    ) -> Tensor:
        """Add both residual branches to (B, H, W, C), each with an optional (B, 1, 1, 1) scale."""
        x = _add_residual(x, self.attention(self.norm1(x)), attention_scale)
        return _add_residual(x, self.mlp(self.norm2(x)), mlp_scale)

    def _draw_keep_scale(self, x: Tensor) -> Tensor | None:
        """Return the (B, 1, 1, 1) factors of stochastic depth, or None if it is off."""
        if not (self.training and self.drop_path):
            return None
        return F.dropout(x.new_ones(len(x), 1, 1, 1), self.drop_path)


def _add_residual(x: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return x + branch if scale is None else torch.addcmul(x, branch, scale)


class PatchMerging(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """(B, H, W, C) -> (B, H/2, W/2, 2C). The four cells are listed column by column."""
        groups = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        return self.reduction(self.norm(groups.permute(0, 1, 3, 4, 2, 5).flatten(3)))


class Swin(nn.Module):
    """A four-stage Swin backbone.

    Args:
        embed_dim: the channels of the first stage. Each later stage doubles them.
        depths, num_heads: the number of blocks and of attention heads in each stage.
        drop_path: the stochastic depth probability of the last block. It grows linearly from 0.
        has_coordinates: add a position embedding, `place`, to the patch embedding.
    """

    def __init__(
        self,
        *,
        embed_dim: int,
        depths: Sequence[int],
        num_heads: Sequence[int],
        window_size: int,
        drop_path: float,
        has_coordinates: bool = False,
    ) -> None:
        super().__init__()
        self.stage_channels = [embed_dim * 2**stage for stage in range(len(STAGE_NAMES))]
        self.embed = nn.Conv2d(3, embed_dim, PATCH_SIZE, stride=PATCH_SIZE)
        self.embed_norm = nn.LayerNorm(embed_dim)
        self.place = nn.Linear(4, embed_dim, bias=False) if has_coordinates else None
        num_blocks = sum(depths)
        drop_paths = (drop_path * index / (num_blocks - 1) for index in range(num_blocks))
        self.stages = nn.ModuleList()
        for channels, depth, stage_heads in zip(
            self.stage_channels, depths, num_heads, strict=True
        ):
            stage = nn.Sequential()
            for index in range(depth):
                shift = window_size // 2 if index % 2 else 0
                stage.append(SwinBlock(channels, stage_heads, window_size, shift, next(drop_paths)))
            self.stages.append(stage)
        self.merges = nn.ModuleList(map(PatchMerging, self.stage_channels[:-1]))

    def forward(
        self, images: Tensor, stage_hook: Callable[[int, Tensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Map (B, 3, H, W), with H and W divisible by 32, to each stage's (B, C, h, w).

        `stage_hook(stage, x)` maps a stage's channels-last output to the next stage's input.
        """
        x = self.embed_norm(
            apply_channels_first(self.embed, images.permute(0, 2, 3, 1).contiguous())
        )
        if self.place is not None:
            x = x + self.place(get_coordinate_grid(x.shape[1], x.shape[2], x.device))
        outputs = {}
        for stage, name in enumerate(STAGE_NAMES):
            if stage > 0:
                x = self.merges[stage - 1](x)
            x = self.stages[stage](x)
            outputs[name] = x.permute(0, 3, 1, 2)
            if stage_hook is not None:
                x = stage_hook(stage, x)
        return outputs
