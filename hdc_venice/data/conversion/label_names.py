"""Parsing `--names`, which maps the values of label images to categories."""

import enum
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hdc_venice.data.record import Value
from hdc_venice.utils.errors import InputError, prefix_errors
from hdc_venice.utils.files import read_json, read_numbered_lines


class LabelRole(enum.Enum):
    """The meaning of a value that is not a category."""

    BACKGROUND = "background"
    IGNORE = "ignore"


CLASS_PREFIX = "class:"  # Makes any name a category, as in 1=class:void.
# Datasets use each of these for the background, for ignored pixels, or for a real category.
_AMBIGUOUS_NAME = re.compile(
    r"(void|ignored?|dontcare|donotcare|outofroi|invalid|none|null|nothing|empty|blank|na"
    r"|(un|not|no|non)(label+(ed)?|annotated|classified|assigned|defined|known|class|object|data)"
    r"|bg|bkg|bgd|backgroun?d)(region|area|label|index|class|pixel)?s?"
)
VOC_CLASSES = (
    "background,aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,dining table,dog,horse,"
    "motorbike,person,potted plant,sheep,sofa,train,tv monitor"
)
_MISSING_VALUES_MESSAGE = (
    "--names: cannot tell which value each name has. Give VALUE=NAME pairs such as 1=road or "
    "255,0,0=car, one name for all, voc, or a file"
)

NameTable = dict[Value, str | LabelRole]


class LabelNames(NamedTuple):
    """The parsed `--names`. A value in `categories` takes precedence over the other fields."""

    # The name of each value. If neither other field is set, the labels are semantic: a value marks
    # all objects of its category.
    categories: NameTable
    by_directory: dict[str, NameTable]  # A table per directory, in which each value is an object.
    default_category: str = ""  # If set, each unnamed value marks one object of this category.

    def get_table(self, directory_name: str) -> NameTable:
        """Return the table for the label images in a directory."""
        if not self.by_directory:
            return self.categories
        if directory_name not in self.by_directory:
            raise InputError(
                f"--names has no entry for the directory {directory_name}. Add it to the file of "
                "names"
            )
        return self.by_directory[directory_name]


def parse_names(arguments: Sequence[str]) -> LabelNames:
    """Parse the arguments of `--names`.

    They are VALUE=NAME pairs and at most one other argument: "voc", a file or a single category.
    The pairs extend and override the names from that argument.
    """
    pairs = [argument.split("=", 1) for argument in arguments if "=" in argument]
    sources = [argument for argument in arguments if "=" not in argument]
    if len(sources) > 1:
        raise InputError(_MISSING_VALUES_MESSAGE)
    names = _read_names(sources[0]) if sources else LabelNames({}, {})
    overrides = _build_table(pairs) if pairs else {}
    categories = names.categories | overrides
    by_directory = {key: table | overrides for key, table in names.by_directory.items()}
    for table in filter(None, (categories, *by_directory.values())):
        if len({type(value) for value in table}) > 1:
            raise InputError("--names: name either numbers or colors, not both")
    return LabelNames(
        _resolve_roles(categories),
        {key: _resolve_roles(table) for key, table in by_directory.items()},
        names.default_category.removeprefix(CLASS_PREFIX),
    )


def _resolve_roles(table: NameTable) -> NameTable:
    """Reject names that may not be categories, and remove `CLASS_PREFIX` from the others."""
    for value, name in table.items():
        if isinstance(name, str) and _is_ambiguous(name):
            key = format_value(value)
            raise InputError(
                f"--names: the value {key} is named {name!r}, which may not be a category. Pass "
                f"{key}=background, {key}=ignore to exclude its pixels from losses and metrics, or "
                f"{key}={CLASS_PREFIX}{name} to train on it. The pair may follow a file of names"
            )
    return {
        value: name if isinstance(name, LabelRole) else name.removeprefix(CLASS_PREFIX)
        for value, name in table.items()
    }


def _is_ambiguous(name: str) -> bool:
    letters = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())
    return bool(_AMBIGUOUS_NAME.fullmatch(letters))


def format_value(value: Value) -> str:
    """Format a value as `--names` takes it."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _read_names(argument: str) -> LabelNames:
    """Parse an argument that is not a pair: "voc", a file, or a single category."""
    if argument.lower() == "voc":
        return LabelNames(_build_table([*enumerate(VOC_CLASSES.split(",")), (255, "ignore")]), {})
    if Path(argument).suffix.lower() == ".json":
        content = read_json(argument)
        with prefix_errors(argument):
            return _parse_json_names(content)
    if Path(argument).suffix or Path(argument).is_file():
        lines = [
            line.strip()
            for _, line in read_numbered_lines(argument)
            if not line.lstrip().startswith("#")
        ]
        with prefix_errors(argument):
            return LabelNames(_parse_lines(lines), {})
    if "," in argument:
        raise InputError(_MISSING_VALUES_MESSAGE)
    name = _parse_name(argument)
    if isinstance(name, LabelRole):
        raise InputError(
            f"--names: a single name must be a category. Pass {CLASS_PREFIX}{argument} if it is"
        )
    return LabelNames({}, {}, name)


def _parse_json_names(content: object) -> LabelNames:
    if isinstance(content, list):
        return LabelNames(_enumerate_names(content), {})
    if not isinstance(content, dict):
        raise InputError('expected names by value, such as {"1": "road"}')
    if content and all(isinstance(table, dict) for table in content.values()):
        return LabelNames(
            {}, {directory: _build_table(table.items()) for directory, table in content.items()}
        )
    return LabelNames(_build_table(content.items()), {})


def _parse_lines(lines: list[str]) -> NameTable:
    if all("=" in line for line in lines):
        return _build_table([line.split("=", 1) for line in lines])
    if all(":" in line for line in lines):  # CVAT's labelmap.txt has NAME:R,G,B::
        rows = (line.split(":") for line in lines)
        return _build_table((color, name) for name, color, *_ in rows)
    return _enumerate_names(lines)


def _enumerate_names(names: Sequence[object]) -> NameTable:
    if not names or _parse_name(names[0]) != LabelRole.BACKGROUND:
        raise InputError(
            'a list of names must start with "background", or it could count from 0 or from 1. '
            "Otherwise give each name its value, as in 1=road"
        )
    return _build_table(enumerate(names))


def _build_table(pairs: Iterable[Sequence[object]]) -> NameTable:
    """Parse (value, name) pairs."""
    table: NameTable = {}
    for raw_value, raw_name in pairs:
        value = _parse_value(raw_value)
        name = _parse_name(raw_name)
        previous = table.setdefault(value, name)
        if previous != name:
            previous_name = previous.value if isinstance(previous, LabelRole) else previous
            raise InputError(
                f"the value {format_value(value)} is named both {previous_name} and {raw_name}"
            )
    if not table:
        raise InputError("give at least one name")
    return table


def _parse_value(raw_value: object) -> Value:
    text = str(raw_value).replace(" ", "")
    if not re.fullmatch(r"-?\d{1,9}|\d{1,3}(,\d{1,3}){2}", text):
        raise InputError(
            f"{raw_value!r:.40} is not a label value. Write an integer, or red,green,blue"
        )
    if "," not in text:
        return int(text)
    red, green, blue = map(int, text.split(","))
    return red, green, blue


def _parse_name(raw_name: object) -> str | LabelRole:
    name = raw_name.strip().strip("_ ") if isinstance(raw_name, str) else ""
    if not name:
        raise InputError(f"{raw_name!r:.40} is not a name")
    return LabelRole(name.lower()) if name.lower() in LabelRole else name
