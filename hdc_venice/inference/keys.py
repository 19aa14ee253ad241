"""The `key` of a line of predictions.jsonl: a hash that is equal for tasks with equal results."""

from pathlib import Path
from typing import Any, NamedTuple

from hdc_venice.inference.tasks import Task
from hdc_venice.inference.visualizations import Rendering
from hdc_venice.utils.hashing import hash_to_hex

type JournalEntry = dict[str, Any]  # The JSON object on a line of predictions.jsonl.

_KEY_LENGTH = 24


class ResultKeys(NamedTuple):
    """Computes the keys of one `predict` command.

    A key depends on neither the working directory nor the spelling of the input and output paths.
    """

    predictor_identity: str  # From `Predictor.compute_identity`: the weights and the settings.
    saves_visualizations: bool
    rendering: Rendering | None = None

    def compute_key(self, task: Task) -> str:
        return self._hash_input(_read_file_state(task.image), task.frame, task.expression)

    def upgrade_entry(self, entry: JournalEntry) -> JournalEntry:
        """Give an entry in the first release's format its current key, if it is still valid.

        That release also hashed the image path and the output directory as they were typed. Its
        entries are recognized by their lack of `reached_object_limit`.
        """
        image_path = entry.get("image")
        if "reached_object_limit" in entry or self.rendering or not isinstance(image_path, str):
            return entry
        output_directory: str | bool = False
        if self.saves_visualizations:
            output_directory = str(Path(str(entry.get("mask_file"))).parent)
        settings = repr((self.predictor_identity, output_directory))
        file_state = _read_file_state(image_path)
        frame = entry.get("frame")
        expression = entry.get("expression")
        if entry.get("key") != _hash_values(settings, file_state, image_path, frame, expression):
            return entry
        key = self._hash_input(file_state, frame, expression)
        return entry | {"key": key, "reached_object_limit": None}

    def _hash_input(self, file_state: object, frame: int | None, expression: str | None) -> str:
        outputs: object = self.saves_visualizations
        if self.rendering is not None:
            # A frame has no files of its own, so one prediction serves every rendering of a video.
            outputs = (outputs, *self.rendering) if frame is None else False
        return _hash_values(self.predictor_identity, outputs, file_state, frame, expression)


def _read_file_state(path: str) -> tuple[str, int, int] | None:
    """Return the resolved path, size and modification time, or None if `stat` fails.

    Hashing the content of every image would make resuming slow.
    """
    try:
        stat = Path(path).stat()
    except (OSError, ValueError):
        return None
    return str(Path(path).resolve()), stat.st_size, stat.st_mtime_ns


def _hash_values(*values: object) -> str:
    """Hash the `ascii` of `values`. Keys are stored, so pass only built-in types."""
    return hash_to_hex(ascii(values), length=_KEY_LENGTH)
