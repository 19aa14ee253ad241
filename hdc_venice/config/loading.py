"""Loading a config from YAML files and KEY VALUE pairs, without running code or fetching URLs."""

import ast
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from hdc_venice.utils.errors import InputError, prefix_errors, suggest_name
from hdc_venice.utils.files import StrPath, read_text

ConfigDict = dict[str, Any]

CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
# Matches "hdc-venice://" and any directory before it. `Path` collapses the two slashes to one.
_PACKAGE_PREFIX = re.compile(r"^(.*/)?hdc-venice:/+")
MAX_YAML_ALIASES = 30  # Nested aliases expand exponentially.
# An override of one of these keys may have several values.
DATASET_KEYS = ("DATASETS.TRAIN", "DATASETS.TEST", "MODEL.VENICE.DATASETS")


def merge_config(cfg: ConfigDict, file: StrPath | None, overrides: Sequence[Any]) -> list[set[str]]:
    """Update `cfg` from a YAML file and then from KEY VALUE pairs.

    A file that does not exist, such as "grefcoco/hdc_swin_tiny.yaml", is looked up among the
    packaged configs.

    Returns:
        The keys that each file and then each pair has set, in that order.
    """
    keys_by_source = _merge_file(cfg, Path(file), Path()) if file else []
    for key, value in parse_overrides(overrides):
        set_config_value(cfg, key, value)
        keys_by_source.append({key})
    return keys_by_source


def parse_overrides(overrides: Sequence[Any]) -> list[tuple[str, Any]]:
    """Pair each key with its value. A dataset key takes all arguments up to the next key."""
    pairs = []
    remaining = list(overrides)
    while remaining:
        if len(remaining) == 1:
            raise InputError(f"config overrides come in KEY VALUE pairs, not {list(overrides)}")
        key, value, *remaining = remaining
        if key in DATASET_KEYS and isinstance(value, str):
            extra_arguments = list(itertools.takewhile(_is_dataset_argument, remaining))
            remaining = remaining[len(extra_arguments) :]
            arguments = [value, *extra_arguments]
            value = [name for argument in arguments for name in _parse_dataset_names(argument)]
        pairs.append((key, value))
    return pairs


def _is_dataset_argument(argument: object) -> bool:
    """Return whether `argument` is a string that does not look like a config key."""
    return isinstance(argument, str) and not re.fullmatch(r"[A-Z][A-Z0-9_.]*", argument)


def _parse_dataset_names(argument: str) -> Sequence[Any]:
    """Parse "a.jsonl", "a.jsonl,b.jsonl" or a list in Python syntax."""
    if os.path.isfile(argument):  # noqa: PTH113
        return [argument]
    literal = _parse_literal(argument)
    if isinstance(literal, tuple | list):
        return literal
    names = [name.strip(" []()") for name in argument.split(",")]
    return [name for name in names if name]


def expand_package_prefix(path: StrPath) -> str:
    """Replace "hdc-venice://", and any directory before it, by the packaged configs' directory."""
    return _PACKAGE_PREFIX.sub(lambda _: f"{CONFIG_DIRECTORY}/", os.fspath(path))


def resolve_config_path(name: Path, directory: Path) -> Path:
    """Return `name` within `directory` or, if only that exists, the packaged config `name`."""
    local_path = Path(expand_package_prefix(directory / name))
    packaged_name = name.relative_to("configs") if name.is_relative_to("configs") else name
    packaged_path = CONFIG_DIRECTORY / packaged_name
    if os.path.isfile(packaged_path) and not os.path.exists(local_path):  # noqa: PTH110, PTH113
        return packaged_path
    return local_path


def _merge_file(
    cfg: ConfigDict, name: Path, directory: Path, including_files: tuple[Path, ...] = ()
) -> list[set[str]]:
    """Merge the `_BASE_` files of `name` and then `name`. Return the keys that each has set."""
    path = resolve_config_path(name, directory)
    text = read_text(path)
    with prefix_errors(path):
        if path.resolve() in including_files:
            raise InputError(
                "its _BASE_ files form a circle. Remove the _BASE_ entry that refers back to this "
                "file"
            )
        content = parse_yaml(text)
        bases = content.pop("_BASE_", [])
        if not isinstance(bases, list):
            bases = [bases]
        including_files += (path.resolve(),)
        keys_by_file = []
        for base in bases:
            keys_by_file += _merge_file(cfg, Path(str(base)), path.parent, including_files)
        for key, value in flatten_config(content):
            set_config_value(cfg, key, value)
    return [*keys_by_file, {key for key, _ in flatten_config(content)}]


def parse_yaml(text: str) -> ConfigDict:
    try:
        alias_count = sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text))
        if alias_count > MAX_YAML_ALIASES:
            raise ValueError(f"it has more than {MAX_YAML_ALIASES} aliases")
        content = yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"not plain YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise InputError("a config must map keys to values")
    return content


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested config with its dotted key."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def tuples_to_lists(value: object) -> object:
    """Convert nested tuples to lists, so that a value compares equal to its YAML round trip."""
    if isinstance(value, list | tuple):
        return [tuples_to_lists(item) for item in value]
    return value


def add_config_value(cfg: ConfigDict, key: str, value: object) -> None:
    """Set a dotted key that may not exist yet, without validation. Parent nodes are created."""
    *parent_names, name = key.split(".")
    node = cfg
    for parent_name in parent_names:
        node = node.setdefault(parent_name, type(cfg)())
    node[name] = value


def set_config_value(cfg: ConfigDict, key: str, value: Any) -> None:
    """Set an existing dotted key, converting `value` to the type of the key's current value."""
    *parent_names, name = key.split(".")
    node: Any = cfg
    for parent_name in parent_names:
        node = node.get(parent_name) if isinstance(node, dict) else None
    if not isinstance(node, dict) or name not in node:
        suggestion = suggest_name(key, dict(flatten_config(cfg)))
        raise InputError(
            f"{key} is not a config key.{suggestion} For a key of your own, call "
            "`register_config_key` first: in a command, in a module that --import names"
        )
    if not isinstance(node[name], dict):
        node[name] = _convert_value(key, value, node[name])
    elif value is not None:  # YAML gives None for a section without entries.
        raise InputError(
            f"{key} is a group of keys, and takes no value itself. Set one of the keys under it"
        )


def _convert_value(key: str, value: Any, current_value: object) -> Any:
    """Convert `value` to the type of `current_value`. If that is None, any type is valid."""
    if isinstance(value, str) and not isinstance(current_value, str):
        value = _parse_literal(value)
    if isinstance(current_value, tuple | list) and isinstance(value, tuple | list | str):
        value = type(current_value)([value] if isinstance(value, str) else value)
    elif type(current_value) is float and type(value) is int:
        value = float(str(value))  # Unlike `float(value)`, this overflows to infinity.
    if current_value is not None and type(value) is not type(current_value):
        raise InputError(f"{key} must be of type {type(current_value).__name__}, got {value!r:.60}")
    return value


def _parse_literal(text: str) -> Any:
    """Return the Python literal that `text` spells, or `text` itself if it is not a literal."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
