"""The exception for invalid user input, and helpers for its messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The user's input is invalid. The message names the file, the record and the cause."""


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix an `InputError` raised in the block with `location`, such as a file or a record."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean …?" with the closest of `valid_names`, or "" if none is close."""
    matches = difflib.get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def format_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items with commas, and count the others."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


class UnsupportedByOpenModelError(InputError):
    """`hdc-open` was given to a feature that needs another model."""

    @classmethod
    def for_feature(cls, feature: str) -> "UnsupportedByOpenModelError":
        return cls(
            f"hdc-open does not support {feature} yet. Name another model, such as starter, in "
            "--weights, MODEL.WEIGHTS or the argument `weights`"
        )
