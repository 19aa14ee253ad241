"""Typed fields of JSON objects, with error messages that name the field and its value."""

from typing import Any

from hdc_venice.utils.errors import InputError, suggest_name

JsonObject = dict[str, Any]

_REQUIRED = object()
_TYPE_DESCRIPTIONS = {
    str: "a string",
    int: "an integer",
    float: "a number",
    list: "a list",
    dict: "an object",
    bool: "true or false",
}


def get_field(entry: object, name: str, *types: type, default: Any = _REQUIRED) -> Any:
    """Return `entry[name]`, which must be of one of `types`. A null counts as absent."""
    if not isinstance(entry, dict):
        raise InputError(f"expected an object with `{name}`, not {entry!r:.40}")
    value = entry.get(name)
    if type(value) in types:
        return value
    if value is None and default is not _REQUIRED:
        return default
    if name not in entry:
        has_similar_key = any(suggest_name(name, [key]) for key in entry if isinstance(key, str))
        hint = f" (found {list(entry)!r:.80})" if has_similar_key else ""
        raise InputError(f"`{name}` is missing{hint}")
    # pandas writes an integer as 3.0 if its column has a missing value.
    if type(value) is float and int in types and value.is_integer():
        return int(value)
    expected = " or ".join(_TYPE_DESCRIPTIONS[field_type] for field_type in types)
    raise InputError(f"`{name}` must be {expected}, not {value!r:.40}")
