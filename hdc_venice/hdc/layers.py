"""Small layers and tensor functions that HDC's modules share.

Shapes: I images, B expressions, C channels, H x W pixels or cells, N tokens.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn

from hdc_venice.acceleration.functional import attend_with_bias
from hdc_venice.acceleration.linear import Activation, apply_with_activation, batched_linear
from hdc_venice.utils.errors import InputError


class MLP(nn.Sequential):
    """Linear layers, with an activation after each but the last.

    Args:
        dims: the input dimension, the hidden dimensions and the output dimension.
    """

    def __init__(self, *dims: int, activation: Activation = "relu", bias: bool = True) -> None:
        layers = [
            nn.Linear(in_dim, out_dim, bias=bias) for in_dim, out_dim in itertools.pairwise(dims)
        ]
        super().__init__(*layers)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, output_layer = self
        for layer in hidden_layers:
            x = apply_with_activation(layer, x, self.activation)
        return output_layer(x)


def apply_channels_first(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of (B, C, H, W) to (B, H, W, C), without a copy."""
    return function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def resize_bilinear(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (B, C, H, W) bilinearly. This is "Up" in the HDC paper."""
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def resize_like(x: Tensor, reference: Tensor) -> Tensor:
    """Resize (B, H, W, C) to the height and width of the channels-last `reference`."""
    return apply_channels_first(lambda maps: resize_bilinear(maps, reference.shape[1:3]), x)


def downsample_2x(x: Tensor) -> Tensor:
    """Average (I, H, W, C) over cells of 2 x 2."""
    return apply_channels_first(lambda maps: F.avg_pool2d(maps, 2, ceil_mode=True), x)


def matmul_per_image(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.mT` where each image has B / I consecutive expressions:
    (B, M, C) and (I, N, C) -> (B, M, N)."""
    if torch.compiler.is_exporting():  # In an exported graph, I is B or 1.
        return x @ weight.mT
    rows_per_image = x.reshape(len(weight), -1, x.shape[2])
    return batched_linear(rows_per_image, weight).view(*x.shape[:2], -1)


def repeat_per_expression(x: Tensor, num_expressions: int) -> Tensor:
    """(I, ...) -> (B, ...) where each image has B / I consecutive expressions."""
    if torch.compiler.is_exporting():
        return x.expand(num_expressions, *x.shape[1:])
    return x[:, None].expand(-1, num_expressions // len(x), *x.shape[1:]).flatten(0, 1)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select rows per sample: (B, P, C) `values` and (B, Q) `indices` -> (B, Q, C)."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def select_row(values: Tensor, index: Tensor) -> Tensor:
    """Compute `values[index]` without reading the scalar `index`, so that it can be exported."""
    return values.index_select(0, index[None]).squeeze(0)


def check_hidden_states(indices: Sequence[int], config: Any) -> None:
    """Raise `InputError` if the encoder with the transformers `config` lacks a hidden state."""
    for index in indices:
        if not -config.num_hidden_layers - 1 <= index <= config.num_hidden_layers:
            raise InputError(
                f"HIDDEN_STATES has {index}, but the {config.model_type} encoder has "
                f"{config.num_hidden_layers} layers. Choose from 0 to {config.num_hidden_layers}"
            )


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """(B, N, num_heads D) -> (B, num_heads, N, D)."""
    return x.unflatten(-1, (num_heads, -1)).transpose(1, 2)


def cache_constant[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a function whose tensors depend only on sizes and a device, except when compiling."""
    # Created outside inference mode, or a later training step could not use them.
    cached_function = functools.lru_cache(maxsize=32)(torch.inference_mode(False)(function))
    captured_results: dict[Any, Result] = {}  # Never evicted: CUDA graphs keep reading them.

    @functools.wraps(function)
    def get_constant(*arguments: Any) -> Result:
        if torch.compiler.is_compiling():
            return function(*arguments)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return captured_results.setdefault(arguments, cached_function(*arguments))
        return cached_function(*arguments)

    return get_constant


@cache_constant
def get_coordinate_grid(height: int, width: int, device: torch.device) -> Tensor:
    """Return (H, W, 4): each cell center's y and x in [-1, 1], then a soft sign of each."""
    axes = [(2 * torch.arange(size, device=device) + 1) / size - 1 for size in (height, width)]
    grid = torch.stack(torch.meshgrid(axes, indexing="ij"), 2)
    return torch.cat([grid, (4 * grid).tanh()], 2)


class AttentionLayer(nn.Module):
    """A pre-norm transformer layer: self-attention, then an MLP."""

    def __init__(self, hidden_dim: int, num_heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.dropout = nn.Dropout(dropout)
        self.qkv = nn.Linear(hidden_dim, 3 * hidden_dim)
        self.project = nn.Linear(hidden_dim, hidden_dim)
        self.mlp = MLP(hidden_dim, 2 * hidden_dim, hidden_dim, activation="gelu")
        self.norm1 = nn.LayerNorm(hidden_dim)
        self.norm2 = nn.LayerNorm(hidden_dim)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """(B, N, C) -> (B, N, C). `bias` (B, num_heads, N, N) is added to the attention scores."""
        query, key, value = split_heads(self.qkv(self.norm1(x)), 3 * self.num_heads).chunk(3, 1)
        if bias is None:
            attention_output = F.scaled_dot_product_attention(query, key, value)
        else:
            attention_output = attend_with_bias(query, key, value, bias.to(query.dtype))
        x = x + self.dropout(self.project(attention_output.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.norm2(x)))


class Recomputable(nn.Module):
    """A block whose activations can be dropped in training and recomputed for the backward pass."""

    recompute = False

    def __call__(self, *arguments: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return torch.utils.checkpoint.checkpoint(
                super().__call__, *arguments, use_reentrant=False
            )
        return super().__call__(*arguments)
