"""Protecting a user's files: only an earlier output of the same command is overwritten."""

import re
from pathlib import Path

from hdc_venice.utils.errors import InputError

HEADER_BYTES = 16_384  # Only this many bytes at the start of a file are searched for the pattern.


def require_replaceable(path: Path, pattern: str) -> None:
    """Raise `InputError` if `path` exists, unless it is empty or its header matches `pattern`."""
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES).decode(errors="replace")
        if not header or re.search(pattern, header):
            return
    raise InputError(
        f"{path}: already exists, and is not an earlier output of this command. Move it, or choose "
        "another name for the output"
    )
