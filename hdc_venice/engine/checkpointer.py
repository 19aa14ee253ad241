"""Checkpoints, which are written atomically and loaded strictly, without running code."""

import contextlib
import logging
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.checkpoint import DetectionCheckpointer
from torch import nn

from hdc_venice.upgrade import upgrade_content
from hdc_venice.utils.errors import InputError, format_list
from hdc_venice.utils.files import open_atomic
from hdc_venice.weights import check_format, load_strictly, read_stored, read_tensors, write_stored

logger = logging.getLogger(__name__)

LAST_CHECKPOINT_FILE = "last_checkpoint"
_CHECKPOINT_PATTERN = f"model_{'[0-9]' * 7}.pth"


class Checkpoint(NamedTuple):
    """A numbered checkpoint whose checksums are valid. Its tensors are memory-mapped."""

    path: Path
    content: dict[str, Any]


class Checkpointer(DetectionCheckpointer):
    """Saves and loads the numbered checkpoints in `directory`.

    Args:
        file_format: the `format` entry of each file.
        max_to_keep: the number of checkpoints to keep. Older ones are deleted.
        get_metadata: returns additional entries for each file.
    """

    def __init__(
        self,
        model: nn.Module,
        directory: Path,
        *,
        file_format: str,
        max_to_keep: int,
        get_metadata: Callable[[], dict[str, Any]] = dict,
        **checkpointables: Any,
    ) -> None:
        super().__init__(model, str(directory), **checkpointables)
        self.directory = directory
        self.file_format = file_format
        self.max_to_keep = max_to_keep
        self.get_metadata = get_metadata

    def save(self, name: str, **extra_entries: Any) -> None:
        if not self.save_to_disk:
            return
        states = {key: stateful.state_dict() for key, stateful in self.checkpointables.items()}
        path = self.directory / f"{name}.pth"
        logger.info(f"Saving {path}")
        content = {"model": self.model.state_dict()} | self.get_metadata() | states | extra_entries
        write_stored(path, self.file_format, content)
        self.tag_last_checkpoint(path.name)
        # Checkpoints after `path` do not count toward `max_to_keep`. They are damaged, as otherwise
        # the run would have resumed from one of them.
        counted_paths = [other for other in list_checkpoints(self.directory) if other <= path]
        for old_path in counted_paths[: -self.max_to_keep]:
            old_path.unlink()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the model and the checkpointables from a checkpoint that is already in memory."""
        logger.info(f"Resuming from {checkpoint.path}")
        check_format(checkpoint.path, checkpoint.content, self.file_format)
        missing_keys = [key for key in self._required_keys if key not in checkpoint.content]
        if missing_keys:
            raise InputError(
                f"{checkpoint.path}: lacks its {format_list(missing_keys)}. The file is damaged or "
                "incomplete"
            )
        self._load_model(checkpoint.content)
        for key, stateful in self.checkpointables.items():
            stateful.load_state_dict(checkpoint.content[key])

    def tag_last_checkpoint(self, name: str) -> None:
        with open_atomic(self.directory / LAST_CHECKPOINT_FILE) as file:
            file.write(name.encode())

    @property
    def _required_keys(self) -> list[str]:
        return ["model", *self.checkpointables]

    def _load_file(self, path: str) -> dict[str, Any]:
        return read_stored(path, self.file_format, self._required_keys)

    def _load_model(self, checkpoint: dict[str, Any]) -> None:
        load_strictly(self.model, checkpoint["model"])


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the paths of the numbered checkpoints, from the oldest to the newest."""
    return sorted(directory.glob(_CHECKPOINT_PATTERN))


def read_latest_checkpoint(directory: Path) -> Checkpoint | None:
    """Read the newest undamaged checkpoint, and warn about each damaged one after it."""
    paths = list_checkpoints(directory)
    for path in reversed(paths):
        # Damaged files raise many types of exception. `torch.load` does not verify checksums.
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
            if archive.testzip() is None and (content := read_tensors(path)):
                return Checkpoint(path, upgrade_content(content, content.get("format", "")))
        logger.warning(f"{path} is damaged. Trying the checkpoint before it.")
    if paths:
        raise InputError(
            f"{directory}: every checkpoint in it is damaged. Restore one from a backup, or start "
            "again in another OUTPUT_DIR"
        )
    return None
