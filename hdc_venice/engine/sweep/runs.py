"""One run of a sweep: its directory, which is named by a hash of its inputs, and its result."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hdc_venice.utils.files import read_json, write_json

RESULT_FILE = "sweep_result.json"  # Written last, so it marks a finished run.
HASH_LENGTH = 8  # In hex digits, of a hash in a directory's name.
MAX_SLUG_LENGTH = 40  # In characters, of the row's name in a directory's name.


class SplitResult(NamedTuple):
    """A run's result on the N samples of one test set. `RESULT_FILE` stores the fields by name."""

    metrics: dict[str, Any]
    ious: list[float]  # (N) each sample's IoU.
    image_keys: list[int]  # (N) equal for samples on the same image.
    samples_hash: str  # Two results are compared sample by sample only if this is equal.


type RunResult = dict[str, SplitResult]  # By the name of the test set.


class Run(NamedTuple):
    directory: Path
    execute: Callable[[], None]  # Does the remaining work, and calls `write_result`.

    @property
    def is_finished(self) -> bool:
        return (self.directory / RESULT_FILE).exists()

    def read_result(self) -> RunResult:
        content = read_json(self.directory / RESULT_FILE)
        return {name: SplitResult(**fields) for name, fields in content.items()}


def write_result(directory: Path, result: Mapping[str, SplitResult]) -> None:
    write_json(directory / RESULT_FILE, {name: split._asdict() for name, split in result.items()})


def get_seed_directory(row_directory: Path, seed: int) -> Path:
    return row_directory / f"seed_{seed}"


class RowDirectories:
    """Assigns a directory to each row of a sweep's table, by the hash of the row's inputs.

    Rows with equal hashes share a directory, even if they belong to different sweeps.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._directories: dict[str, Path] = {}

    def find_or_assign(self, row_name: str, inputs_hash: str) -> Path:
        slug = re.sub(r"\W+", "_", row_name, flags=re.ASCII).strip("_")[:MAX_SLUG_LENGTH]
        new_directory = self._root / f"{slug or 'row'}-{inputs_hash}"
        directory = min(self._root.glob(f"*-{inputs_hash}"), default=new_directory)
        return self._directories.setdefault(inputs_hash, directory)
