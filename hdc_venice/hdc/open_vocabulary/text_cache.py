"""A bounded cache of the features of texts."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


class TextCache[Value]:
    """A thread-safe LRU cache that computes its missing entries in one batch. Copies are empty."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._entries: OrderedDict[str, Value] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self._max_size,)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def get_values(
        self, texts: Sequence[str], compute_values: Callable[[list[str]], Iterable[Value]]
    ) -> list[Value]:
        """Return the value of each text. `compute_values` gets the distinct uncached texts."""
        with self._lock:
            values = {text: self._entries[text] for text in texts if text in self._entries}
        if missing_texts := sorted(set(texts) - values.keys()):
            values.update(zip(missing_texts, compute_values(missing_texts), strict=True))
        with self._lock:
            for text, value in values.items():
                self._entries[text] = value
                self._entries.move_to_end(text)
            while len(self._entries) > self._max_size:
                self._entries.popitem(last=False)
        return [values[text] for text in texts]
