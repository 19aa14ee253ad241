"""Reading users' text files, and writing files atomically."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from hdc_venice.utils.errors import InputError, prefix_errors

StrPath = str | os.PathLike[str]
_STALE_PARTIAL_SECONDS = 3600  # The age from which `remove_partial_files` deletes a file.
# The `test` command writes this file beside its predictions. It names the dataset and the weights.
ORIGIN_FILE = "origin.json"


@contextmanager
def _open_text(path: StrPath) -> Iterator[IO[str]]:
    """Open UTF-8 text, with or without a byte-order mark, with any line endings."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        excerpt = error.object[max(0, error.start - 20) : error.end + 20]
        raise InputError(f"{path}: not UTF-8 text, at {excerpt!r}. Save it as UTF-8") from error
    except ValueError as error:
        raise InputError(f"{str(path)!r} cannot be the name of a file") from error


def read_text(path: StrPath) -> str:
    with _open_text(path) as file:
        return file.read()


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise InputError("the JSON is nested too deeply") from error
    except json.JSONDecodeError as error:
        if "\n" in text.rstrip():
            raise InputError(f"not valid JSON: {error}") from error
        raise InputError(
            f"not valid JSON on one line: {error.msg} at column {error.pos + 1}"
        ) from error
    except ValueError as error:  # An integer with thousands of digits.
        raise InputError(f"not valid JSON: {error}") from error


def read_json(path: StrPath) -> Any:
    text = read_text(path)
    with prefix_errors(path):
        return parse_json(text)


def read_numbered_lines(path: StrPath) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, each with its 1-based line number."""
    with _open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if line.strip():
                yield line_number, line


@contextmanager
def open_atomic(path: StrPath) -> Iterator[IO[bytes]]:
    """Open a file for an atomic write: it appears under `path` only once it is complete.

    Each writer has its own temporary file, so of several concurrent writers the last one wins.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:
        # `torch.save` reports a full disk as a `RuntimeError`, with the `OSError` as its context.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"{path}: could not be written: {cause.strerror or cause}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of killed writers. Recent ones may belong to a live writer."""
    for path in directory.glob(f".{'[0-9a-f]' * 16}.partial"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _STALE_PARTIAL_SECONDS:
                path.unlink()


def get_cache_directory() -> Path:
    """Return the directory that caches features and converted models. It is safe to delete."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hdc_venice")
    return Path(os.environ.get("HDC_VENICE_CACHE") or default_directory).expanduser()


def write_json(path: StrPath, value: object) -> None:
    with open_atomic(path) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")
