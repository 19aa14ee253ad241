"""Rejecting config keys that the commands would silently ignore."""

from collections.abc import Iterable

from detectron2.config import CfgNode

from hdc_venice.config.defaults import BUILTIN_BACKBONES, find_config_key
from hdc_venice.config.loading import flatten_config
from hdc_venice.d2 import load_config
from hdc_venice.utils.errors import InputError

# detectron2's keys with these prefixes are accepted if the backbone is not one of the plugin's own.
_CUSTOM_BACKBONE_PREFIXES = ("MODEL.BACKBONE.", "MODEL.RESNETS.", "MODEL.FPN.")
# Hints for the error message: what replaces an unread detectron2 key, by the key's prefix.
_HINTS = {
    "INPUT.M": "MODEL.HDC.IMAGE_SIZE sets the size",  # MIN_SIZE_* and MAX_SIZE_*.
    "MODEL.BACKBONE.FREEZE_AT": "MODEL.HDC.VISION.FROZEN freezes an encoder from transformers",
    "SOLVER.STEPS": "the learning rate follows a cosine down to MODEL.HDC.TRAIN.FINAL_RATE",
    "SOLVER.CLIP_GRADIENTS.": "CLIP_VALUE bounds the norm of all gradients together",
    "SOLVER.REFERENCE_WORLD_SIZE": "SOLVER.IMS_PER_BATCH is the total for any number of processes",
}


def reject_unused_keys(cfg: CfgNode, explicit_keys: Iterable[str]) -> None:
    """Reject a key of a config file or of the command line that nothing reads."""
    for name, value in _find_changed_values(cfg, sorted(explicit_keys)).items():
        if not _is_key_read(cfg, name):
            hints = [f": {hint}" for prefix, hint in _HINTS.items() if name.startswith(prefix)]
            raise InputError(
                f"{name} is {value!r}, but hdc-venice does not read that key{''.join(hints)}. "
                "Remove it or, if your own code reads it, declare it with `register_config_key`"
            )


def reject_inactive_keys(cfg: CfgNode, override_keys: Iterable[str]) -> None:
    """Reject a command-line key that has no effect because another setting turns it off.

    A config file may contain such keys, as runs with different overrides share it.
    """
    for name, value in _find_changed_values(cfg, override_keys).items():
        key = find_config_key(name)
        # `reject_unused_keys` has already checked a key whose condition also applies to config
        # files.
        if key is None or key.active_when.is_enforced_in_files:
            continue
        if value != "" and not key.active_when.is_met(cfg):
            raise InputError(
                f"{name} has no effect without {key.active_when.description}. "
                "Set that too, or remove it"
            )


def _find_changed_values(cfg: CfgNode, names: Iterable[str]) -> dict[str, object]:
    """Return the values in `cfg` of the keys among `names` that differ from base.yaml."""
    base_values = dict(flatten_config(load_config("base.yaml")))
    values = dict(flatten_config(cfg))
    return {
        name: values[name]
        for name in names
        if name in base_values and values[name] != base_values[name]
    }


def _is_key_read(cfg: CfgNode, name: str) -> bool:
    key = find_config_key(name)
    if key is None:
        has_custom_backbone = cfg.MODEL.BACKBONE.NAME not in BUILTIN_BACKBONES
        return has_custom_backbone and name.startswith(_CUSTOM_BACKBONE_PREFIXES)
    return not key.active_when.is_enforced_in_files or bool(key.active_when.is_met(cfg))
