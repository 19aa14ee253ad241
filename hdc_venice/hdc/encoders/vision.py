"""Vision encoders from transformers, as backbones with maps at strides 4, 8, 16 and 32."""

import inspect
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hdc_venice.hdc.encoders.swin import STAGE_NAMES
from hdc_venice.hdc.layers import (
    apply_channels_first,
    check_hidden_states,
    downsample_2x,
    resize_bilinear,
    resize_like,
)

VIT_STRIDE = 16  # Images are resized so that a ViT gives one patch per 16 x 16 input pixels.
PYRAMID_CHANNELS = (32, 64, 256, 256)  # `FeaturePyramid`'s outputs at strides 4, 8, 16 and 32.


def is_plain_vit(config: PreTrainedConfig) -> bool:
    """Whether this is a ViT with one grid of patches, rather than a hierarchy of stages."""
    return isinstance(getattr(config, "patch_size", None), int) and not hasattr(config, "depths")


class VisionEncoder(nn.Module):
    """The pretrained part of a backbone.

    Args:
        model: a plain ViT, or a transformers backbone that gives four stages.
        hidden_states: the indices of a plain ViT's hidden states to concatenate.
        scale, shift: per color channel, convert HDC's normalization to that of `model`.
        reverses_channels: convert BGR images to RGB, before `scale` and `shift` are applied.
        trailing_token_count: the number of tokens that follow a plain ViT's patches.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        hidden_states: Sequence[int],
        is_frozen: bool,
        scale: Sequence[float] = (1, 1, 1),
        shift: Sequence[float] = (0, 0, 0),
        reverses_channels: bool = False,
        trailing_token_count: int = 0,
    ) -> None:
        super().__init__()
        self.model = model
        self.hidden_states = tuple(hidden_states)
        self.is_frozen = is_frozen
        self.reverses_channels = reverses_channels
        self.trailing_token_count = trailing_token_count
        self.is_plain_vit = is_plain_vit(model.config)
        check_hidden_states(hidden_states if self.is_plain_vit else (), model.config)
        if self.is_plain_vit:
            self.stage_channels = [len(hidden_states) * model.config.hidden_size]
        else:
            self.stage_channels = model.channels
        for name, values in (("scale", scale), ("shift", shift)):
            self.register_buffer(name, torch.tensor(values).float().view(3, 1, 1), persistent=False)
        self.requires_grad_(not is_frozen).train()

    def train(self, mode: bool = True) -> "VisionEncoder":
        super().train(mode and not self.is_frozen)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):  # Small batches give noisy statistics.
                module.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        """(I, 3, H, W) -> (I, h, w, C) maps: four stages, or a plain ViT's one at stride 16."""
        if self.reverses_channels:
            images = images.flip(1)
        images = images * self.scale + self.shift
        if not self.is_plain_vit:
            return [x.permute(0, 2, 3, 1) for x in self.model(images).feature_maps]
        height = images.shape[2] // VIT_STRIDE
        width = images.shape[3] // VIT_STRIDE
        patch_size = self.model.config.patch_size
        images = resize_bilinear(images, (height * patch_size, width * patch_size))
        states = self._compute_hidden_states(images, height, width)
        # Class and register tokens come first, so index the patches from the end.
        start = -self.trailing_token_count - height * width
        end = -self.trailing_token_count if self.trailing_token_count else None
        patches = [states[index][:, start:end] for index in self.hidden_states]
        features = torch.cat([F.layer_norm(x, x.shape[2:]) for x in patches], 2)
        return [features.unflatten(1, (height, width))]

    def _compute_hidden_states(self, images: Tensor, height: int, width: int) -> Sequence[Tensor]:
        """Run a plain ViT on (I, 3, H, W) images of `height` x `width` patches."""
        parameter_names = inspect.signature(self.model.forward).parameters
        options: dict[str, bool | Tensor] = {"output_hidden_states": True}
        # Some ViTs accept a size other than their training size only with this option.
        if "interpolate_pos_encoding" in parameter_names:
            options["interpolate_pos_encoding"] = True
        if "spatial_shapes" in parameter_names:  # SigLIP 2 NaFlex takes flattened patches.
            grid = images.unflatten(3, (width, -1)).unflatten(2, (height, -1))  # (I, 3, h, p, w, p)
            images = grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)  # (I, h w, p p 3)
            options["pixel_attention_mask"] = images.new_ones(images.shape[:2], dtype=torch.long)
            # With one row, the position embeddings are resized once, and broadcast over the batch.
            options["spatial_shapes"] = torch.tensor([[height, width]])
        return self.model(images, **options).hidden_states


class FeaturePyramid(nn.Module):
    """Build maps at four strides from a plain ViT's single map at stride 16.

    Strided convolutions on the pixels add the edges and the colors that its patches lack.
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        stride4_channels, stride8_channels, stride16_channels, _ = PYRAMID_CHANNELS
        self.stem = nn.ModuleList(
            [
                nn.Conv2d(3, stride4_channels, 4, 4),
                nn.Conv2d(stride4_channels, stride8_channels, 2, 2),
                nn.Linear(stride8_channels, stride16_channels),
            ]
        )
        self.patches = nn.Linear(in_channels, stride16_channels)  # Projects the ViT's features.
        # Projects the stride 16 map to the channels of stride 8, for the top-down path.
        self.narrow = nn.Linear(stride16_channels, stride8_channels)

    def forward(self, images: Tensor, patches: Tensor) -> list[Tensor]:
        """(I, 3, H, W) and (I, H/16, W/16, C) -> (I, h, w, c) at strides 4, 8, 16 and 32."""
        stride4 = apply_channels_first(self.stem[0], images.permute(0, 2, 3, 1).contiguous()).relu()
        stem_features = apply_channels_first(self.stem[1], stride4).relu()
        stride16 = self.patches(patches) + self.stem[2](downsample_2x(stem_features))
        stride8 = stem_features + resize_like(self.narrow(F.gelu(stride16)), stem_features)
        return [stride4, stride8, stride16, downsample_2x(stride16)]


class EncoderBackbone(nn.Module):
    """A vision encoder, with a `FeaturePyramid` if it gives only one map.

    Args:
        config_json: the encoder's config, which a model file stores to rebuild the encoder.
    """

    def __init__(self, encoder: VisionEncoder, config_json: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.config_json = config_json
        self.pyramid = FeaturePyramid(encoder.stage_channels[0]) if encoder.is_plain_vit else None
        self.stage_channels = PYRAMID_CHANNELS if encoder.is_plain_vit else encoder.stage_channels

    def forward(self, images: Tensor, cached_features: Sequence[Tensor] = ()) -> dict[str, Tensor]:
        """Map (I, 3, H, W) to each stage's (I, C, h, w).

        `cached_features`, an earlier output of `encoder`, replaces running it.
        """
        maps = [x.float() for x in cached_features] if cached_features else self.encoder(images)
        if self.pyramid is not None:
            maps = self.pyramid(images, *maps)
        return {name: x.permute(0, 3, 1, 2) for name, x in zip(STAGE_NAMES, maps, strict=True)}
