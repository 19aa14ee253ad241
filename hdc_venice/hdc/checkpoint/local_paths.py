"""Removing the training machine's paths from what a model file stores."""

import json
import os
from collections.abc import Mapping
from typing import Any

from hdc_venice.utils.hashing import hash_to_hex

# The config keys that can name a local encoder. Loading reads none of them, because a model file
# holds its encoders' weights and configs.
_SOURCE_KEYS = ("MODEL.HDC.TEXT.ENCODER", "MODEL.HDC.VISION.ENCODER", "MODEL.HDC.SWIN.WEIGHTS")
_PLACEHOLDER_PREFIX = "local:"


def hash_local_path(path: str) -> str:
    """Return the placeholder for `path`, by which training recognizes the same path again."""
    return _PLACEHOLDER_PREFIX + hash_to_hex(os.fsencode(path), length=16)


def is_hub_name(source: str) -> bool:
    """Return whether an encoder's `source` is neither a local path nor the placeholder of one."""
    return not (source.startswith(_PLACEHOLDER_PREFIX) or _is_local_path(source))


def remove_local_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the paths of datasets, and hash those of encoders. Registered and hub names stay."""
    cleaned = dict(settings)
    for key, value in settings.items():
        if key.startswith("DATASETS.") and isinstance(value, list):
            cleaned[key] = [name for name in value if not _is_dataset_path(str(name))]
        elif key in _SOURCE_KEYS and _is_local_path(value):
            cleaned[key] = hash_local_path(value)
    return cleaned


def remove_encoder_path(config_json: str) -> str:
    """Drop the local directory that transformers records in a config and its nested configs.

    A config without one is returned unchanged, as its text is part of the feature cache's key.
    """
    removed_paths = []

    def remove_path(config: dict[str, Any]) -> dict[str, Any]:
        if _is_local_path(config.get("_name_or_path") or ""):
            removed_paths.append(config.pop("_name_or_path"))
        return config

    cleaned = json.loads(config_json or "{}", object_hook=remove_path)
    return json.dumps(cleaned) if removed_paths else config_json


def _is_dataset_path(name: str) -> bool:
    return name.lower().endswith(".jsonl") or "/" in name


def _is_local_path(name: str) -> bool:
    """Return whether `name` is a path, and not a hub name of the form "name" or "owner/name".

    If a path of that name exists, it takes precedence.
    """
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(name)  # noqa: PTH110
