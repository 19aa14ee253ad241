"""Records from a directory of label images, with expressions generated from the labels."""

import contextlib
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hdc_venice.data import masks
from hdc_venice.data.categories import normalize_category_name
from hdc_venice.data.coco import Instance
from hdc_venice.data.codecs.binarization import MAX_LABEL_COLORS, MAX_LISTED_VALUES, binarize_mask
from hdc_venice.data.codecs.pixels import Pixels
from hdc_venice.data.conversion.expressions import (
    Reference,
    generate_object_references,
    generate_region_references,
)
from hdc_venice.data.conversion.label_names import LabelNames, LabelRole, NameTable, format_value
from hdc_venice.data.conversion.output import require_new_file
from hdc_venice.data.formats.jsonl import write_jsonl
from hdc_venice.data.images import find_images, read_labels, read_size
from hdc_venice.data.record import Label, Record, Size, Target, ValidationReport, Value
from hdc_venice.data.summary import count_samples, print_report_and_raise
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.progress import show_progress

# Some datasets use these values for objects and others for ignored pixels, so they are never
# assumed to be object ids.
SATURATED_VALUES: tuple[Value, ...] = (255, 65535, (255, 255, 255))
TRANSPARENT_CODE = -(2**62)  # The code of transparent pixels in a `_LabelMap`. They have no value.
MAX_VALUE_COUNT = 1000  # A label image with more distinct values is rejected.


class _LabelMap(NamedTuple):
    """A label image with one number, its code, for each gray level, palette index or color."""

    codes: np.ndarray  # (H, W)
    values: dict[int, Value]  # The value of each code that occurs, except `TRANSPARENT_CODE`.


def write_dataset_from_labels(
    image_directory: Path,
    label_directory: Path,
    output_path: Path,
    names: LabelNames,
    *,
    suffix: str = "",
    instance_directory: Path | None = None,
) -> dict[str, int]:
    """Write the records of `convert_from_labels`, and return their counts."""
    require_new_file(output_path, ".jsonl")
    report = ValidationReport()
    records = list(
        convert_from_labels(
            image_directory,
            label_directory,
            names,
            report,
            suffix=suffix,
            instance_directory=instance_directory,
        )
    )
    print_report_and_raise(report, label_directory)
    if not any(record.targets for record in records):
        raise InputError(
            f"{label_directory}: no label image contains a named category. Check --names and "
            "--suffix"
        )
    write_jsonl(output_path, records)
    return count_samples(records)


def convert_from_labels(
    image_directory: Path,
    label_directory: Path,
    names: LabelNames,
    report: ValidationReport,
    *,
    suffix: str = "",
    instance_directory: Path | None = None,
) -> Iterator[Record]:
    """Yield records for each image that has a label image of its name, with `suffix` added.

    Args:
        instance_directory: a second tree of label images, in which each object has its own value.
    """
    label_paths, _ = find_images(label_directory)
    label_paths = [path for path in label_paths if path.stem.endswith(suffix)]
    resolved_label_paths = {path.resolve() for path in label_paths}
    image_paths, _ = find_images(image_directory)
    images_by_stem = defaultdict(list)
    for path in image_paths:
        if path.resolve() not in resolved_label_paths:
            images_by_stem[_get_relative_stem(path, image_directory)].append(path)
    for label_path in show_progress(label_paths, "Reading labels", unit="image"):
        with report.collect_errors(str(label_path)):
            stem = _get_relative_stem(label_path, label_directory).removesuffix(suffix)
            matches = images_by_stem.pop(stem, [])
            if len(matches) != 1:
                raise InputError(
                    f"expected one image named {image_directory / stem}.*, found {len(matches)}. "
                    "If the names of label images end in a suffix such as _mask, pass it as "
                    "--suffix"
                )
            instance_path = None
            if instance_directory is not None:
                instance_path = instance_directory / label_path.relative_to(label_directory)
            yield from _generate_records(
                stem, matches[0].resolve(), label_path.resolve(), instance_path, names
            )
    if images_by_stem:
        report.warnings.append(
            f"{len(images_by_stem)} images have no label image, so they get no expression"
        )


def _get_relative_stem(path: Path, directory: Path) -> str:
    return path.relative_to(directory).with_suffix("").as_posix()


def _generate_records(
    stem: str, image_path: Path, label_path: Path, instance_path: Path | None, names: LabelNames
) -> Iterator[Record]:
    pixels = read_labels(label_path)
    size = read_size(image_path)
    masks.require_size("it", pixels.color.shape[:2], size)
    table = names.get_table(label_path.parent.name)
    label_map, labels = _decode_labels(pixels, table, names.default_category)
    ignore = tuple(
        Target(Label(str(label_path), label_map.values[code]))
        for code, label in labels.items()
        if label is LabelRole.IGNORE
    )
    category_by_code = {code: label for code, label in labels.items() if isinstance(label, str)}
    if instance_path is not None:
        instances = list(_read_instances(instance_path, label_map.codes, category_by_code, size))
    elif names.default_category or names.by_directory:
        instances = [
            _make_instance(label_map.codes == code, category)
            for code, category in category_by_code.items()
        ]
    else:
        instances = list(_make_category_regions(label_map.codes, category_by_code))

    categories = [name for name in table.values() if name and isinstance(name, str)]
    if names.default_category:
        categories.append(names.default_category)
    default_count = sum(instance.category == names.default_category for instance in instances)
    has_instance_labels = instance_path is not None or names.by_directory or default_count > 1
    rng = random.Random(stem)
    if has_instance_labels and instances:
        references = _generate_instance_references(instances, size, categories, rng)
    else:
        references = generate_region_references(instances, categories, rng)
    image_categories = None
    if not names.by_directory:  # A video's labels track a few objects, and are not exhaustive.
        image_categories = tuple(sorted({instance.category for instance in instances}))
    for index, reference in enumerate(references):
        yield Record(
            f"{stem}:{index}",
            str(image_path),
            reference.expression,
            reference.to_targets(),
            size=size,
            image_categories=image_categories,
            ignore=ignore,
        )


def _generate_instance_references(
    instances: list[Instance], size: Size, categories: list[str], rng: random.Random
) -> list[Reference]:
    """Refer to single objects, and to each category that has a crowd only as a whole."""
    crowd_categories = {
        normalize_category_name(instance.category) for instance in instances if instance.is_crowd
    }
    regions = [
        instance
        for instance in instances
        if normalize_category_name(instance.category) in crowd_categories
    ]
    supercategories = {name: name for name in categories}
    references = generate_object_references(instances, size, supercategories, rng)
    return references + generate_region_references(regions, (), rng)


def _decode_labels(
    pixels: Pixels, table: NameTable, default_category: str
) -> tuple[_LabelMap, dict[int, str | LabelRole]]:
    """Return the label map, and the category or role of each code."""
    label_map = _build_label_map(pixels, by_color=any(isinstance(value, tuple) for value in table))
    if default_category:
        mask = _read_binary_mask(pixels, label_map)
        if mask is not None and not any(value in table for value in label_map.values.values()):
            return label_map._replace(codes=mask), {1: default_category} if mask.any() else {}
    return label_map, _assign_labels(pixels, label_map, table, default_category)


def _assign_labels(
    pixels: Pixels, label_map: _LabelMap, table: NameTable, default_category: str
) -> dict[int, str | LabelRole]:
    """Return the category or role of each code. Only a black 0 is the background by default."""
    values = label_map.values
    labels = {code: table[value] for code, value in values.items() if value in table}
    is_transparent = label_map.codes == TRANSPARENT_CODE
    if pixels.indices is not None:
        transparent_indices = np.unique(pixels.indices[is_transparent]).tolist()
        named_indices = [
            index for index in transparent_indices if isinstance(table.get(index), str)
        ]
        if named_indices:
            raise InputError(
                f"its palette makes the named values {format_list(named_indices)} transparent. "
                "Save it without transparency, or name them background"
            )
    # On a transparent background, opaque black is a label like any other.
    if 0 in values and not (is_transparent.any() or pixels.color[label_map.codes == 0].any()):
        labels.setdefault(0, LabelRole.BACKGROUND)
    if default_category and (is_transparent.any() or LabelRole.BACKGROUND in labels.values()):
        # Beside a saturated value, a gray level far above the number of values may be a soft edge
        # or a trimap's border instead of an object id.
        has_saturated_value = any(value in SATURATED_VALUES for value in values.values())
        for code, value in values.items():
            may_be_edge = has_saturated_value and isinstance(value, int) and value > 2 * len(values)
            if code >= 0 and value not in SATURATED_VALUES and not may_be_edge:
                labels.setdefault(code, default_category)
    unnamed_values = [format_value(value) for code, value in values.items() if code not in labels]
    if unnamed_values:
        example = unnamed_values[-1]
        raise InputError(
            f"--names lacks its values {format_list(unnamed_values, MAX_LISTED_VALUES)}. Add a "
            f"pair for each to --names, such as {example}={default_category or 'NAME'} for a "
            f"category, {example}=background, or {example}=ignore to exclude its pixels from "
            "losses and metrics"
        )
    return {code: labels[code] for code in values}


def _build_label_map(pixels: Pixels, *, by_color: bool = False) -> _LabelMap:
    """Use the palette indices or gray levels as codes if possible, unless `by_color` is set."""
    color = pixels.color
    is_scalar = not by_color and (pixels.indices is not None or (color == color[..., :1]).all())
    if not is_scalar:  # Pack the three channels, of 16 bits each, into one integer.
        codes = np.broadcast_to(color, (*color.shape[:2], 3)) @ np.array([1 << 32, 1 << 16, 1])
    elif pixels.indices is not None:
        codes = pixels.indices
    else:
        codes = color[..., 0]
    if pixels.alpha is not None:
        codes = np.where(pixels.alpha > 0, codes, np.int64(TRANSPARENT_CODE))
    used_codes = [code for code in np.unique(codes).tolist() if code != TRANSPARENT_CODE]
    if len(used_codes) > MAX_VALUE_COUNT or not all(float(c).is_integer() for c in used_codes):
        raise InputError(
            f"a label image must have at most {MAX_VALUE_COUNT:,} values, all integers"
        )
    values = {code: int(code) if is_scalar else _unpack_color(code) for code in used_codes}
    return _LabelMap(codes, values)


def _unpack_color(code: int) -> Value:
    return code >> 32, (code >> 16) & 0xFFFF, code & 0xFFFF


def _read_binary_mask(pixels: Pixels, label_map: _LabelMap) -> np.ndarray | None:
    """Return a binary mask, which may have soft edges, or None if the image has object ids."""
    with contextlib.suppress(InputError):
        return binarize_mask(pixels)
    values = label_map.values.values()
    gray_levels = [value for value in values if isinstance(value, int) and value != 255]
    # Object ids count up from 1, whereas a blurred mask has sparse gray levels up to 255.
    has_sparse_levels = max(gray_levels, default=255) > 2 * len(gray_levels)
    if pixels.indices is None and len(values) > MAX_LABEL_COLORS and has_sparse_levels:
        raise InputError(
            f"it has {len(values)} values, which may be object ids or a soft mask. Number the "
            "objects from 1, or save the target white on black"
        )
    return None


def _read_instances(
    path: Path, category_codes: np.ndarray, category_by_code: dict[int, str], size: Size
) -> Iterator[Instance]:
    """Yield one instance for each pair of a category and a value in the label image at `path`.

    Pixels whose value may not be an object id are marked as a crowd.
    """
    instance_map = _build_label_map(read_labels(path))
    masks.require_size(str(path), instance_map.codes.shape, size)
    object_codes = {
        code
        for code, value in instance_map.values.items()
        if code > 0 and value not in SATURATED_VALUES
    }
    for category_code, category in category_by_code.items():
        region = category_codes == category_code
        for code in np.unique(instance_map.codes[region]):
            mask = region & (instance_map.codes == code)
            yield _make_instance(mask, category, is_crowd=code not in object_codes)


def _make_category_regions(
    codes: np.ndarray, category_by_code: dict[int, str]
) -> Iterator[Instance]:
    """Yield one instance for each category, which covers all of its codes."""
    for category in dict.fromkeys(category_by_code.values()):
        category_codes = [code for code, name in category_by_code.items() if name == category]
        yield _make_instance(np.isin(codes, category_codes), category)


def _make_instance(mask: np.ndarray, category: str, *, is_crowd: bool = False) -> Instance:
    return Instance(0, masks.encode(mask), category, supercategory=category, is_crowd=is_crowd)
