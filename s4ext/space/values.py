"""Checks the numbers that callers give, and converts between their plain and exact forms."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from numbers import Integral
from typing import Any

from s4ext.errors import S4Error

Value = int | Fraction
"""One choice of a dimension. Ratios are fractions, so that steps of 0.1 do not drift."""

Number = int | float
"""A choice as callers see it. `exact` gives the one `Value` that it stands for."""

MAX_BLOCKS = 2048

# Such fractions lie further apart than floats below 1024 do, so a float names one of them exactly.
MAX_DENOMINATOR = 10**6


@lru_cache(maxsize=4096)
def exact(number: Number) -> Value:
    """The fraction that was meant: 1/10 for 0.1, and 8/3 for 8 / 3."""
    fraction = Fraction(number).limit_denominator(MAX_DENOMINATOR)
    return fraction.numerator if fraction.denominator == 1 else fraction


def plain(value: Value) -> Number:
    return value.numerator if value.denominator == 1 else float(value)


def shown(value: object) -> str:
    """A caller's value, short enough for a message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    return reprlib.repr(value)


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
