"""Rejecting config values that would otherwise fail late, or silently have no effect."""

from collections.abc import Sequence

from fvcore.common.config import CfgNode

from hdc_venice.config.constraints import build_value_error, check_constraints
from hdc_venice.config.defaults import CONFIG_KEYS
from hdc_venice.config.loading import flatten_config
from hdc_venice.config.parts import require_registered_parts
from hdc_venice.config.schema import ConfigKey


def check_training_config(cfg: CfgNode) -> None:
    """Validate every declared key. `cfg` must be a full detectron2 config."""
    _check_keys(cfg, CONFIG_KEYS)


def check_model_config(cfg: CfgNode) -> None:
    """Validate the keys that building a model needs."""
    _check_keys(cfg, [key for key in CONFIG_KEYS if key.is_checked_at_build])


def _check_keys(cfg: CfgNode, keys: Sequence[ConfigKey]) -> None:
    # Constraints come first, because a rule may assume valid values, such as a nonzero divisor.
    check_constraints(cfg, {key.name: key.constraint for key in keys})
    for key in keys:
        if key.rule and not key.rule.is_met(cfg):
            value = dict(flatten_config(cfg))[key.name]
            raise build_value_error(key.name, key.rule.requirement, value)
    require_registered_parts(cfg)
