"""Building the network, its criterion and the other arguments of `Model` from a config.

Each `build_part` call can be given a registered class, by a key of `MODEL.HDC.PARTS`.
To add an architecture, subclass `Network` and `Criterion`, write a function that builds the
network, and return both from `select_architecture`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fvcore.common.config import CfgNode
from torch import nn
from transformers import PreTrainedModel

from hdc_venice.acceleration.fast_layers import install_fast_layers
from hdc_venice.config.defaults import build_default_config, get_input_size
from hdc_venice.config.parts import LOSS_REGISTRY, build_from_config, build_part, get_custom_parts
from hdc_venice.config.validation import check_model_config
from hdc_venice.data.record import UNCATEGORIZED
from hdc_venice.hdc.checkpoint.model_file import ModelFile, ModelMetadata
from hdc_venice.hdc.decoders.aggregation import GatedKernels, LevelKernels
from hdc_venice.hdc.decoders.coarse_pixel_decoder import CoarsePixelDecoder
from hdc_venice.hdc.decoders.pixel_decoder import PixelDecoder
from hdc_venice.hdc.decoders.semantic_decoder import Dropouts, SemanticDecoder
from hdc_venice.hdc.dense_network import DenseNetwork
from hdc_venice.hdc.encoders.backbones import build_encoder_backbone, build_swin
from hdc_venice.hdc.encoders.compatibility import (
    TEXT_REQUIREMENT,
    probe_text_encoder,
    reject_unsupported,
)
from hdc_venice.hdc.encoders.fusion import LanguageFusion
from hdc_venice.hdc.encoders.pretrained import build_text_model, read_text_config_and_tokenizer
from hdc_venice.hdc.encoders.swin import Swin
from hdc_venice.hdc.encoders.text import QueryBuilder, TextEncoder
from hdc_venice.hdc.encoders.tokenizer import Tokenizer
from hdc_venice.hdc.encoders.vision import EncoderBackbone
from hdc_venice.hdc.heads.count import CountHead
from hdc_venice.hdc.heads.detail import DetailHead
from hdc_venice.hdc.heads.instance import InstanceHead
from hdc_venice.hdc.heads.object_proposal import ObjectProposalHead
from hdc_venice.hdc.heads.object_selection import ObjectSelectionHead
from hdc_venice.hdc.layers import Recomputable
from hdc_venice.hdc.losses.criteria import Criterion, DenseCriterion, LossWeights, ObjectCriterion
from hdc_venice.hdc.network import NUM_LEVELS, Network, SharedComponents
from hdc_venice.hdc.object_network import ObjectNetwork
from hdc_venice.utils.errors import InputError

BACKBONE_STRIDES = (4, 8, 16, 32)
# The strides of the levels of the semantic decoder (HSD), after a `PixelDecoder`.
LEVEL_STRIDES = (16, 8, 4)
COARSE_LEVEL_STRIDES = (64, 32, 16)  # The strides of those levels after a `CoarsePixelDecoder`.


class Architecture(NamedTuple):
    # Takes the config, the text encoder, the backbone and the model's metadata.
    build_network: Callable[[CfgNode, TextEncoder, nn.Module, ModelMetadata], Network]
    criterion_class: type[Criterion]


def select_architecture(hdc_cfg: CfgNode) -> Architecture:
    """Return the architecture that `cfg.MODEL.HDC` describes."""
    if hdc_cfg.OBJECTS:
        return Architecture(build_object_network, ObjectCriterion)
    return Architecture(build_dense_network, DenseCriterion)


def build_model_arguments(
    cfg: CfgNode,
    *,
    backbone: nn.Module | None = None,
    stored: ModelFile | None = None,
    defaults: CfgNode | None = None,
) -> dict[str, Any]:
    """Return the keyword arguments of `Model`.

    Args:
        backbone: a detectron2 backbone to use instead of a built-in one.
        stored: the file whose weights will be loaded. Without it, pretrained ones are downloaded.
        defaults: the defaults of `cfg`, if it has more keys than `build_default_config()`.
    """
    check_model_config(cfg)
    hdc_cfg = cfg.MODEL.HDC
    metadata = _read_initial_metadata(cfg, stored)
    if stored:
        text_encoder = _build_text_encoder(hdc_cfg, build_text_model(metadata.text_config))
    else:
        with reject_unsupported(hdc_cfg.TEXT.ENCODER, TEXT_REQUIREMENT):
            text_model = build_text_model(metadata.text_config, hdc_cfg.TEXT.ENCODER)
            text_encoder = _build_text_encoder(hdc_cfg, text_model)
            probe_text_encoder(text_encoder)
    if backbone is None and hdc_cfg.VISION.ENCODER:
        backbone = build_encoder_backbone(cfg, metadata.vision_config)
        metadata = metadata._replace(vision_config=backbone.config_json)
    elif backbone is None:
        backbone = build_swin(cfg, is_pretrained=not stored)
    metadata = metadata.replace_settings(cfg, defaults or build_default_config())._replace(
        categories=tuple(hdc_cfg.CATEGORIES) or metadata.categories,
        # Cloned, because the tensors of `stored` are memory-mapped.
        trained_images=metadata.trained_images.clone(),
        trained_pixels=metadata.trained_pixels.clone(),
    )
    architecture = select_architecture(hdc_cfg)
    network = architecture.build_network(cfg, text_encoder, backbone, metadata)
    for module in network.modules():
        if isinstance(module, Recomputable):
            module.recompute = hdc_cfg.TRAIN.RECOMPUTE
    install_fast_layers(network, exclude=[backbone])  # A built-in backbone already has them.
    token_limit = text_encoder.max_tokens
    if token_limit < hdc_cfg.TEXT.MAX_TOKENS:
        raise InputError(
            f"MODEL.HDC.TEXT.MAX_TOKENS must not exceed the text encoder's {token_limit} tokens, "
            f"got {hdc_cfg.TEXT.MAX_TOKENS}"
        )
    num_categories = len(metadata.categories)
    return {
        "network": network,
        "criterion": _build_criterion(cfg, architecture.criterion_class, num_categories),
        "tokenizer": Tokenizer(
            metadata.tokenizer, encoder_limit=token_limit, max_length=hdc_cfg.TEXT.MAX_TOKENS
        ),
        "input_size": get_input_size(cfg),
        "pixel_mean": cfg.MODEL.PIXEL_MEAN,
        "pixel_std": cfg.MODEL.PIXEL_STD,
        "description": metadata,
        "is_bgr": cfg.INPUT.FORMAT == "BGR",
        # A custom part may branch on tensor values, which a CUDA graph cannot capture.
        "cuda_graphs": hdc_cfg.CUDA_GRAPHS and not network.has_custom_parts,
        "losses": {
            name: build_from_config(LOSS_REGISTRY.get(name), cfg) for name in hdc_cfg.PARTS.LOSSES
        },
    }


def build_dense_network(
    cfg: CfgNode, text_encoder: TextEncoder, backbone: nn.Module, metadata: ModelMetadata
) -> DenseNetwork:
    hdc_cfg = cfg.MODEL.HDC
    # The order of construction determines the initial weights for a given seed.
    fusion = None
    if hdc_cfg.FUSION:
        fusion = build_part(
            cfg,
            "FUSION",
            LanguageFusion,
            stage_channels=_get_stage_channels(backbone, hdc_cfg.IN_FEATURES),
            text_dim=text_encoder.output_dim,
            has_gates=hdc_cfg.LANGUAGE_GATES,
        )
    components = build_shared_components(cfg, text_encoder, backbone, metadata)
    instance_head = None
    if hdc_cfg.INSTANCES:
        instance_head = build_part(
            cfg,
            "INSTANCE_HEAD",
            InstanceHead,
            hidden_dim=hdc_cfg.WIDTH,
            num_heads=hdc_cfg.HEADS,
            num_queries=hdc_cfg.INSTANCES,
            pixel_dim=hdc_cfg.DETAIL_WIDTH or hdc_cfg.WIDTH,
        )
    detail_head = None
    if hdc_cfg.DETAIL_WIDTH:
        detail_head = build_part(
            cfg,
            "DETAIL_HEAD",
            DetailHead,
            hidden_dim=hdc_cfg.WIDTH,
            detail_dim=hdc_cfg.DETAIL_WIDTH,
        )
    return DenseNetwork(components, fusion=fusion, instances=instance_head, detail=detail_head)


def build_object_network(
    cfg: CfgNode, text_encoder: TextEncoder, backbone: nn.Module, metadata: ModelMetadata
) -> ObjectNetwork:
    hdc_cfg = cfg.MODEL.HDC
    components = build_shared_components(cfg, text_encoder, backbone, metadata)
    proposal_head = build_part(
        cfg,
        "PROPOSAL_HEAD",
        ObjectProposalHead,
        hidden_dim=hdc_cfg.WIDTH,
        detail_dim=hdc_cfg.DETAIL_WIDTH,
        num_heads=hdc_cfg.HEADS,
        num_classes=len(metadata.categories),
        num_objects=hdc_cfg.OBJECTS,
    )
    selection_head = build_part(
        cfg,
        "SELECTION_HEAD",
        ObjectSelectionHead,
        hidden_dim=hdc_cfg.WIDTH,
        num_heads=hdc_cfg.HEADS,
        num_classes=len(metadata.categories),
        dropout=Dropouts(*hdc_cfg.TRAIN.DROPOUT).residuals,
    )
    return ObjectNetwork(components, finder=proposal_head, chooser=selection_head)


def build_shared_components(
    cfg: CfgNode, text_encoder: TextEncoder, backbone: nn.Module, metadata: ModelMetadata
) -> SharedComponents:
    hdc_cfg = cfg.MODEL.HDC
    return SharedComponents(
        text=text_encoder,
        backbone=backbone,
        feature_names=tuple(hdc_cfg.IN_FEATURES),
        pixel_decoder=_build_pixel_decoder(cfg, _get_stage_channels(backbone, hdc_cfg.IN_FEATURES)),
        queries=QueryBuilder(
            text_dim=text_encoder.output_dim,
            hidden_dim=hdc_cfg.WIDTH,
            fixed_length=hdc_cfg.TEXT.MAX_TOKENS > 0,
        ),
        decoder=_build_semantic_decoder(cfg, metadata.stq_size),
        kernels=_build_kernels(cfg),
        counting=build_part(
            cfg,
            "COUNT_HEAD",
            CountHead,
            hidden_dim=hdc_cfg.WIDTH,
            num_classes=len(metadata.categories) if hdc_cfg.MAC else 0,
            from_counts=hdc_cfg.EXISTENCE == "counts",
        ),
        level_weights=hdc_cfg.LEVEL_WEIGHTS,
        predicts_counts=hdc_cfg.MAC,
        has_custom_parts=bool(get_custom_parts(cfg)),
    )


def _read_initial_metadata(cfg: CfgNode, stored: ModelFile | None) -> ModelMetadata:
    """Return the metadata of `stored` or, without it, that of the pretrained text encoder."""
    if stored:
        return stored.metadata
    text_config, tokenizer = read_text_config_and_tokenizer(cfg.MODEL.HDC.TEXT.ENCODER)
    return ModelMetadata(
        settings={},
        categories=(UNCATEGORIZED,),
        tokenizer=tokenizer,
        text_config=text_config,
        stq_size=get_input_size(cfg),
    )


def _build_text_encoder(hdc_cfg: CfgNode, text_model: PreTrainedModel) -> TextEncoder:
    is_trainable = not hdc_cfg.TEXT.FROZEN
    return TextEncoder(
        text_model,
        num_trained_layers=hdc_cfg.TRAIN.TEXT_LAYERS if is_trainable else 0,
        trains_word_embeddings=is_trainable and hdc_cfg.TRAIN.WORD_RATE > 0,
        dropout=hdc_cfg.TRAIN.TEXT_DROPOUT if is_trainable else 0.0,
        hidden_states=hdc_cfg.TEXT.HIDDEN_STATES,
    )


def _build_pixel_decoder(cfg: CfgNode, stage_channels: list[int]) -> nn.Module:
    hdc_cfg = cfg.MODEL.HDC
    if hdc_cfg.DETAIL_WIDTH:
        return build_part(
            cfg,
            "PIXEL_DECODER",
            CoarsePixelDecoder,
            in_channels=stage_channels,
            hidden_dim=hdc_cfg.WIDTH,
            num_heads=hdc_cfg.HEADS,
            num_layers=hdc_cfg.PIXEL_LAYERS,
            detail_dim=hdc_cfg.DETAIL_WIDTH,
        )
    return build_part(
        cfg,
        "PIXEL_DECODER",
        PixelDecoder,
        in_channels=stage_channels,
        hidden_dim=hdc_cfg.WIDTH,
        num_heads=hdc_cfg.HEADS,
        num_layers=hdc_cfg.PIXEL_LAYERS,
    )


def _build_semantic_decoder(cfg: CfgNode, input_size: tuple[int, ...]) -> SemanticDecoder:
    hdc_cfg = cfg.MODEL.HDC
    height, width = input_size
    strides = COARSE_LEVEL_STRIDES if hdc_cfg.DETAIL_WIDTH else LEVEL_STRIDES
    return build_part(
        cfg,
        "SEMANTIC_DECODER",
        SemanticDecoder,
        grids=[(math.ceil(height / stride), math.ceil(width / stride)) for stride in strides],
        hidden_dim=hdc_cfg.WIDTH,
        num_heads=hdc_cfg.HEADS,
        num_map_heads=hdc_cfg.MAP_HEADS,
        num_layers=hdc_cfg.LAYERS,
        reactivation=hdc_cfg.REACTIVATION,
        dropouts=Dropouts(*hdc_cfg.TRAIN.DROPOUT),
        stm=hdc_cfg.STM,
        stq=hdc_cfg.STQ,
    )


def _build_kernels(cfg: CfgNode) -> nn.Module:
    hdc_cfg = cfg.MODEL.HDC
    if hdc_cfg.AGGREGATION == "gated":
        num_queries = hdc_cfg.TEXT.MAX_TOKENS + 1  # One for each token, and one for the sentence.
        return build_part(
            cfg,
            "MASK_HEAD",
            GatedKernels,
            hidden_dim=hdc_cfg.WIDTH,
            num_levels=NUM_LEVELS,
            num_queries=num_queries,
        )
    return build_part(
        cfg, "MASK_HEAD", LevelKernels, hidden_dim=hdc_cfg.WIDTH, num_levels=NUM_LEVELS
    )


def _get_stage_channels(backbone: nn.Module, feature_names: Sequence[str]) -> list[int]:
    """Return the channel counts of the backbone's outputs `feature_names`."""
    if isinstance(backbone, Swin | EncoderBackbone):
        return list(backbone.stage_channels)
    shapes = backbone.output_shape()  # type: ignore[operator]  # A detectron2 `Backbone`.
    strides = tuple(shapes[name].stride if name in shapes else None for name in feature_names)
    if strides != BACKBONE_STRIDES:
        outputs = ", ".join(f"{name} (stride {shape.stride})" for name, shape in shapes.items())
        raise InputError(
            "MODEL.HDC.IN_FEATURES must name the backbone's outputs at strides 4, 8, 16 and 32, "
            f"got {tuple(feature_names)}. The backbone outputs {outputs}. For more outputs of a "
            "ResNet, set MODEL.RESNETS.OUT_FEATURES"
        )
    return [shapes[name].channels for name in feature_names]


def _build_criterion(
    cfg: CfgNode, criterion_class: type[Criterion], num_categories: int
) -> Criterion:
    hdc_cfg = cfg.MODEL.HDC
    loss_cfg = hdc_cfg.LOSS
    count_weights = list(loss_cfg.COUNT_CLASSES) or [1.0] * num_categories
    if len(count_weights) != num_categories:
        raise InputError(
            f"MODEL.HDC.LOSS.COUNT_CLASSES has {len(count_weights)} weights for "
            f"{num_categories} categories. Set it to () to weight them equally"
        )
    return build_part(
        cfg,
        "CRITERION",
        criterion_class,
        weights=LossWeights(
            mask=loss_cfg.MASK,
            count=loss_cfg.COUNT,
            existence=loss_cfg.EXISTENCE,
            mask_classes=loss_cfg.MASK_CLASSES,
            existence_classes=loss_cfg.EXISTENCE_CLASSES,
            instances=loss_cfg.INSTANCES,
            dice=loss_cfg.DICE,
        ),
        count_weights=count_weights if hdc_cfg.MAC else [],
        deep_supervision=loss_cfg.DEEP_SUPERVISION,
    )
