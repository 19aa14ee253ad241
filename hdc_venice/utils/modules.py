"""Importing a user's code. Only the command line may name it, never a config or a model file."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from hdc_venice.utils.errors import InputError


def import_modules(names: Iterable[str]) -> None:
    """Import each `.py` file or module. As with `python -m`, the working directory is searched."""
    for name in names:
        if name.endswith(".py"):
            _import_file(Path(name))
        elif not name or name.startswith(".") or "/" in name:
            raise InputError(f"--import takes a .py file or a module's dotted name, got {name!r}")
        else:
            sys.path.insert(0, "")
            importlib.import_module(name)


def _import_file(path: Path) -> None:
    """Import `path` under its stem, by which a worker process can unpickle its classes."""
    if not path.is_file():
        raise InputError(f"--import {path}: no such file")
    if "." in path.stem:
        raise InputError(f"--import {path}: a module's name cannot contain a dot. Rename the file")
    sys.path.insert(0, str(path.parent.resolve()))
    imported_path = getattr(importlib.import_module(path.stem), "__file__", None)
    if not (imported_path and path.resolve() == Path(imported_path).resolve()):
        raise InputError(
            f"--import {path}: another module is already named {path.stem}. Rename the file"
        )
