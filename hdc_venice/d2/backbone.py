"""Swin, and the encoders of transformers, in detectron2's backbone registry."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_backbone

from hdc_venice.hdc.encoders.backbones import build_encoder_backbone, build_swin
from hdc_venice.hdc.encoders.swin import STAGE_NAMES, Swin
from hdc_venice.hdc.encoders.vision import EncoderBackbone
from hdc_venice.utils.errors import InputError, suggest_name

_FIRST_STAGE_STRIDE = 4


class _FourStageBackbone(Backbone):
    """detectron2's interface for an encoder with feature maps at strides 4, 8, 16 and 32."""

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {
            name: ShapeSpec(channels=channels, stride=_FIRST_STAGE_STRIDE * 2**stage)
            for stage, (name, channels) in enumerate(
                zip(STAGE_NAMES, self.stage_channels, strict=True)
            )
        }

    @property
    def size_divisibility(self) -> int:
        return 32


class SwinBackbone(Swin, _FourStageBackbone):
    """`Swin` as a detectron2 backbone."""


class TransformersBackbone(EncoderBackbone, _FourStageBackbone):
    """A vision encoder from transformers as a detectron2 backbone."""


@BACKBONE_REGISTRY.register()
def build_hdc_swin_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return build_swin(cfg, backbone_class=SwinBackbone)


@BACKBONE_REGISTRY.register()
def build_hdc_transformers_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return build_encoder_backbone(cfg, backbone_class=TransformersBackbone)


def build_registered_backbone(cfg: CfgNode) -> Backbone:
    """Like detectron2's `build_backbone`, but an unknown name raises an `InputError`."""
    name = cfg.MODEL.BACKBONE.NAME
    if not name:
        raise InputError(
            "this model's backbone was built in Python, so no config describes it. Build it "
            "again, and use `Predictor(hdc_venice.d2.load_model(path, backbone=...))`"
        )
    if name not in BACKBONE_REGISTRY:
        import_hint = (
            " Import the code that registers it first: in a command, with --import MODULE."
        )
        hint = suggest_name(name, dict(BACKBONE_REGISTRY)) or import_hint
        raise InputError(f"the backbone {name} is not registered.{hint}")
    return build_backbone(cfg)
