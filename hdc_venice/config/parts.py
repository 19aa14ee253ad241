"""The registries of users' parts, and the keys of `MODEL.HDC.PARTS` that select from them.

A part is a user's `nn.Module` class that replaces a built-in submodule of the model or adds a loss.
A slot is the name of the key that selects it, such as "MASK_HEAD".
"""

from typing import Any, NamedTuple

from fvcore.common.config import CfgNode
from fvcore.common.registry import Registry

from hdc_venice.utils.errors import InputError, suggest_name

PARTS_PREFIX = "MODEL.HDC.PARTS."
IMPORT_HINT = "Import the code that registers it first: in a command, with --import MODULE"

FUSION_REGISTRY = Registry("FUSION")
FUSION_REGISTRY.__doc__ = "Modules that fuse the expression into the backbone's feature maps."
PIXEL_DECODER_REGISTRY = Registry("PIXEL_DECODER")
PIXEL_DECODER_REGISTRY.__doc__ = "Modules that make the semantic decoder's feature maps."
SEMANTIC_DECODER_REGISTRY = Registry("SEMANTIC_DECODER")
SEMANTIC_DECODER_REGISTRY.__doc__ = "Modules that make each level's queries and semantic map."
HEAD_REGISTRY = Registry("HEAD")
HEAD_REGISTRY.__doc__ = "Mask, count, instance, detail, proposal and selection heads."
CRITERION_REGISTRY = Registry("CRITERION")
CRITERION_REGISTRY.__doc__ = "Modules that replace the built-in losses."
LOSS_REGISTRY = Registry("LOSS")
LOSS_REGISTRY.__doc__ = "Modules whose losses are added to the criterion's. They may have weights."


class PartSlot(NamedTuple):
    """What one key of `MODEL.HDC.PARTS` selects."""

    registry: Registry
    state_prefix: str  # The prefix of the part's keys in the model's state dict.


PART_SLOTS = {
    "FUSION": PartSlot(FUSION_REGISTRY, "network.fusion."),
    "PIXEL_DECODER": PartSlot(PIXEL_DECODER_REGISTRY, "network.pixel_decoder."),
    "SEMANTIC_DECODER": PartSlot(SEMANTIC_DECODER_REGISTRY, "network.decoder."),
    "MASK_HEAD": PartSlot(HEAD_REGISTRY, "network.kernels."),
    "COUNT_HEAD": PartSlot(HEAD_REGISTRY, "network.counting."),
    "INSTANCE_HEAD": PartSlot(HEAD_REGISTRY, "network.instances."),
    "DETAIL_HEAD": PartSlot(HEAD_REGISTRY, "network.detail."),
    "PROPOSAL_HEAD": PartSlot(HEAD_REGISTRY, "network.finder."),
    "SELECTION_HEAD": PartSlot(HEAD_REGISTRY, "network.chooser."),
    "CRITERION": PartSlot(CRITERION_REGISTRY, "criterion."),
    "LOSSES": PartSlot(LOSS_REGISTRY, "losses."),
}


def get_custom_parts(cfg: CfgNode) -> dict[str, tuple[str, ...]]:
    """Return the class names in each key of `MODEL.HDC.PARTS` that is not empty."""
    values = {slot: cfg.MODEL.HDC.PARTS[slot] for slot in PART_SLOTS}
    return {
        slot: (value,) if isinstance(value, str) else tuple(value)
        for slot, value in values.items()
        if value
    }


def require_registered_parts(cfg: CfgNode) -> None:
    """Raise an `InputError` that lists every part of `cfg` that is not registered."""
    descriptions = []
    suggestions = ""
    for slot, names in get_custom_parts(cfg).items():
        registry = PART_SLOTS[slot].registry
        for name in names:
            if name not in registry:
                descriptions.append(f"{name} ({PARTS_PREFIX}{slot})")
                suggestions += suggest_name(name, dict(registry))
    if descriptions:
        raise InputError(
            f"the model needs a part that is not registered: {', '.join(descriptions)}."
            f"{suggestions} {IMPORT_HINT}"
        )


def build_part[Part](cfg: CfgNode, slot: str, builtin_class: type[Part], **arguments: Any) -> Part:
    """Build the class that `MODEL.HDC.PARTS.<slot>` names or, if that is empty, `builtin_class`."""
    name = cfg.MODEL.HDC.PARTS[slot]
    if not name:
        return builtin_class(**arguments)
    return build_from_config(PART_SLOTS[slot].registry.get(name), cfg, **arguments)


def build_from_config[Part](part_class: type[Part], cfg: CfgNode, **arguments: Any) -> Part:
    """Instantiate `part_class`. If it has `from_config(cfg)`, that overrides `arguments`."""
    if from_config := getattr(part_class, "from_config", None):
        arguments |= from_config(cfg)
    return part_class(**arguments)
