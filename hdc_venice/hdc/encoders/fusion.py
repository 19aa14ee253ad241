"""Fusion of language into every stage of a backbone, by the LAVT model's pixel-word attention.

Shapes: I images, B expressions, T tokens, P = H W pixels, C channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hdc_venice.acceleration.linear import apply_with_activation
from hdc_venice.hdc.encoders.text import PADDING_PENALTY, TextFeatures
from hdc_venice.hdc.layers import MLP

EPSILON = 1e-5


def _select_per_expression(x: Tensor, image_indices: Tensor | None) -> Tensor:
    """(I, ...) -> (B, ...). Without `image_indices`, images and expressions pair up in order."""
    return x if image_indices is None else x.index_select(0, image_indices)


class PixelWordAttention(nn.Module):
    """Attend from each pixel to the words, and multiply the result into the pixel's features."""

    def __init__(self, channels: int, text_dim: int) -> None:
        super().__init__()
        # A softmax or an instance norm would cancel a bias on any of these four.
        self.query = nn.Linear(channels, channels, bias=False)
        self.key = nn.Linear(text_dim, channels, bias=False)
        self.value = nn.Linear(text_dim, channels, bias=False)
        self.language = nn.Linear(channels, channels, bias=False)
        self.vision = nn.Linear(channels, channels)
        self.mix = nn.Linear(channels, channels)

    def forward(self, x: Tensor, text: TextFeatures, image_indices: Tensor | None) -> Tensor:
        """(I, H, W, C) -> (B, H, W, C). Image-only terms are computed once per image."""
        # Query and language are instance-normalized. Both scales are applied to the few words
        # instead of the many pixels.
        query = self.query(x).flatten(1, 2)
        query = query - query.mean(1, keepdim=True)
        scale = (query.float().square().mean(1, keepdim=True) + EPSILON).rsqrt()
        key = (
            self.key(text.words)
            * _select_per_expression(scale, image_indices)
            * x.shape[-1] ** -0.5
        )
        scores = key @ _select_per_expression(query, image_indices).mT  # (B, T, H W)
        attention_weights = (scores - PADDING_PENALTY * ~text.attention_mask[..., None]).softmax(1)
        attention_weights = attention_weights - attention_weights.mean(2, keepdim=True)
        value = self.language(self.value(text.words))
        language = attention_weights.mT @ _scale_to_unit_variance(value, attention_weights)
        vision = _select_per_expression(
            apply_with_activation(self.vision, x, "gelu"), image_indices
        )
        return apply_with_activation(self.mix, vision * language.view(vision.shape), "gelu")


def _scale_to_unit_variance(value: Tensor, attention_weights: Tensor) -> Tensor:
    """Scale (B, T, C) `value` so that its sums with centered (B, T, P) weights have variance 1."""
    with torch.autocast(value.device.type, enabled=False):
        # An offset common to all words cancels in the weighted sum. Remove it, for precision.
        value = (value - value[:, :1]).float()
        covariance = attention_weights @ attention_weights.mT / attention_weights.shape[2]
        variance = (covariance @ value * value).sum(1, keepdim=True)
        return value * (variance.clamp(min=0) + EPSILON).rsqrt()


class LanguageFusion(nn.Module):
    """Fuse the words into each stage's output of any backbone.

    With `has_gates`, which needs a `Swin`, a learned gate also adds a stage's fused features to
    the next stage's input. Gates start at zero, where both of a gate's matrices get a gradient of
    exactly zero. So gates that are zero when built or loaded are frozen and skipped, and the
    backbone runs once per image instead of once per expression.
    """

    def __init__(self, *, stage_channels: Sequence[int], text_dim: int, has_gates: bool) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            PixelWordAttention(channels, text_dim) for channels in stage_channels
        )
        self.norms = nn.ModuleList(map(nn.LayerNorm, stage_channels))
        gated_channels = stage_channels[:-1] if has_gates else ()
        self.gates = nn.ModuleList(
            MLP(channels, channels, channels, bias=False) for channels in gated_channels
        )
        for weight in self.gates.parameters():
            weight.detach().zero_()
        self._freeze_zero_gates()
        self.register_load_state_dict_post_hook(LanguageFusion._freeze_zero_gates)

    def _freeze_zero_gates(self, *_: object) -> None:
        self.has_active_gates = any(weight.any() for weight in self.gates.parameters())
        self.gates.requires_grad_(self.has_active_gates)

    def forward(
        self, stage_maps: Sequence[Tensor], text: TextFeatures, image_indices: Tensor | None
    ) -> list[Tensor]:
        """
        Args:
            stage_maps: the backbone's (I, H, W, C) maps at strides 4, 8, 16 and 32.
            image_indices: (B) each expression's image, or None if they pair up in order.

        Returns:
            The fused (B, H, W, C) maps.
        """
        stages = zip(self.stages, stage_maps, strict=True)
        return self._normalize_maps([attend(x, text, image_indices) for attend, x in stages])

    def run_gated_backbone(
        self, backbone: nn.Module, images: Tensor, text: TextFeatures, image_indices: Tensor | None
    ) -> list[Tensor]:
        """Run a `Swin` on (I, 3, H, W) images, with each stage's gated fusion feeding the next.

        It returns the fused (B, H, W, C) maps, and replaces `forward` if `has_active_gates`.
        """
        fused: list[Tensor] = []

        def fuse_stage(stage: int, x: Tensor) -> Tensor:
            fused.append(self.stages[stage](x, text, None))
            if stage == len(self.gates):
                return x
            return x + self.gates[stage](fused[-1]).tanh() * fused[-1]

        backbone(_select_per_expression(images, image_indices), fuse_stage)
        return self._normalize_maps(fused)

    def _normalize_maps(self, fused_maps: list[Tensor]) -> list[Tensor]:
        return [norm(x) for norm, x in zip(self.norms, fused_maps, strict=True)]
