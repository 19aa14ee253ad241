"""The types with which `defaults.py` declares a config key."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from fvcore.common.config import CfgNode

from hdc_venice.config.constraints import Constraint

# As a `ConfigKey.default`, this means that detectron2 supplies the default. Such a key is absent
# from a config that is built without detectron2, so prediction must not need it.
INHERITED = object()


class Role(enum.Enum):
    """When the value of a key may differ from the value that a model was trained with."""

    ARCHITECTURE = enum.auto()  # Never. A model file is refused if its value differs.
    FIXED = enum.auto()  # In a new run or a test, if the weights still fit, but not on --resume.
    FREE = enum.auto()  # Also on --resume.


class Condition(NamedTuple):
    """The setting without which a key has no effect.

    Setting an inactive key on the command line is an error. A config file may set it, because a
    file serves several runs, unless `is_enforced_in_files` is True.
    """

    description: str  # Completes "KEY has no effect without ...".
    is_met: Callable[[CfgNode], object]
    is_enforced_in_files: bool = False


class CrossKeyRule(NamedTuple):
    """A constraint on a key that depends on other keys."""

    requirement: str  # Completes "KEY must be ...".
    is_met: Callable[[CfgNode], object]


@dataclass(frozen=True)
class ConfigKey:
    """The declaration of a config key. The first five fields have no default, on purpose."""

    name: str  # Dotted, such as "MODEL.HDC.WIDTH".
    default: object  # An override must have the same type, unless the default is None.
    role: Role
    constraint: Constraint
    active_when: Condition
    _: KW_ONLY
    rule: CrossKeyRule | None = None
    is_checked_only_in_training: bool = False
    # Whether a model file stores this `MODEL.HDC` key even at its default value. Use False for a
    # key that earlier model files lack: stored hashes cover a model's settings, and a new entry
    # would change them. The key's default must then never change.
    is_stored_at_default: bool = True

    @property
    def is_checked_at_build(self) -> bool:
        """Whether building a model validates this key. Training validates all keys."""
        is_model_key = self.name.startswith("MODEL.HDC.") or self.role is Role.ARCHITECTURE
        return is_model_key and not self.is_checked_only_in_training
