"""Checks of a conversion's output path, made before any input is read."""

from pathlib import Path

from hdc_venice.utils.errors import InputError


def require_suffix(path: Path, suffix: str) -> None:
    if path.suffix != suffix:
        raise InputError(f"{path}: the output's name must end in {suffix}")


def require_new_file(path: Path, suffix: str) -> None:
    """Reject a path that exists, because the file may hold manual corrections."""
    require_suffix(path, suffix)
    if path.exists():
        raise InputError(f"{path}: already exists. Remove it, or choose another name")
