"""Locating a benchmark's files under `$DETECTRON2_DATASETS`."""

from collections.abc import Sequence
from pathlib import Path

from hdc_venice.utils.errors import InputError

LAYOUT_HINT = (
    "Set DETECTRON2_DATASETS to the directory that holds the benchmarks; datasets/README.md gives "
    "the layout"
)


def find_first_file(directory: Path, file_names: Sequence[str]) -> Path:
    """Return the path of the first of `file_names` that exists in `directory`."""
    for file_name in file_names:
        if (directory / file_name).is_file():
            return directory / file_name
    raise InputError(f"{directory / file_names[0]}: no such file. {LAYOUT_HINT}")
