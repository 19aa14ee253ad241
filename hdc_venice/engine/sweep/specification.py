"""What a sweep compares: its rows, from a TOML file or from a list of config files.

A row is one config variant, which is run once per seed and becomes a row of the results table.
"""

import tomllib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hdc_venice.config.loading import flatten_config, resolve_config_path
from hdc_venice.data.fields import get_field
from hdc_venice.report.glossary import METRIC_DESCRIPTIONS
from hdc_venice.utils.errors import InputError, prefix_errors, suggest_name
from hdc_venice.utils.files import read_text
from hdc_venice.venice import Recipe

type Settings = dict[str, Any]  # Config values by dotted key.

SWEEP_SUFFIX = ".toml"
DEFAULT_SEEDS = (0, 1, 2)
VENICE_SEED_KEY = "MODEL.VENICE.SEED"  # The seed for fitting Venice, the mask re-ranker.
# The config keys that a sweep sets for each run, with the flag that the user must give instead.
_RESERVED_KEYS = {"SEED": "--seeds", VENICE_SEED_KEY: "--seeds", "OUTPUT_DIR": "--output"}
_SWEEP_FIELDS = ("config", "recipe", "set", "seeds", "metrics", "control", "rows")
_ROW_FIELDS = ("name", "config", "set", "control")


class Row(NamedTuple):
    name: str
    config_file: str | None  # If None, the row uses `Sweep.config_file`.
    settings: Settings  # These take precedence over `Sweep.settings`.
    control: str  # The name of the row that this one is compared with.


class Sweep(NamedTuple):
    name: str  # The stem of the table's files.
    rows: list[Row]
    config_file: str | None
    settings: Settings  # For all rows.
    seeds: Sequence[int]
    metric_names: Sequence[str]  # If empty, the table shows each benchmark's main metrics.


def read_sweep(paths: Sequence[Path], settings: Settings, seeds: Sequence[int] = ()) -> Sweep:
    """Read one sweep file, or make a row of each config file.

    Args:
        settings: added to those of the sweep file.
        seeds: used instead of those of the sweep file, unless empty.
    """
    if all(path.suffix != SWEEP_SUFFIX for path in paths):
        sweep = _build_from_config_files(paths)
    elif len(paths) == 1:
        sweep = _read_sweep_file(resolve_config_path(paths[0], Path()))
    else:
        raise InputError(
            f"a sweep takes either one {SWEEP_SUFFIX} file or any number of config files"
        )
    _reject_reserved_keys(settings)
    sweep = sweep._replace(settings=sweep.settings | settings, seeds=seeds or sweep.seeds)
    are_seeds_valid = all(type(seed) is int and seed >= 0 for seed in sweep.seeds)
    if not (are_seeds_valid and 0 < len(sweep.seeds) == len(set(sweep.seeds))):
        raise InputError(f"the seeds must be distinct integers from 0, got {list(sweep.seeds)}")
    return sweep


def to_overrides(settings: Settings) -> list[Any]:
    """Return `settings` as alternating keys and values."""
    return [item for pair in settings.items() for item in pair]


def _build_from_config_files(paths: Sequence[Path]) -> Sweep:
    stem_counts = Counter(path.stem for path in paths)
    names = [path.stem if stem_counts[path.stem] == 1 else str(path) for path in paths]
    rows = [Row(name, str(path), {}, names[0]) for name, path in zip(names, paths, strict=True)]
    _check_row_names(rows)
    return Sweep("table", rows, None, {}, DEFAULT_SEEDS, ())


def _read_sweep_file(path: Path) -> Sweep:
    text = read_text(path)
    with prefix_errors(path):
        try:
            content = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not valid TOML: {error}") from error
        _reject_unknown_names(content, _SWEEP_FIELDS, "a field of a sweep")
        metric_names = [str(name) for name in get_field(content, "metrics", list, default=[])]
        _reject_unknown_names(metric_names, METRIC_DESCRIPTIONS, "a metric")
        settings = _parse_settings(content)
        if recipe_file := _parse_config_path(content, "recipe", path.parent):
            recipe_node = Recipe.from_file(recipe_file).to_node()
            settings = dict(flatten_config(recipe_node, "MODEL.VENICE.")) | settings
            del settings[VENICE_SEED_KEY]
        return Sweep(
            name=path.stem,
            rows=_parse_rows(content, path.parent),
            config_file=_parse_config_path(content, "config", path.parent),
            settings=settings,
            seeds=get_field(content, "seeds", list, default=DEFAULT_SEEDS),
            metric_names=metric_names,
        )


def _parse_rows(content: Mapping[str, Any], directory: Path) -> list[Row]:
    default_control = get_field(content, "control", str, default="")
    rows = []
    for position, entry in enumerate(get_field(content, "rows", list), 1):
        with prefix_errors(f"row {position}"):
            name = get_field(entry, "name", str)
            _reject_unknown_names(entry, _ROW_FIELDS, "a field of a row")
            default_control = default_control or name
            control = get_field(entry, "control", str, default=default_control)
            config_file = _parse_config_path(entry, "config", directory)
            rows.append(Row(name, config_file, _parse_settings(entry), control))
    if not rows:
        raise InputError("`rows` is empty. Add a [[rows]] table with a `name`")
    _check_row_names(rows)
    return rows


def _parse_config_path(entry: object, field_name: str, directory: Path) -> str | None:
    name = get_field(entry, field_name, str, default=None)
    return str(resolve_config_path(Path(name), directory)) if name else None


def _parse_settings(entry: object) -> Settings:
    settings = dict(flatten_config(get_field(entry, "set", dict, default={})))
    _reject_reserved_keys(settings)
    return settings


def _reject_reserved_keys(settings: Settings) -> None:
    for key, flag in _RESERVED_KEYS.items():
        if key in settings:
            raise InputError(f"a sweep sets {key} for each run. Use {flag} instead")


def _check_row_names(rows: Sequence[Row]) -> None:
    name_counts = Counter(row.name for row in rows)
    for name, row_count in name_counts.items():
        if row_count > 1:
            raise InputError(f"{row_count} rows have the name {name!r}. Rename or remove one")
        if not (name.strip() and name.isprintable()):
            raise InputError(f"a row's name must be one line of text, got {name!r:.60}")
    _reject_unknown_names([row.control for row in rows], name_counts, "the name of a row")


def _reject_unknown_names(
    names: Iterable[str], valid_names: Collection[str], description: str
) -> None:
    for name in names:
        if name not in valid_names:
            raise InputError(f"{name!r} is not {description}.{suggest_name(name, valid_names)}")
