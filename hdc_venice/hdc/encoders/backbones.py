"""Building the two built-in backbones from a config, with their fast layers installed."""

import json

import numpy as np
from fvcore.common.config import CfgNode

from hdc_venice.acceleration.fast_layers import install_fast_layers
from hdc_venice.config.defaults import get_input_size
from hdc_venice.hdc.encoders.compatibility import (
    VISION_REQUIREMENT,
    probe_vision_encoder,
    reject_unsupported,
)
from hdc_venice.hdc.encoders.pretrained import build_vision_model, load_swin, read_vision_config
from hdc_venice.hdc.encoders.swin import Swin
from hdc_venice.hdc.encoders.vision import EncoderBackbone, VisionEncoder


def build_swin(
    cfg: CfgNode, *, is_pretrained: bool = True, backbone_class: type[Swin] = Swin
) -> Swin:
    """Build `MODEL.HDC.SWIN`. If `is_pretrained`, load the weights that its `WEIGHTS` names."""
    swin_cfg = cfg.MODEL.HDC.SWIN
    backbone = backbone_class(
        embed_dim=swin_cfg.WIDTH,
        depths=swin_cfg.DEPTHS,
        num_heads=swin_cfg.HEADS,
        window_size=swin_cfg.WINDOW,
        has_coordinates=swin_cfg.COORDINATES,
        drop_path=cfg.MODEL.HDC.TRAIN.DROP_PATH,
    )
    if is_pretrained and swin_cfg.WEIGHTS:
        load_swin(backbone, swin_cfg.WEIGHTS)
        if cfg.INPUT.FORMAT == "BGR":  # The pretrained weights expect RGB.
            backbone.embed.weight.data.copy_(backbone.embed.weight.data.flip(1))
    install_fast_layers(backbone)
    return backbone


def build_encoder_backbone(
    cfg: CfgNode, config_json: str = "", backbone_class: type[EncoderBackbone] = EncoderBackbone
) -> EncoderBackbone:
    """Build the pretrained `VISION.ENCODER`, or an untrained one from a stored JSON config."""
    if config_json:
        encoder = _build_vision_encoder(cfg, config_json)
    else:
        name = cfg.MODEL.HDC.VISION.ENCODER
        with reject_unsupported(name, VISION_REQUIREMENT):
            config_json = _serialize_encoder_config(cfg)
            encoder = _build_vision_encoder(cfg, config_json, name)
            probe_vision_encoder(encoder, get_input_size(cfg))
    backbone = backbone_class(encoder, config_json)
    install_fast_layers(backbone)
    return backbone


def _build_vision_encoder(
    cfg: CfgNode, config_json: str, pretrained_name: str = ""
) -> VisionEncoder:
    settings = json.loads(config_json)
    reverses_channels = settings.get("reverses_channels", False)
    channel_order = slice(None, None, -1 if reverses_channels else 1)
    # Convert from HDC's normalization to the encoder's, which defaults to the same.
    mean = cfg.MODEL.PIXEL_MEAN[channel_order]
    std = cfg.MODEL.PIXEL_STD[channel_order]
    encoder_mean = (
        255 * np.array(settings["image_mean"]) if "image_mean" in settings else np.array(mean)
    )
    encoder_std = (
        255 * np.array(settings["image_std"]) if "image_std" in settings else np.array(std)
    )
    return VisionEncoder(
        build_vision_model(config_json, pretrained_name),
        hidden_states=cfg.MODEL.HDC.VISION.HIDDEN_STATES,
        is_frozen=cfg.MODEL.HDC.VISION.FROZEN,
        scale=(std / encoder_std).round(6).tolist(),
        shift=((mean - encoder_mean) / encoder_std).round(6).tolist(),
        reverses_channels=reverses_channels,
        trailing_token_count=settings.get("trailing_token_count", 0),
    )


def _serialize_encoder_config(cfg: CfgNode) -> str:
    """Return the config of `VISION.ENCODER` as JSON, with the options of `VisionEncoder` that
    differ from their defaults. A model file stores it, and so keeps the options of its training."""
    settings = json.loads(read_vision_config(cfg.MODEL.HDC.VISION.ENCODER))
    if cfg.INPUT.FORMAT == "BGR":
        settings["reverses_channels"] = True
    if "num_detection_tokens" in settings:  # YOLOS appends them to its patches.
        settings["trailing_token_count"] = settings["num_detection_tokens"]
    return json.dumps(settings)
