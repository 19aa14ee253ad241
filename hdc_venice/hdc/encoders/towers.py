"""The classes of a vision-language model's towers, most of which transformers' auto classes lack.

A tower is the text or the vision half of a model such as CLIP, SigLIP, BLIP or OWLv2.
"""

import re
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from hdc_venice.utils.errors import InputError

_TOWER_MODEL_TYPE = re.compile(r"(?P<parent>.+)_(?P<modality>text|vision)(_model)?")


def find_tower_config_class(model_type: str) -> type[PreTrainedConfig] | None:
    """Return the config class of a tower that `AutoConfig` lacks, such as "siglip_text_model"."""
    match = _TOWER_MODEL_TYPE.fullmatch(model_type)
    if model_type in CONFIG_MAPPING or not match:
        return None
    for parent_type in (match["parent"], match["parent"].replace("_", "-")):
        if parent_type in CONFIG_MAPPING:
            return CONFIG_MAPPING[parent_type].sub_configs.get(f"{match['modality']}_config")
    return None


def read_config(name: str) -> PreTrainedConfig:
    """Read the config of a directory or a hub repository, which may hold a tower alone."""
    settings, _ = PreTrainedConfig.get_config_dict(name)
    if config_class := find_tower_config_class(settings.get("model_type", "")):
        return config_class.from_pretrained(name)
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def find_model_class(auto_class: Any, config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return the class that `auto_class` builds or else, for `XConfig`, the class `XModel`."""
    if type(config) in auto_class._model_mapping:
        model_class = auto_class._model_mapping[type(config)]
        return model_class[0] if isinstance(model_class, tuple) else model_class
    class_name = f"{type(config).__name__.removesuffix('Config')}Model"
    if not hasattr(transformers, class_name):
        raise InputError(f"transformers cannot build a {config.model_type} model on its own")
    return getattr(transformers, class_name)


def load_tower_from_parent(
    name: str, tower_class: type[PreTrainedModel], **options: Any
) -> tuple[PreTrainedModel, list[str]] | None:
    """Load the whole model `name`, whose weights have a prefix that `tower_class` does not know.

    Returns:
        The model's first submodule of `tower_class`, and the state-dict keys of that submodule
        that the weight file lacks. None if there is no such submodule.
    """
    config = read_config(name)
    class_names = config.architectures or [""]
    parent_class = getattr(transformers, class_names[0], None)
    if not (config.sub_configs and isinstance(parent_class, type)):
        return None
    parent, loading_info = parent_class.from_pretrained(  # type: ignore[attr-defined]
        name, output_loading_info=True, **options
    )
    for prefix, module in parent.named_modules():
        if type(module) is tower_class:
            missing_keys = loading_info["missing_keys"]
            return module, [key for key in missing_keys if key.startswith(f"{prefix}.")]
    return None
