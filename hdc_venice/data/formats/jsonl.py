"""The JSON Lines format for users' own data."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hdc_venice.data.codecs.shapes import parse_box, parse_segmentation
from hdc_venice.data.fields import JsonObject, get_field
from hdc_venice.data.geometry import require_pixel_units
from hdc_venice.data.record import (
    UNCATEGORIZED,
    Box,
    Label,
    Record,
    Shape,
    Target,
    ValidationReport,
    Value,
    check_expression,
    require_words,
)
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import StrPath, open_atomic, parse_json, read_numbered_lines


def read_jsonl(
    path: StrPath, report: ValidationReport, *, is_labeled: bool = True
) -> Iterator[Record]:
    """Yield a file's valid records. Unless `is_labeled`, their `targets` are not read."""
    lines = (
        (f"{path}, line {line_number}", line) for line_number, line in read_numbered_lines(path)
    )
    return parse_records(lines, Path(path).absolute().parent, report, is_labeled=is_labeled)


def parse_records(
    entries: Iterable[tuple[str, object]],
    directory: Path,
    report: ValidationReport,
    *,
    is_labeled: bool = True,
) -> Iterator[Record]:
    """Yield the valid records, and add an error to `report` for each invalid one.

    Args:
        entries: pairs of a source location and a line of JSON or its parsed dictionary.
        directory: the base of relative paths.
    """
    index_by_id: dict[str, int] = {}
    for index, (location, entry) in enumerate(entries):
        with report.collect_errors(location):
            entry = parse_json(entry) if isinstance(entry, str) else entry
            record = parse_record(entry, directory, index, is_labeled=is_labeled)
            first_index = index_by_id.setdefault(str(record.id), index)
            if first_index != index:
                raise InputError(
                    f"the id {record.id!r} already belongs to record {first_index + 1}. Give each "
                    "record its own id"
                )
            with prefix_errors(f"id {record.id!r:.60}"):
                _check_custom_record(record)
            yield record._replace(source_location=f"{location} (id {record.id!r:.60})")


def _check_custom_record(record: Record) -> None:
    """Reject empty expressions and normalized coordinates.

    This is separate from `parse_record`, which must accept the benchmarks' entries as they are.
    """
    require_words(record.expression)
    for index, target in enumerate(record.targets):
        with prefix_errors(f"target {index + 1}"):
            require_pixel_units(target.shape)
    for region in record.ignore:
        with prefix_errors("`ignore`"):
            require_pixel_units(region.shape)


def parse_record(
    entry: object, directory: Path, index: int = 0, *, is_labeled: bool = True
) -> Record:
    """Parse one line's dictionary. `index`, its position in the file, is the default id."""
    record_id = get_field(entry, "id", str, int, default=index)
    with prefix_errors(f"id {record_id!r:.60}"):
        image = resolve_path(directory, get_field(entry, "image", str))
        expression = check_expression(get_field(entry, "expression", str))
        target_entries = get_field(entry, "targets", list) if is_labeled else []
        targets = _parse_targets(target_entries, directory, "target")
        ignore_entries = get_field(entry, "ignore", list, default=[])
        ignore = _parse_targets(ignore_entries, directory, "`ignore` region")
        height = get_field(entry, "height", int, default=0)
        width = get_field(entry, "width", int, default=0)
        category_names = get_field(entry, "all_categories", list, default=None)
        return Record(
            record_id,
            image,
            expression,
            targets,
            size=(height, width) if height > 0 and width > 0 else None,
            ref=index,
            image_categories=_parse_image_categories(category_names),
            ignore=ignore,
            split_group=str(get_field(entry, "split_group", str, int, default="")),
        )


def _parse_targets(entries: list[Any], directory: Path, description: str) -> tuple[Target, ...]:
    targets = []
    for index, entry in enumerate(entries):
        with prefix_errors(f"{description} {index + 1}"):
            targets.append(_parse_target(entry, directory))
    return tuple(targets)


def _parse_image_categories(names: list[object] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not all(type(name) in (str, int) for name in names):
        raise InputError(f"`all_categories` must list names of categories, not {names!r:.40}")
    return tuple(str(name).strip() for name in names)


def _parse_target(entry: JsonObject, directory: Path) -> Target:
    category = str(get_field(entry, "category", str, int, default="")).strip() or UNCATEGORIZED
    segmentation = get_field(entry, "segmentation", list, dict, default=None)
    if segmentation:
        return Target(parse_segmentation(segmentation), category)
    mask_name = get_field(entry, "mask", str, default=None)
    if mask_name:
        path = resolve_path(directory, mask_name)
        value = get_field(entry, "value", int, list, default=None)
        return Target(path if value is None else Label(path, _parse_value(value)), category)
    if entry.get("bbox") is not None:
        return Target(parse_box(entry["bbox"]), category)
    if segmentation != []:
        raise InputError("it needs a `segmentation`, a `mask` or a `bbox`")
    return Target([], category)


def _parse_value(value: int | list[Any]) -> Value:
    if isinstance(value, int):
        return value
    if list(map(type, value)) != [int] * 3:
        raise InputError(f"`value` must be an integer or [red, green, blue], not {value!r:.40}")
    red, green, blue = value
    return red, green, blue


def resolve_path(directory: Path, name: str) -> str:
    """Return the path of a file that an annotation names, perhaps with Windows' separators."""
    return str(directory / name.replace("\\", "/"))


def make_relative_path(path: StrPath, directory: Path) -> str:
    """Return a path that leads from `directory`, which must be resolved, to `path`.

    `os.path.relpath` collapses "link/.." lexically, which names another directory. So the part up
    to the last ".." is resolved first. Later symbolic links are kept, as their targets may move.
    """
    parts = Path(path).parts
    if ".." in parts:
        end = len(parts) - parts[::-1].index("..")
        path = Path(*parts[:end]).resolve().joinpath(*parts[end:])
    return Path(os.path.relpath(path, directory)).as_posix()


def serialize_record(record: Record, directory: Path | None = None) -> JsonObject:
    """Return the dictionary of a record's line, with paths relative to `directory` if given."""
    entry: JsonObject = {
        "id": record.id,
        "image": _serialize_path(record.image, directory),
        "expression": record.expression,
    }
    if record.size:
        entry["height"], entry["width"] = record.size
    entry["targets"] = [
        {"category": target.category} | _serialize_shape(target.shape, directory)
        for target in record.targets
    ]
    if record.ignore:
        entry["ignore"] = [_serialize_shape(region.shape, directory) for region in record.ignore]
    if record.image_categories is not None:
        entry["all_categories"] = list(record.image_categories)
    if record.split_group:
        entry["split_group"] = record.split_group
    return entry


def _serialize_shape(shape: Shape, directory: Path | None) -> JsonObject:
    if isinstance(shape, Box):
        return {"bbox": shape.to_bbox()}
    if isinstance(shape, Label):
        value = shape.value if isinstance(shape.value, int) else list(shape.value)
        return {"mask": _serialize_path(shape.path, directory), "value": value}
    if isinstance(shape, str):
        return {"mask": _serialize_path(shape, directory)}
    return {"segmentation": shape}


def _serialize_path(path: str, directory: Path | None) -> str:
    return path if directory is None else make_relative_path(path, directory)


def write_jsonl(path: StrPath, records: Iterable[Record]) -> None:
    directory = Path(path).parent.resolve()
    with open_atomic(path) as file:
        for record in records:
            file.write(json.dumps(serialize_record(record, directory)).encode() + b"\n")
