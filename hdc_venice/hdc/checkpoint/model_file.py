"""The model file: weights, and everything else that is needed to predict with them offline."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from fvcore.common.config import CfgNode
from torch import Tensor

from hdc_venice.config.defaults import (
    BUILTIN_BACKBONES,
    CONFIG_KEYS,
    CUSTOM_KEYS,
    build_default_config,
    find_config_key,
    get_input_size,
    is_custom_hdc_key,
)
from hdc_venice.config.loading import (
    add_config_value,
    flatten_config,
    merge_config,
    parse_yaml,
    set_config_value,
    tuples_to_lists,
)
from hdc_venice.config.parts import get_custom_parts
from hdc_venice.config.schema import Role
from hdc_venice.data.fields import get_field
from hdc_venice.hdc.checkpoint import convert_cohd, model_zoo
from hdc_venice.hdc.checkpoint.local_paths import (
    is_hub_name,
    remove_encoder_path,
    remove_local_paths,
)
from hdc_venice.hdc.encoders.pretrained import (
    build_text_model,
    build_vision_model,
    read_text_config_and_tokenizer,
)
from hdc_venice.hdc.encoders.text import drop_unused_pooler
from hdc_venice.utils.errors import (
    InputError,
    UnsupportedByOpenModelError,
    format_list,
    prefix_errors,
    suggest_name,
)
from hdc_venice.utils.files import StrPath, get_cache_directory
from hdc_venice.weights import (
    read_stored,
    read_tensors,
    require_state_dict,
    resolve_weights_path,
    write_stored,
)

MODEL_FORMAT = "model"
OPEN_MODEL_FORMAT = "open-vocabulary model"  # See `OpenVocabularyModelFile`.
# The state-dict prefixes of the two pretrained encoders.
TEXT_PREFIX = "network.text.bert."
VISION_PREFIX = "network.backbone.encoder.model."

_NO_KEYS = torch.zeros(0, dtype=torch.int64)
_REQUIRED_ENTRIES = ("model", "config", "categories", "tokenizer", "text_config", "trained_images")
# A file stores the config keys with these prefixes, except those of `_OMITTED_KEY_PREFIXES`.
_STORED_KEY_PREFIXES = ("MODEL.", "INPUT.", "SOLVER.", "DATALOADER.", "DATASETS.", "SEED")
_OMITTED_KEY_PREFIXES = ("MODEL.VENICE.", "MODEL.WEIGHTS", "MODEL.DEVICE")


class ModelMetadata(NamedTuple):
    """What a model file stores beside the weights. The field names are keys of the file."""

    settings: dict[str, Any]  # Config values by dotted key, from `extract_settings`.
    categories: tuple[str, ...]
    tokenizer: str  # As JSON.
    text_config: str  # As JSON.
    vision_config: str = ""  # As JSON, for a vision encoder from transformers.
    # The input height and width that the weights of the semantic decoder's STQ layers were built
    # for.
    stq_size: tuple[int, ...] = ()
    trained_images: Tensor = _NO_KEYS  # The file hashes of the known training images.
    trained_pixels: Tensor = _NO_KEYS  # The pixel hashes of the same images.
    selection_pixels: Tensor = _NO_KEYS  # The pixel hashes of the images that selected the weights.
    # A file has the following three entries only if they are not empty.
    meta_architecture: str = ""  # The name of the model's class, if that is a registered subclass.
    custom_keys: tuple[str, ...] = ()  # The `settings` under `MODEL.HDC` that a user added.
    # Set for a model that is fine-tuned from the open-vocabulary model `hdc-open`.
    # tuned_open_model.py lists the entries.
    open_vocabulary: Mapping[str, Any] = {}

    @property
    def trained_keys(self) -> np.ndarray:
        return np.union1d(self.trained_images, self.trained_pixels)

    def mark_selected(self, pixel_keys: np.ndarray) -> "ModelMetadata":
        """Return a copy that records that scores on these images selected the weights."""
        keys = np.union1d(self.selection_pixels, pixel_keys)
        return self._replace(selection_pixels=torch.from_numpy(keys))

    def to_config(self, cfg: CfgNode) -> CfgNode:
        """Write the settings into `cfg`, which holds the defaults, and return it."""
        default_values = dict(flatten_config(cfg))
        for key, value in self.settings.items():
            is_plugin_key = key.startswith("MODEL.HDC.") and key not in self.custom_keys
            if key in default_values or is_plugin_key:
                set_config_value(cfg, key, value)
            else:  # A key of detectron2 or of the user, such as one of a custom backbone.
                add_config_value(cfg, key, value)
        cfg.MODEL.HDC.CATEGORIES = self.categories
        return cfg

    @classmethod
    def from_entries(cls, content: Mapping[str, Any]) -> "ModelMetadata":
        return cls(
            settings=parse_yaml(get_field(content, "config", str)),
            categories=tuple(get_field(content, "categories", list)),
            tokenizer=content["tokenizer"],
            text_config=content["text_config"],
            vision_config=content["vision_config"],
            stq_size=content["stq_size"],
            trained_images=content["trained_images"],
            trained_pixels=content["trained_pixels"],
            # Copies, because the file is memory-mapped and a model outlives it.
            selection_pixels=content["selection_pixels"].clone(),
            open_vocabulary=copy.deepcopy(get_field(content, "open_vocabulary", dict, default={})),
            meta_architecture=get_field(content, "meta_architecture", str, default=""),
            custom_keys=tuple(get_field(content, "custom_keys", list, default=[])),
        )

    def to_entries(self) -> dict[str, Any]:
        """Return the entries of a model file, without local paths, because files get shared."""
        entries = self._asdict()
        entries["categories"] = list(self.categories)
        entries["custom_keys"] = list(self.custom_keys)
        for name in ("meta_architecture", "custom_keys", "open_vocabulary"):
            if not entries[name]:
                del entries[name]
        entries["text_config"] = remove_encoder_path(self.text_config)
        entries["vision_config"] = remove_encoder_path(self.vision_config)
        entries["config"] = yaml.safe_dump(remove_local_paths(entries.pop("settings")))
        return entries

    def replace_settings(self, cfg: CfgNode, defaults: Mapping[str, Any]) -> "ModelMetadata":
        """Return a copy with the settings of `cfg`. See `extract_settings`."""
        settings = extract_settings(cfg, defaults)
        custom_keys = tuple(filter(is_custom_hdc_key, settings))
        return self._replace(settings=settings, custom_keys=custom_keys)


def extract_settings(cfg: CfgNode, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config values that a model file stores, by dotted key.

    These are all keys of `MODEL.HDC`, so that a changed default never changes a stored model. Of
    detectron2's keys, which vary between its versions, only those that differ from `defaults`. Of a
    user's keys, all if the model has a custom class, and otherwise those that were changed.
    """
    default_values = dict(flatten_config(defaults))
    has_custom_class = (
        bool(get_custom_parts(cfg))
        or cfg.MODEL.META_ARCHITECTURE != "HDC"
        or cfg.MODEL.BACKBONE.NAME not in BUILTIN_BACKBONES
    )

    def is_stored(name: str, value: object) -> bool:
        if name in CUSTOM_KEYS:
            return has_custom_class or value != CUSTOM_KEYS[name].default
        if name.startswith("MODEL.HDC."):
            key = find_config_key(name)
            if key is None or key.is_stored_at_default:
                return True
            return tuples_to_lists(value) != tuples_to_lists(key.default)
        if not name.startswith(_STORED_KEY_PREFIXES) or name.startswith(_OMITTED_KEY_PREFIXES):
            return False
        return name not in default_values or value != default_values[name]

    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in flatten_config(cfg)
        if is_stored(name, value)
    }


class ModelFile(NamedTuple):
    """The content of a model file."""

    path: str  # For error messages.
    weights: dict[str, Tensor]
    metadata: ModelMetadata
    # For each encoder whose weights are omitted, its `HubFile` fields by state-dict prefix.
    encoders: Mapping[str, list[str]] = {}

    @classmethod
    def read(cls, source: StrPath) -> "ModelFile":
        """Read a named model, a model file, or a checkpoint of HDC's authors."""
        path = locate_model(source)
        content = read_tensors(path)
        if "format" not in content and convert_cohd.detect_swin_size(content):
            return cls.from_cohd(path)
        if content.get("format") == OPEN_MODEL_FORMAT:
            raise UnsupportedByOpenModelError.for_feature("conversion to a plain model file")
        content = read_stored(path, MODEL_FORMAT, _REQUIRED_ENTRIES)
        with prefix_errors(source):
            require_state_dict(content["model"])
            metadata = ModelMetadata.from_entries(content)
            metadata.to_config(build_default_config())  # Rejects keys that this release lacks.
        return cls(str(source), content["model"], metadata, content["encoders"])

    @classmethod
    def from_cohd(cls, path: StrPath, text_encoder: str | None = None) -> "ModelFile":
        """Convert a checkpoint of HDC's authors. The tokenizer is read from `text_encoder`."""
        content = read_tensors(path)
        swin_size = convert_cohd.detect_swin_size(content)
        if not swin_size:
            raise InputError(f"{path}: is not the authors' Swin-T or Swin-B model")
        cfg = build_default_config()
        merge_config(cfg, f"grefcoco/cohd_swin_{swin_size}.yaml", ())
        text_config, tokenizer = read_text_config_and_tokenizer(
            text_encoder or cfg.MODEL.HDC.TEXT.ENCODER
        )
        metadata = ModelMetadata(
            settings=extract_settings(cfg, build_default_config()),
            categories=convert_cohd.read_count_classes(Path(path).parent),
            tokenizer=tokenizer,
            text_config=text_config,
            vision_config="",
            stq_size=get_input_size(cfg),
        )
        with prefix_errors(path):
            state = convert_cohd.convert_state_dict(convert_cohd.extract_state_dict(content))
        weights = {f"network.{key}": value for key, value in state.items()}
        return cls(str(path), weights, metadata)

    @classmethod
    def read_if_model_file(cls, path: str) -> "ModelFile | None":
        """Read `path` if it is a model file. A user's own trainer may name other weights."""
        if path.endswith(".pth") and Path(path).is_file() and "format" in read_tensors(path):
            return cls.read(path)
        return None

    @property
    def cfg(self) -> CfgNode:
        return self.metadata.to_config(build_default_config())

    def load_all_weights(self) -> dict[str, Tensor]:
        """Return the weights, with those of the omitted encoders, which come from the hub."""
        weights = dict(self.weights)
        for prefix, hub_fields in self.encoders.items():
            directory = str(model_zoo.HubFile(*hub_fields).download_directory())
            if prefix == VISION_PREFIX:
                encoder = build_vision_model(self.metadata.vision_config, directory)
            else:
                encoder = build_text_model(self.metadata.text_config, directory)
                drop_unused_pooler(encoder, self.cfg.MODEL.HDC.TEXT.HIDDEN_STATES)
            weights |= encoder.state_dict(prefix=prefix)
        return weights

    def require_same_architecture(self, cfg: CfgNode) -> None:
        """Raise an `InputError` if `cfg` differs from the file in a key of the architecture."""
        stored_values = dict(flatten_config(self.cfg))
        values = dict(flatten_config(cfg))
        keys = (*CONFIG_KEYS, *CUSTOM_KEYS.values())
        names = [key.name for key in keys if key.role is Role.ARCHITECTURE and key.name in values]
        differences = [
            f"{name} is {_format_value(values[name])} in the config and "
            f"{_format_value(stored_values[name])} in the weights"
            for name in names
            if tuples_to_lists(values[name]) != tuples_to_lists(stored_values[name])
        ]
        if differences:
            raise InputError(
                f"{self.path}: the weights do not fit the config: {format_list(differences)}. "
                "Use the config that they were trained with, such as their run's config.yaml"
            )

    def write(self, path: StrPath) -> None:
        content = {"model": self.weights, **self.metadata.to_entries()}
        if self.encoders:
            content["encoders"] = dict(self.encoders)
        write_stored(path, MODEL_FORMAT, content)

    def pack_without_encoders(self) -> "ModelFile":
        """Return a copy that is small enough to ship in the package.

        It has the trained weights in float16, and refers to the two frozen encoders on the hub.
        """
        hdc = self.cfg.MODEL.HDC
        if not (hdc.TEXT.FROZEN and hdc.VISION.FROZEN):
            raise InputError(f"{self.path}: its encoders were trained, so they cannot be left out")
        for node_name in ("TEXT", "VISION"):
            if not is_hub_name(hdc[node_name].ENCODER):
                raise InputError(
                    f"{self.path}: its MODEL.HDC.{node_name}.ENCODER is a local directory, so "
                    "users could not download it and it cannot be left out. Train with the "
                    "encoder's name on the Hugging Face hub"
                )
        repositories = {TEXT_PREFIX: hdc.TEXT.ENCODER, VISION_PREFIX: hdc.VISION.ENCODER}
        encoders = {
            prefix: list(model_zoo.HubFile.from_latest(repository))
            for prefix, repository in repositories.items()
        }
        weights = {
            key: value.half()
            for key, value in self.weights.items()
            if not key.startswith((TEXT_PREFIX, VISION_PREFIX))
        }
        # The dataset names are valid only on the training machine.
        settings = {
            key: value for key, value in self.metadata.settings.items() if "DATASETS." not in key
        }
        return ModelFile(self.path, weights, self.metadata._replace(settings=settings), encoders)


def _format_value(value: object) -> str:
    return "empty" if value == "" else str(value)


def locate_model(source: StrPath) -> StrPath:
    """Return the local file of a model name, an hf:// URL or a path. Download it if necessary."""
    if isinstance(source, str) and source in model_zoo.PACKAGED_FILES:
        return model_zoo.PACKAGED_FILES[source]
    if isinstance(source, str) and source in model_zoo.HOST_BY_SAM_MODEL:
        raise InputError(
            f"{source} is for `predict`, `serve` and `Predictor`. To evaluate it, give `predict` "
            "a .jsonl file, and run `score` on its predictions. To train or test, use "
            f"{model_zoo.HOST_BY_SAM_MODEL[source]}"
        )
    if isinstance(source, str) and source in model_zoo.COHD_FILES:
        converted_path = get_cache_directory() / "models" / f"{source}.pth"
        if not converted_path.exists():
            ModelFile.from_cohd(model_zoo.download_cohd(source)).write(converted_path)
        return converted_path
    path = resolve_weights_path(source, "model_final.pth")
    if not os.path.exists(path):  # noqa: PTH110
        suggestion = suggest_name(str(source), model_zoo.MODELS)
        if suggestion:
            raise InputError(f"{source}: no such file, and no model has that name.{suggestion}")
    return path
