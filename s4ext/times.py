"""Times as users write and read them. Inside, and in results, they are whole microseconds."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from typing import Any

from s4ext.errors import BudgetError

_UNITS = {"us": 1, "µs": 1, "μs": 1, "ms": 10**3, "s": 10**6}
_QUANTITY = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s*(\S{1,2})")


def _quantity(given: Any) -> tuple[Fraction, str]:
    match = _QUANTITY.fullmatch(given.strip().lower()) if isinstance(given, str) else None
    return (Fraction(match[1]), match[2]) if match else (Fraction(0), "")


def parse_time(given: Any) -> int:
    """The microseconds in "20ms", "0.02 s" or "500us", rounded down."""
    number, unit = _quantity(given)
    if (microseconds := math.floor(number * _UNITS.get(unit, 0))) < 1:
        raise BudgetError(f"give a time with its unit, as in 20ms or 500us, not {given!r:.60}")
    return microseconds


def share_in(limit: Any) -> Fraction | None:
    """A half for "50%", and None for anything that is no share."""
    number, unit = _quantity(limit)
    return number / 100 if unit == "%" else None


def latency_limit(given: Any) -> str:
    """A time or a share, in one spelling."""
    number, unit = _quantity(given)
    if unit == "%" and number:
        return f"{_decimal(number)}%"
    try:
        return f"{_decimal(Fraction(parse_time(given), 1000))}ms"
    except BudgetError:
        raise BudgetError(
            f"give a time such as 20ms or 500us, or a share such as 50%, not {given!r:.60}"
        ) from None


def time_text(microseconds: float) -> str:
    """To three digits or more, as "20.4 ms"."""
    places = min(max(5 - int(math.log10(max(microseconds, 1))), 0), 3)
    return f"{_decimal(round(microseconds / 1000, places))} ms"


def _decimal(number: Fraction | float) -> str:
    return f"{float(number):.9f}".rstrip("0").rstrip(".")
