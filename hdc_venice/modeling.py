"""The registries of the model's parts, and the built-in parts to subclass.

docs/extending.md shows how to use them. Nothing here imports detectron2.
"""

from hdc_venice.config.custom_keys import register_config_key
from hdc_venice.config.parts import (
    CRITERION_REGISTRY,
    FUSION_REGISTRY,
    HEAD_REGISTRY,
    LOSS_REGISTRY,
    PIXEL_DECODER_REGISTRY,
    SEMANTIC_DECODER_REGISTRY,
)
from hdc_venice.hdc.decoders.aggregation import GatedKernels, LevelKernels
from hdc_venice.hdc.decoders.coarse_pixel_decoder import CoarsePixelDecoder
from hdc_venice.hdc.decoders.pixel_decoder import PixelDecoder
from hdc_venice.hdc.decoders.semantic_decoder import SemanticDecoder
from hdc_venice.hdc.encoders.fusion import LanguageFusion
from hdc_venice.hdc.heads.count import CountHead
from hdc_venice.hdc.heads.detail import DetailHead
from hdc_venice.hdc.heads.instance import InstanceHead
from hdc_venice.hdc.heads.object_proposal import ObjectProposalHead
from hdc_venice.hdc.heads.object_selection import ObjectSelectionHead
from hdc_venice.hdc.losses.criteria import DenseCriterion, ObjectCriterion
from hdc_venice.hdc.losses.custom_losses import record_features
from hdc_venice.hdc.network import select_images

__all__ = [
    "CRITERION_REGISTRY",
    "FUSION_REGISTRY",
    "HEAD_REGISTRY",
    "LOSS_REGISTRY",
    "PIXEL_DECODER_REGISTRY",
    "SEMANTIC_DECODER_REGISTRY",
    "CoarsePixelDecoder",
    "CountHead",
    "DenseCriterion",
    "DetailHead",
    "GatedKernels",
    "InstanceHead",
    "LanguageFusion",
    "LevelKernels",
    "ObjectCriterion",
    "ObjectProposalHead",
    "ObjectSelectionHead",
    "PixelDecoder",
    "SemanticDecoder",
    "record_features",
    "register_config_key",
    "select_images",
]
