"""Upgrading the stored files of earlier releases when they are read.

These are model files, training checkpoints and the files of Venice, the re-ranker. No other module
handles their older layouts. When a release adds an entry to a stored file, add its value for older
files here, so that readers can index every entry directly.
"""

from collections.abc import Mapping
from typing import Any

import torch
import yaml

# The width of an estimated input range on each side of the mean, in standard deviations.
_MAX_DEVIATIONS = 10.0


def upgrade_content(content: Mapping[str, Any], file_format: str) -> dict[str, Any]:
    """Return the content of a stored file with every entry that this release writes.

    Damaged entries are passed through, so that the file's reader reports them.

    Args:
        content: a model file, a checkpoint or a Venice file.
        file_format: the file's `format` entry.
    """
    upgraded = dict(content)
    if file_format == "model":
        _upgrade_model(upgraded)
    elif file_format == "Venice":
        _upgrade_venice(upgraded)
    if isinstance(upgraded.get("trainer"), dict):
        upgraded["trainer"] = _upgrade_trainer_state(upgraded["trainer"])
    return upgraded


def _upgrade_model(content: dict[str, Any]) -> None:
    content.setdefault("vision_config", "")
    content.setdefault("encoders", {})
    for name in ("trained_pixels", "selection_pixels"):
        content.setdefault(name, torch.zeros(0, dtype=torch.int64))
    # `stq_size` is the input size for which the semantic-to-query (STQ) weights were built.
    if not content.get("stq_size"):
        content["stq_size"] = _read_input_size(content)


def _read_input_size(content: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the input size in a model file's config, or () if the config is damaged."""
    try:
        settings = yaml.safe_load(content["config"])
        height = settings["MODEL.HDC.IMAGE_SIZE"]
    except (yaml.YAMLError, LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return ()
    return height, settings.get("MODEL.HDC.IMAGE_WIDTH") or height


def _upgrade_trainer_state(state: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {
        "has_converged": False,
        "pending_hook": "",
        # Older runs held out single images, not groups of related images, and must resume with the
        # same split.
        "is_grouped": False,
    }
    # "course" holds the resume signature, which describes the run's data and length. Resuming
    # compares only the entries that were stored, but always reads "steps".
    resume_signature = {"steps": 0, **state.get("course", {})}
    return {**defaults, **state, "course": resume_signature}


def _upgrade_venice(content: dict[str, Any]) -> None:
    """Add `input_bounds`, the range of each input feature, which release 0.2.0 did not store.

    It is estimated from the inputs' stored mean (`centre`) and standard deviation (`spread`).
    """
    if "input_bounds" in content:
        return
    try:
        mean = content["model"]["members.0.centre"].float()
        std = content["model"]["members.0.spread"].float()
        # Without standardization, the moments were never measured, so the range is unbounded.
        is_standardized = content["recipe"].get("standardize", True)
        margin = _MAX_DEVIATIONS * std if is_standardized else torch.inf
        content["input_bounds"] = torch.stack([mean - margin, mean + margin])
    except (LookupError, TypeError, AttributeError, RuntimeError):
        return  # Strict loading reports the damaged weights.
