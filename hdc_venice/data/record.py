"""The data types of a dataset: a `Record` is one expression about one image, with its targets."""

import itertools
import pickle
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hdc_venice.utils.errors import InputError

Size = tuple[int, int]
Polygons = list[list[float]]
Rle = dict[str, Any]  # COCO's: {"size": [height, width], "counts": compressed string}
Value = int | tuple[int, int, int]  # A gray level, a palette index or an RGB color.


class Label(NamedTuple):
    """The pixels that have one value in a label image."""

    path: str
    value: Value


Shape = Polygons | Rle | Label | str  # A string is the path of a mask image.

# Which benchmark's evaluator scores a dataset. Custom data is scored as gRefCOCO is.
Evaluator = Literal["grefcoco", "refcoco", "refzom", "rrefcoco", "medical", "reasonseg"]

UNCATEGORIZED = "object"
MAX_EXPRESSION_LENGTH = 20_000


class Box(Polygons):
    """A rectangle that only bounds its object, whose outline is not known."""

    def to_bbox(self) -> list[float]:
        """Return x, y, width, height."""
        left, top, _, _, right, bottom, _, _ = self[0]
        return [left, top, round(right - left, 6), round(bottom - top, 6)]


class Target(NamedTuple):
    """An object that an expression refers to."""

    shape: Shape
    category: str = UNCATEGORIZED

    @property
    def is_box(self) -> bool:
        return isinstance(self.shape, Box)


class Record(NamedTuple):
    """One expression about one image, with the objects that it refers to."""

    id: str | int
    image: str
    expression: str
    targets: tuple[Target, ...]  # Empty means no target.
    size: Size | None = None  # The image's height and width, if the annotations state them.
    # In the RefCOCO family, the id of the ref: an annotation that has several expressions for the
    # same targets. The records of those expressions share it.
    ref: int = 0
    source_location: str = ""  # The file and line that it came from, for error messages.
    image_categories: tuple[str, ...] | None = None  # All categories in the image, if known.
    ignore: tuple[Target, ...] = ()  # Regions that are excluded from losses and metrics.
    split_group: str = ""  # Records that share a nonempty name are always in the same split.

    def count_categories(self) -> Counter[str]:
        return Counter(target.category for target in self.targets)


def get_top_category(counts: Mapping[str, float]) -> str:
    return max(counts, key=counts.__getitem__, default=UNCATEGORIZED)


def check_expression(expression: object) -> str:
    """Return `expression` if it is a valid Unicode string of an accepted length."""
    if not isinstance(expression, str):
        raise InputError(f"the expression must be a string, not {expression!r:.40}")
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise InputError(f"the expression is longer than {MAX_EXPRESSION_LENGTH:,} characters")
    try:
        expression.encode()
    except UnicodeEncodeError as error:
        raise InputError("the expression is not valid Unicode") from error
    return expression


def require_words(expression: str) -> None:
    """Reject an expression without words. `check_expression` allows it, as benchmarks have some."""
    if not any(character.isalnum() for character in expression):
        raise InputError(
            f"the expression {expression!r:.40} is empty of words. Write an expression that "
            "describes the target"
        )


@dataclass
class ValidationReport:
    """The messages from validating a dataset. Errors stop a run and warnings do not."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def collect_errors(self, location: str) -> Iterator[None]:
        """Catch an `InputError`, and add it to `errors` with `location` as a prefix."""
        try:
            yield
        except InputError as error:
            self.errors.append(f"{location}: {error}")

    def raise_if_errors(self) -> None:
        if len(self.errors) > 1:
            raise InputError(
                f"{self.errors[0]} ({len(self.errors) - 1} more faults follow; "
                "`hdc-venice data check` lists them)"
            )
        if self.errors:
            raise InputError(self.errors[0])


class Dataset:
    """Records packed into one buffer, which forked loader processes share without copying.

    Attributes:
        categories: in the benchmark's order, or else sorted.
        images, mask_files: the path of each distinct image and of each distinct mask image.
        image_indices: for each record, the index of its image in `images`.
        packed: the concatenated pickles of the records.
        split_groups: each record's `split_group`.
    """

    def __init__(
        self,
        name: str,
        records: Iterable[Record],
        *,
        evaluator: Evaluator = "grefcoco",
        is_benchmark: bool = False,
        categories: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.evaluator = evaluator
        self.is_benchmark = is_benchmark
        self.packed = bytearray()
        self._offsets = array("q", [0])
        self.image_indices = array("q")
        self.split_groups: list[str] = []
        index_by_image: dict[str, int] = {}
        target_categories: set[str] = set()
        mask_files: set[str] = set()
        for record in records:
            self.packed += pickle.dumps(record)
            self._offsets.append(len(self.packed))
            self.image_indices.append(index_by_image.setdefault(record.image, len(index_by_image)))
            self.split_groups.append(sys.intern(record.split_group))
            target_categories.update(target.category for target in record.targets)
            for target in itertools.chain(record.targets, record.ignore):
                if isinstance(target.shape, Label):
                    mask_files.add(target.shape.path)
                elif isinstance(target.shape, str):
                    mask_files.add(target.shape)
        self.images = list(index_by_image)
        self.mask_files = sorted(mask_files)
        self.categories = [*categories, *sorted(target_categories.difference(categories))]

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, index: int) -> Record:
        index = range(len(self))[index]  # Checks the bounds, and resolves a negative index.
        return pickle.loads(self.packed[self._offsets[index] : self._offsets[index + 1]])

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))
