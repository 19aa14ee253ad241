"""MS-CXR and M3D-RefSeg-2D, whose CSV files have one box per row."""

import csv
import functools
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from hdc_venice.data.codecs.shapes import parse_box
from hdc_venice.data.formats.jsonl import resolve_path
from hdc_venice.data.formats.layout import find_first_file
from hdc_venice.data.images import read_size
from hdc_venice.data.record import (
    UNCATEGORIZED,
    Polygons,
    Record,
    Size,
    Target,
    ValidationReport,
    check_expression,
)
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.files import read_text

_NUMERIC_COLUMNS = ("x", "y", "w", "h", "image_width", "image_height")


def read_boxes(
    root: Path,
    report: ValidationReport,
    *,
    directory: str,
    file_names: Sequence[str],
    image_column: str,
    text_column: str,
    split: str | None,
) -> Iterator[Record]:
    """Read the rows of `split`, or all rows if it is None.

    Rows with the same image and text form one sample. Its id has the benchmarks' form
    `<ref id>:<expression index>`: the sample's index in the file, and 0 for its only expression.
    """
    path = find_first_file(root / directory, file_names)
    columns = [image_column, text_column, *_NUMERIC_COLUMNS]
    if split:
        columns.append("split")
    read_image_size = functools.cache(read_size)
    sample_indices: dict[tuple[str, str], int] = {}
    records: dict[int, Record] = {}
    for location, row in _read_rows(path, columns, report):
        with report.collect_errors(location):
            image = resolve_path(path.parent, row[image_column])
            expression = check_expression(" ".join(row[text_column].split()))
            index = sample_indices.setdefault((image, expression), len(sample_indices))
            if split and _parse_split(row) != split:
                continue
            values = {column: _parse_number(row, column) for column in _NUMERIC_COLUMNS}
            if not (values["image_width"] > 0 and values["image_height"] > 0):
                raise InputError("`image_width` and `image_height` must be positive")
            size = read_image_size(image)
            target = Target(_scale_box(values, size), row.get("category_name") or UNCATEGORIZED)
            if index not in records:
                records[index] = Record(f"{index}:0", image, expression, (), size, index, location)
            records[index] = records[index]._replace(targets=(*records[index].targets, target))
    yield from records.values()


def _parse_split(row: dict[str, str]) -> str:
    split = row["split"].lower()
    if split not in ("train", "val", "test"):
        raise InputError(f"`split` must be train, val or test, not {row['split']!r}")
    return split


def _scale_box(values: dict[str, float], size: Size) -> Polygons:
    """Scale a row's box from its declared image size to `size`, as users keep downsized images."""
    height, width = size
    scale_x = width / values["image_width"]
    scale_y = height / values["image_height"]
    box = parse_box(
        [values["x"] * scale_x, values["y"] * scale_y, values["w"] * scale_x, values["h"] * scale_y]
    )
    return list(box)  # Not a `Box`: these benchmarks define the rectangle itself as the mask.


def _read_rows(
    path: Path, columns: Sequence[str], report: ValidationReport
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield (location, row) below the first line that has all `columns` with some separator."""
    text = read_text(path)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        try:
            headers = ([cell.lower() for cell in row] for row in rows)
            header = next((row for row in headers if set(columns) <= set(row)), None)
            if header is None:
                continue
            for row in filter(any, rows):
                location = f"{path}, line {reader.line_num}"
                if any(row[len(header) :]) or any(header[len(row) :]):
                    report.errors.append(f"{location}: has {len(row)} cells, not {len(header)}")
                else:
                    yield location, dict(zip(header, row, strict=False))
            return
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from error
    raise InputError(f"{path}: no header row has the columns {format_list(columns, len(columns))}")


def _parse_number(row: dict[str, str], column: str) -> float:
    integer_digits, comma, decimal_digits = row[column].partition(",")
    if comma and len(decimal_digits) == 3:
        raise InputError(
            f"`{column}` is {row[column]!r}, where the comma is ambiguous: thousands or "
            "decimals. Use a decimal point and no separator"
        )
    try:
        return float(f"{integer_digits}.{decimal_digits}" if comma else integer_digits)
    except ValueError as error:
        raise InputError(f"`{column}` must be a number, not {row[column]!r:.40}") from error
