"""Checks the numbers that callers give, and converts between their plain and exact forms."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from numbers import Integral, Real
from typing import Any

from s4ext.errors import S4Error
from s4ext.space.layout import Value

Number = int | float
"""A choice as callers see it. `exact` gives the one `Value` that it stands for."""

MAX_VALUE = {"embed_dim": 1 << 20, "depth": 256, "num_heads": 4096, "mlp_ratio": 1024}
MAX_BLOCKS = 2048

# Such fractions lie further apart than floats below 1024 do, so a float names one of them exactly.
_MAX_DENOMINATOR = 10**6


@lru_cache(maxsize=4096)
def exact(number: Number) -> Value:
    """The fraction that was meant: 1/10 for 0.1, and 8/3 for 8 / 3."""
    fraction = Fraction(number).limit_denominator(_MAX_DENOMINATOR)
    return fraction.numerator if fraction.denominator == 1 else fraction


def plain(value: Value) -> Number:
    return value.numerator if value.denominator == 1 else float(value)


def shown(value: object) -> str:
    """A caller's value, short enough for a message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    return reprlib.repr(value)


def checked_choice(dimension: str, value: Any, label: str | None = None) -> Number:
    """`value` as a choice of `dimension`, or as its step."""
    label = label or dimension
    limit = MAX_VALUE[dimension]
    if type(value) is int and 0 < value <= limit:
        return value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise S4Error(f"{label} must be a number, not {shown(value)}")
    given: Any = value
    if not 0 < given <= limit:
        raise S4Error(f"{label} must be above 0 and at most {limit}, not {shown(value)}")
    # By way of its digits, so that a float32 0.1 is also one tenth.
    number = plain(exact(float(given if isinstance(given, float | Fraction) else str(given))))
    if number == 0:
        raise S4Error(f"{label} must be at least {1 / _MAX_DENOMINATOR}, not {shown(value)}")
    if dimension != "mlp_ratio" and not isinstance(number, int):
        raise S4Error(f"{label} must be a whole number, not {shown(value)}")
    return number


def checked_choices(dimension: str, values: Any, limit: int) -> tuple[Number, ...]:
    """One value or several, in the order given."""
    if not is_collection(values):
        return (checked_choice(dimension, values),)
    listed = list(islice(values, limit + 1))
    if not 1 <= len(listed) <= limit:
        raise S4Error(f"{dimension} takes 1 to {limit} values, not {shown(values)}")
    return tuple(checked_choice(dimension, value) for value in listed)


def is_collection(value: object) -> bool:
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | Mapping)
        and getattr(value, "ndim", 1) != 0
    )


def checked_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise S4Error(f"{name} must be a whole number {bounds}, not {shown(value)}")
    return int(value)


def checked_seed(seed: Any) -> int:
    return checked_integer("seed", seed, 0, 2**64 - 1)
