"""Declaring a user's own config keys."""

import re
from typing import Literal

from hdc_venice.config.constraints import ANY
from hdc_venice.config.defaults import CONFIG_KEYS, CUSTOM_KEYS
from hdc_venice.config.dependencies import ALWAYS
from hdc_venice.config.parts import PARTS_PREFIX
from hdc_venice.config.schema import ConfigKey, Role
from hdc_venice.utils.errors import InputError, format_list

_NAME_PATTERN = re.compile(r"[A-Z][A-Z0-9_]*(\.[A-Z][A-Z0-9_]*)*")
_RESERVED_PREFIXES = ("MODEL.VENICE.", PARTS_PREFIX)
_ROLES = {role.name.lower(): role for role in Role}


def register_config_key(
    name: str, default: object, *, role: Literal["architecture", "fixed", "free"] = "architecture"
) -> None:
    """Add a key to every config that is created afterwards. Model files store its value.

    Repeating a call changes nothing.

    Args:
        name: dotted and in capitals, such as "MODEL.REFINER.CHANNELS".
        default: a bool, a number, a string, None, or a tuple or list of those. An override must
            have the same type, unless the default is None.
        role: when the value may differ from the one that a model was trained with.
            "architecture": never. "fixed": in a test, but not on --resume. "free": in both.
    """
    if not _NAME_PATTERN.fullmatch(name) or name.startswith(_RESERVED_PREFIXES):
        raise InputError(
            f"a config key's name must be like MODEL.REFINER.CHANNELS, and not start with "
            f"{' or '.join(_RESERVED_PREFIXES)}, got {name!r}"
        )
    if not _is_plain_value(default):
        raise InputError(
            f"the default of {name} must be a bool, a number, a string, None, or a tuple or list "
            f"of those, got {default!r:.60}"
        )
    if role not in _ROLES:
        raise InputError(f"the role of {name} must be one of {format_list(_ROLES)}, got {role!r}")
    key = ConfigKey(name, default, _ROLES[role], ANY, ALWAYS)
    for other in (*CONFIG_KEYS, *CUSTOM_KEYS.values()):
        overlaps = f"{name}.".startswith(f"{other.name}.") or other.name.startswith(f"{name}.")
        if overlaps and other != key:
            raise InputError(
                f"{name} conflicts with the config key {other.name}. Choose another name"
            )
    CUSTOM_KEYS[name] = key


def _is_plain_value(value: object) -> bool:
    if isinstance(value, tuple | list):
        return type(value) in (tuple, list) and all(map(_is_plain_value, value))
    return value is None or type(value) in (bool, int, float, str)
