"""Checking that a resumed run matches the run that was stopped. Only its length may grow."""

from typing import Any

from detectron2.config import CfgNode

from hdc_venice.config.defaults import find_config_key
from hdc_venice.config.loading import flatten_config, tuples_to_lists
from hdc_venice.config.schema import Role
from hdc_venice.utils.errors import InputError, format_list

# A key that the plugin does not declare, such as a custom backbone's, may not change on resume if
# it starts with one of these prefixes.
_FIXED_PREFIXES = ("MODEL.", "INPUT.", "SOLVER.")


def require_same_settings(stored_cfg: CfgNode, cfg: CfgNode) -> None:
    """Raise an `InputError` if `cfg` changes a key that is fixed on resume."""
    stored_values = dict(flatten_config(stored_cfg))
    changes = []
    for key, value in flatten_config(cfg):
        if key not in stored_values or not _is_fixed_on_resume(key):
            continue
        if tuples_to_lists(stored_values[key]) != tuples_to_lists(value):
            changes.append(f"{key} was {stored_values[key]} and is now {value}")
    _reject_changes(changes)


def require_same_signature(stored_signature: dict[str, Any], signature: dict[str, Any]) -> None:
    """Raise an `InputError` if the data changed or the number of steps decreased.

    A signature is a `Trainer.resume_signature`: what determines a run's result besides its config.
    """
    changes = [
        f"the {name} changed"
        for name, stored_value in stored_signature.items()
        if name != "steps" and stored_value != signature[name]
    ]
    stored_steps = stored_signature["steps"]
    if signature["steps"] < stored_steps:
        changes.append(
            f"it was to take {stored_steps} steps, and would now take {signature['steps']}"
        )
    _reject_changes(changes)


def _is_fixed_on_resume(name: str) -> bool:
    key = find_config_key(name)
    if key is None:
        return name.startswith(_FIXED_PREFIXES)
    return key.role is not Role.FREE


def _reject_changes(changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"--resume cannot change a run, but {format_list(changes)}. Undo that or, to continue "
            "with the change, give a checkpoint as MODEL.WEIGHTS and set another OUTPUT_DIR"
        )
