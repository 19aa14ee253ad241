"""The optimizer, with the parameter groups of HDC's authors, and gradient clipping."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from hdc_venice.d2.muon import Muon
from hdc_venice.hdc.encoders.text import TextEncoder

MIN_MUON_DIMENSION = 16  # A matrix with fewer rows or columns gains nothing from Muon.
# Patterns of parameter names, which determine the learning rate, the weight decay and the
# optimizer.
_TEXT_PREFIX = "network.text."
_BACKBONE_PREFIXES = ("network.backbone.", "network.fusion.norms.", "network.fusion.gates.")
_EMBEDDING_PREFIXES = ("network.text.bert.embeddings.", "network.text.bert.shared.")
_PRETRAINED_PREFIXES = (_TEXT_PREFIX, "network.backbone.encoder.")
_NO_DECAY_SUFFIXES = ("position_bias", "word_embeddings.weight", "network.decoder.level_embed")


class _GroupKey(NamedTuple):
    lr_factor: float
    weight_decay: float
    uses_muon: bool


def build_optimizer(
    cfg: CfgNode, model: nn.Module, *, clip_on_step: bool = True
) -> torch.optim.AdamW:
    """Build a fused AdamW, or Muon, with as few parameter groups as possible.

    Args:
        clip_on_step: whether the optimizer's `step` first applies `SOLVER.CLIP_GRADIENTS`.
    """
    is_muon = cfg.MODEL.HDC.TRAIN.OPTIMIZER == "muon"
    parameters_by_key: dict[_GroupKey, list[nn.Parameter]] = defaultdict(list)
    word_embeddings = {
        module.bert.get_input_embeddings()
        for module in model.modules()
        if isinstance(module, TextEncoder)
    }
    for module_name, module in model.named_modules():
        for name, parameter in module.named_parameters(module_name, recurse=False):
            if parameter.requires_grad:
                key = _GroupKey(
                    lr_factor=_get_lr_factor(cfg, name, module in word_embeddings),
                    weight_decay=_get_weight_decay(cfg, name, module),
                    uses_muon=is_muon and _is_muon_matrix(name, module, parameter),
                )
                parameters_by_key[key].append(parameter)
    parameter_groups = [
        {
            "params": parameters,
            "lr": key.lr_factor * cfg.SOLVER.BASE_LR,
            "weight_decay": key.weight_decay,
            "is_matrix": key.uses_muon,
        }
        for key, parameters in parameters_by_key.items()
    ]
    optimizer_class = Muon if is_muon else torch.optim.AdamW
    optimizer = optimizer_class(parameter_groups, fused=True)
    if clip_on_step and get_clip_value(cfg):
        _register_clipping_hook(optimizer, cfg.SOLVER.CLIP_GRADIENTS)
    return optimizer


def _get_lr_factor(cfg: CfgNode, name: str, is_word_embedding: bool) -> float:
    train_cfg = cfg.MODEL.HDC.TRAIN
    if is_word_embedding or name.startswith(_EMBEDDING_PREFIXES):
        return train_cfg.WORD_RATE
    if name.startswith(_TEXT_PREFIX):
        return train_cfg.TEXT_RATE
    if name.startswith(_BACKBONE_PREFIXES):
        return train_cfg.BACKBONE_RATE
    return 1.0


def _get_weight_decay(cfg: CfgNode, name: str, module: nn.Module) -> float:
    if name.endswith(_NO_DECAY_SUFFIXES):
        return 0.0
    # HDC's authors apply the ordinary weight decay to BERT's normalization layers.
    if isinstance(module, nn.LayerNorm | nn.GroupNorm) and _TEXT_PREFIX not in name:
        return cfg.SOLVER.WEIGHT_DECAY_NORM
    return cfg.SOLVER.WEIGHT_DECAY


def _is_muon_matrix(name: str, module: nn.Module, parameter: nn.Parameter) -> bool:
    return (
        isinstance(module, nn.Linear)
        and parameter.dim() == 2
        and min(parameter.shape) >= MIN_MUON_DIMENSION
        and not name.startswith(_PRETRAINED_PREFIXES)
    )


def get_optimized_parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_clip_value(cfg: CfgNode) -> float:
    """Return `SOLVER.CLIP_GRADIENTS.CLIP_VALUE`, or 0 if clipping is disabled."""
    clip_cfg = cfg.SOLVER.CLIP_GRADIENTS
    return clip_cfg.CLIP_VALUE if clip_cfg.ENABLED else 0.0


def clip_gradient_norm(
    parameters: Sequence[nn.Parameter], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Limit the norm of all gradients together to `max_norm`, unless that is 0.

    Returns:
        The norm before clipping, on the gradients' device.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    total_norm = nn.utils.get_total_norm(gradients, norm_type)
    if max_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, total_norm)
    return total_norm


def _register_clipping_hook(optimizer: torch.optim.AdamW, clip_cfg: CfgNode) -> None:
    parameters = get_optimized_parameters(optimizer)

    def clip_gradients(*_: object) -> None:
        if clip_cfg.CLIP_TYPE == "value":
            nn.utils.clip_grad_value_(parameters, clip_cfg.CLIP_VALUE)
        else:
            clip_gradient_norm(parameters, clip_cfg.CLIP_VALUE, clip_cfg.NORM_TYPE)

    optimizer.register_step_pre_hook(clip_gradients)
    # This makes a `GradScaler` unscale the gradients before `step`, and so before the hook.
    optimizer._step_supports_amp_scaling = False
