"""Comparing category names, to decide whether a category is absent from an image."""

import re
import unicodedata
from collections.abc import Callable, Iterable

from hdc_venice.utils.errors import InputError


def normalize_category_name(category: str) -> str:
    """Return the name as expressions spell it: lowercase, with words separated by one space."""
    words = unicodedata.normalize("NFC", category).replace("_", " ").lower().split()
    if not words:
        raise InputError("a category has no name")
    return " ".join(words)


def split_at_spaces(category: str) -> list[str]:
    """Return the words of the normalized name. "T-shirt" is one word."""
    return normalize_category_name(category).split()


def split_at_punctuation(text: str) -> list[str]:
    """Return the lowercase runs of letters and digits. "T-shirt" is two words."""
    return re.findall(r"[^\W_]+", text.lower())


class PresentCategories:
    """The categories in one image.

    A name counts as absent only if it shares no word with any of them: in an image of a teddy
    bear, "the bear" would not be a certain no-target expression.
    """

    def __init__(self, names: Iterable[str], split_words: Callable[[str], list[str]]) -> None:
        self._split_words = split_words
        self._words = {word for name in names for word in split_words(name)}

    def is_absent(self, name: str) -> bool:
        return self._words.isdisjoint(self._split_words(name))
