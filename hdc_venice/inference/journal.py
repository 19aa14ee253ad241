"""predictions.jsonl, which holds the results and tells a resumed run which tasks are finished.

A task is one expression on one image or video frame. Its key is a hash of everything that
determines its result.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hdc_venice.inference.keys import JournalEntry, ResultKeys
from hdc_venice.inference.tasks import Task
from hdc_venice.metrics.predictions import PREDICTIONS_FILE, open_merged_predictions
from hdc_venice.utils.files import open_atomic

ARCHIVE_FILE = "predictions_earlier.jsonl"  # Holds earlier lines that match no current task.
VISUALIZATION_FIELDS = ("mask_file", "overlay_file", "cutout_file", "blur_file")


class LineLocation(NamedTuple):
    path: Path
    offset: int


class _Line(NamedTuple):
    offset: int
    content: bytes
    value: object  # The parsed JSON, or None if it is invalid.


class Journal:
    """Appends results to predictions.jsonl, and keeps only their locations in memory.

    Rank 0 writes to that file itself. Each other rank writes to a hidden file, which `merge_files`
    merges into it.

    Attributes:
        keys: the result key of each task.
        locations: the location of each finished task's line, by key.
        video_paths: the rendered video of each task on a frame, by task index.
    """

    def __init__(
        self, output_directory: Path, tasks: Sequence[Task], result_keys: ResultKeys, rank: int
    ) -> None:
        self.output_directory = output_directory
        self.tasks = tasks
        self.keys = [result_keys.compute_key(task) for task in tasks]
        self.locations: dict[str, LineLocation] = {}
        self.video_paths: dict[int, Path] = {}
        file_name = PREDICTIONS_FILE if rank == 0 else f".{PREDICTIONS_FILE}.{rank}"
        self.rank_path = output_directory / file_name
        self._result_keys = result_keys

    def is_finished(self, task_index: int) -> bool:
        return self.keys[task_index] in self.locations

    def append_entry(self, task_index: int, entry: JournalEntry) -> None:
        key = self.keys[task_index]
        with self.rank_path.open("ab") as file:
            self.locations[key] = LineLocation(self.rank_path, file.tell())
            file.write(json.dumps(entry | {"key": key}).encode() + b"\n")

    def read_line(self, task_index: int) -> str:
        """Return a finished task's line, with the id and the paths of the current command."""
        location = self.locations[self.keys[task_index]]
        with location.path.open("rb") as file:
            file.seek(location.offset)
            entry = self._result_keys.upgrade_entry(json.loads(file.readline()))
        task = self.tasks[task_index]
        entry |= {"id": task.id, "image": task.image}
        entry.pop("video_file", None)
        if task_index in self.video_paths:
            entry["video_file"] = str(self.video_paths[task_index])
        return json.dumps(entry | self._get_visualization_paths(entry))

    def merge_files(self) -> None:
        """Rewrite predictions.jsonl with the lines of the finished tasks, in the tasks' order.

        They come from that file, the ranks' files and `ARCHIVE_FILE`. All other lines move to
        `ARCHIVE_FILE`. Each line is written to its new file before it is removed from its old one.
        """
        merged_path = self.output_directory / PREDICTIONS_FILE
        archive_path = self.output_directory / ARCHIVE_FILE
        rank_paths = sorted(self.output_directory.glob(f".{PREDICTIONS_FILE}.[0-9]*"))
        self.locations = {}
        for _ in self._index_files([archive_path]):
            pass  # The lines of other tasks are already archived.
        for content in self._index_files([merged_path, *rank_paths]):
            _append_line(archive_path, content)
        restored_offsets = {
            location.offset for location in self.locations.values() if location.path == archive_path
        }
        merged_locations = {}
        with open_merged_predictions(self.output_directory, rank_paths) as file:
            for task_index, key in enumerate(self.keys):
                if key in self.locations:
                    merged_locations[key] = LineLocation(merged_path, file.tell())
                    file.write(self.read_line(task_index).encode() + b"\n")
        self.locations = merged_locations
        if restored_offsets:
            _remove_lines(archive_path, restored_offsets)

    def _get_visualization_paths(self, entry: JournalEntry) -> dict[str, str]:
        """Return the paths of an entry's PNG files, under the current `output_directory`."""
        return {
            field: str(self.output_directory / Path(entry[field]).name)
            for field in VISUALIZATION_FIELDS
            if field in entry
        }

    def _index_files(self, paths: Sequence[Path]) -> Iterator[bytes]:
        """Add the current tasks' lines in `paths` to `locations`, and yield all other lines.

        A current task's line is dropped if one of its PNG files is missing.
        """
        current_keys = set(self.keys)
        for path in filter(Path.exists, paths):
            for line in _read_lines(path):
                entry = {}
                if isinstance(line.value, dict):
                    entry = self._result_keys.upgrade_entry(line.value)
                if str(entry.get("key")) not in current_keys:
                    yield line.content.rstrip(b"\n") + b"\n"
                    continue
                visualization_paths = map(Path, self._get_visualization_paths(entry).values())
                if all(map(Path.exists, visualization_paths)):
                    self.locations[entry["key"]] = LineLocation(path, line.offset)


def _append_line(path: Path, content: bytes) -> None:
    """Append `content` on a new line, even if a killed writer left the last line incomplete."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        is_at_line_start = file.read(1) in (b"", b"\n")
        file.write(content if is_at_line_start else b"\n" + content)


def _remove_lines(path: Path, offsets: set[int]) -> None:
    with open_atomic(path) as file:
        file.writelines(line.content for line in _read_lines(path) if line.offset not in offsets)


def _read_lines(path: Path) -> Iterator[_Line]:
    """Yield every line, except a last one that a killed writer left incomplete."""
    with path.open("rb") as file:
        for content in file:
            try:
                value = json.loads(content)
            except (ValueError, RecursionError):
                if not content.endswith(b"\n"):
                    continue
                value = None
            yield _Line(file.tell() - len(content), content, value)
