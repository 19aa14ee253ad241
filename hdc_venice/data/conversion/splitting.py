"""Splitting a dataset into train, val and test, with related images in the same split.

A hash assigns each group of images to its split, so adding images rarely moves existing ones.
"""

import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from hdc_venice.data.formats.jsonl import (
    make_relative_path,
    read_jsonl,
    serialize_record,
    write_jsonl,
)
from hdc_venice.data.grouping.groups import DisjointSets, group_records
from hdc_venice.data.record import Dataset, Record, ValidationReport
from hdc_venice.data.registry import load_dataset
from hdc_venice.data.summary import count_samples
from hdc_venice.data.survey import validate_dataset
from hdc_venice.utils.errors import InputError
from hdc_venice.utils.hashing import hash_to_hex, hash_to_unit_interval

SPLIT_NAMES = ("train", "val", "test")


def write_dataset_splits(
    dataset_name: str,
    output_directory: Path,
    *,
    val_fraction: float,
    test_fraction: float,
    by_directory: bool = False,
) -> dict[str, dict[str, int]]:
    """Load a dataset, write the result of `split_dataset`, and return each split's counts."""
    splits = split_dataset(
        load_dataset(dataset_name),
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        by_directory=by_directory,
        dataset_directory=Path(dataset_name).expanduser().parent,
    )
    _write_splits(splits, output_directory, dataset_name)
    return {name: count_samples(records) for name, records in splits.items()}


def split_dataset(
    dataset: Dataset,
    *,
    val_fraction: float,
    test_fraction: float,
    by_directory: bool = False,
    dataset_directory: Path = Path(),
) -> dict[str, list[Record]]:
    """Assign each group of `group_records` to a split, by a hash of its first record.

    That hash is of the record's `split_group`, or else of its pixels. With `by_directory`, each
    directory of images is a group too, and the hash is of its path relative to `dataset_directory`.
    """
    if not (val_fraction >= 0 and test_fraction >= 0 and val_fraction + test_fraction < 1):
        raise InputError(
            "--val and --test must be fractions of 0 or more that add up to less than 1"
        )
    report = ValidationReport()
    pixel_keys = validate_dataset(dataset, report).pixels
    report.raise_if_errors()
    keys = [name or str(key) for name, key in zip(dataset.split_groups, pixel_keys, strict=True)]
    if by_directory:
        base_directory = dataset_directory.resolve()
        keys = [
            make_relative_path(Path(dataset.images[index]).parent, base_directory)
            for index in dataset.image_indices
        ]
        dataset = Dataset(dataset.name, _group_by_directory(dataset, keys))
    roots, group_indices = np.unique(group_records([dataset], pixel_keys), return_inverse=True)
    fractions = {
        "test": test_fraction,
        "val": val_fraction,
        "train": 1 - val_fraction - test_fraction,
    }
    requested = {name: fraction for name, fraction in fractions.items() if fraction}
    if len(roots) < len(requested):
        empty_splits = list(requested)[: len(requested) - len(roots)]
        unit = "directory" if by_directory else "split_group"
        raise InputError(
            f"{dataset.name}: {', '.join(empty_splits)} would be empty: {len(requested)} splits "
            f"need as many independent groups of images, and its {len(dataset.images)} images "
            f"form {len(roots)}. Copies, neighboring video frames and images of one {unit} stay "
            "together. Add other images or videos, or set --val or --test to 0"
        )
    split_names = _assign_splits(
        hash_to_unit_interval([keys[root] for root in roots], "split"), requested
    )
    splits: dict[str, list[Record]] = {name: [] for name in SPLIT_NAMES}
    for record, group_index in zip(dataset, group_indices, strict=True):
        splits[split_names[group_index]].append(record)
    return splits


def _group_by_directory(dataset: Dataset, directory_names: Sequence[str]) -> Iterator[Record]:
    """Give the records of a directory one `split_group`, merging the groups that they had."""
    resolve_directory = functools.cache(Path.resolve)
    directories = [
        resolve_directory(Path(dataset.images[index]).parent) for index in dataset.image_indices
    ]
    groups = DisjointSets(len(dataset))
    groups.merge_equal_labels(enumerate(directories))
    groups.merge_equal_labels(
        (index, name) for index, name in enumerate(dataset.split_groups) if name
    )
    for record, root in zip(dataset, groups.list_roots(), strict=True):
        # The suffix keeps equally named directories of unrelated datasets in different groups.
        suffix = hash_to_hex(os.fsencode(directories[root]), length=8)
        name = dataset.split_groups[root] or f"{directory_names[root]}#{suffix}"
        yield record._replace(split_group=name)


def _assign_splits(draws: np.ndarray, fractions: Mapping[str, float]) -> list[str]:
    """Return a split name for each of `draws`, which are in [0, 1) and at least one per split.

    Where the draws would leave a split empty, its boundary moves just far enough to take one.
    """
    order = np.argsort(draws, kind="stable")
    boundaries = np.searchsorted(draws[order], np.cumsum(list(fractions.values())))
    boundaries[-1] = len(draws)
    names = np.empty(len(draws), object)
    start = 0
    for index, (name, boundary) in enumerate(zip(fractions, boundaries, strict=True)):
        later_split_count = len(fractions) - 1 - index
        end = np.clip(boundary, start + 1, len(draws) - later_split_count)
        names[order[start:end]] = name
        start = end
    return names.tolist()


def _write_splits(splits: Mapping[str, Sequence[Record]], directory: Path, source: str) -> None:
    """Write the splits. An existing file is replaced only if all of its samples are in `splits`."""

    def hash_content(record: Record) -> int:
        return hash(json.dumps(serialize_record(record._replace(id=0, split_group=""), directory)))

    directory = directory.resolve()
    paths = [directory / f"{name}.jsonl" for name in splits]
    existing_paths = [path for path in paths if path.exists()]
    if existing_paths:
        new_hashes = {hash_content(record) for records in splits.values() for record in records}
        for path in existing_paths:
            report = ValidationReport()
            existing_hashes = set(map(hash_content, read_jsonl(path, report)))
            if (
                path.resolve() == Path(source).resolve()
                or report.errors
                or existing_hashes - new_hashes
            ):
                raise InputError(
                    f"{path} would be lost, as it is the source or holds other samples. Remove "
                    "it, or choose another --output"
                )
    for path, records in zip(paths, splits.values(), strict=True):
        write_jsonl(path, records)
