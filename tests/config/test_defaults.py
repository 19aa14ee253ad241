"""The table of config keys."""

import pytest
from detectron2.config import get_cfg

from hdc_venice.config.constraints import ANY
from hdc_venice.config.defaults import CONFIG_KEYS
from hdc_venice.config.loading import flatten_config
from hdc_venice.config.schema import ConfigKey, Role


def test_config_keys_are_declared_once():
    names = [key.name for key in CONFIG_KEYS]
    assert len(set(names)) == len(names)


def test_config_keys_outside_the_plugin_nodes_exist_in_detectron2():
    plugin_prefixes = ("MODEL.HDC.", "MODEL.VENICE.")
    names = {key.name for key in CONFIG_KEYS if not key.name.startswith(plugin_prefixes)}
    assert names <= dict(flatten_config(get_cfg())).keys()


def test_config_key_requires_a_role_a_constraint_and_a_condition():
    with pytest.raises(TypeError, match="active_when"):
        ConfigKey("MODEL.HDC.NEW_KEY", 0, Role.FIXED, ANY)
