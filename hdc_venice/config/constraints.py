"""Constraints on single config values."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hdc_venice.config.loading import flatten_config
from hdc_venice.utils.errors import InputError

# A requirement that completes "KEY must be ...", and a predicate that tests a value for it.
Constraint = tuple[str, Callable[[Any], object]]

ANY: Constraint = ("any value of the default's type", lambda value: True)
FRACTION: Constraint = ("at least 0 and less than 1", lambda value: 0 <= value < 1)
UNIQUE_NAMES: Constraint = (
    "a list of different names",
    lambda names: all(type(name) is str for name in names) and len(set(names)) == len(names),
)


def one_of(*choices: object) -> Constraint:
    return f"one of {', '.join(map(repr, choices))}", lambda value: value in choices


def at_least(minimum: float) -> Constraint:
    return f"at least {minimum}", lambda value: minimum <= value < math.inf


def in_range(minimum: int, maximum: int) -> Constraint:
    return f"from {minimum} to {maximum}", lambda value: minimum <= value <= maximum


def multiple_of(factor: int, minimum: int, maximum: float = math.inf) -> Constraint:
    bounds = f"from {minimum} to {maximum}" if maximum < math.inf else f"and at least {minimum}"
    return (
        f"a multiple of {factor} {bounds}",
        lambda value: minimum <= value <= maximum and value % factor == 0,
    )


def zero_or(constraint: Constraint) -> Constraint:
    requirement, is_met = constraint
    return f"0, or {requirement}", lambda value: value == 0 or is_met(value)


def list_of_numbers(
    length: int | None, minimum: float = 0, *, below: float = math.inf, integers: bool = False
) -> Constraint:
    """Require `length` numbers in [`minimum`, `below`). If `length` is None, any length passes."""
    allowed_types = (int,) if integers else (int, float)

    def is_met(values: Sequence[Any]) -> bool:
        if length is not None and len(values) != length:
            return False
        return all(type(value) in allowed_types and minimum <= value < below for value in values)

    noun = "integers" if integers else "numbers"
    upper_bound = f" and less than {below}" if below < math.inf else ""
    return f"{length or 'a list of'} {noun} of at least {minimum}{upper_bound}", is_met


def build_value_error(key: str, requirement: str, value: object) -> InputError:
    return InputError(f"{key} must be {requirement}, not {value!r:.60}")


def check_constraints(
    node: Mapping[str, Any], constraints: Mapping[str, Constraint], prefix: str = ""
) -> None:
    """Raise an `InputError` for the first value in `node` that violates its constraint.

    Args:
        constraints: maps a dotted config key, or several separated by spaces, to its constraint.
        prefix: the path of `node` in the whole config, for the error message.
    """
    values = dict(flatten_config(node))
    for keys, (requirement, is_met) in constraints.items():
        for key in keys.split():
            if not is_met(values[key]):
                raise build_value_error(prefix + key, requirement, values[key])
