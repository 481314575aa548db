"""Limits on a subnet's size."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from s4ext._space import MAX_SIZE
from s4ext.errors import BudgetError
from s4ext.space.values import shown

RULES = ("smallest", "center", "largest")

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}
_SIZE = re.compile(r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([kmgbt]?)", re.ASCII)
_MAX_CHARACTERS = 64


def parse_size(size: float | str) -> int:
    """A count from 30e6, "150k", "0.15M", "30 m", "1.5e5" or "150_000", rounded down.

    The units are k, M, G (or B) and T, in either case.
    """
    return math.floor(_exact_size("a size", size))


def _exact_size(name: str, size: Any) -> Fraction:
    value = None
    if isinstance(size, str):
        if len(size) <= _MAX_CHARACTERS and (match := _SIZE.fullmatch(size.strip().lower())):
            value = Fraction(match[1]) * _UNITS[match[2]]
    elif isinstance(size, Integral):
        value = None if isinstance(size, bool) else Fraction(int(size))
    elif isinstance(size, Real) and math.isfinite(size):
        # 4.1 * 1e6 is a hair under 4,100,000, and must not lose a parameter to that.
        value = Fraction(round(float(size), 3))
    if value is None:
        raise BudgetError(f"{name} must be a number such as 150000, 150k or 3e7, not {shown(size)}")
    if not 1 <= value <= MAX_SIZE:
        raise BudgetError(f"{name} must be from 1 to {MAX_SIZE:.1e}, not {shown(size)}")
    return value


@dataclass(frozen=True, init=False, repr=False)
class Budget:
    """Inclusive limits on parameters and on multiply-adds for one image. None sets no limit.

    `rule` names the subnet of a space that must meet the upper limits for the space to be legal:
    "smallest", "center" or "largest".
    """

    params: int | None
    macs: int | None
    min_params: int | None
    rule: str

    def __init__(
        self,
        params: float | str | None = None,
        macs: float | str | None = None,
        min_params: float | str | None = None,
        rule: str = "center",
    ) -> None:
        if not isinstance(rule, str) or rule not in RULES:
            raise BudgetError(f"rule must be one of {', '.join(RULES)}, not {shown(rule)}")
        low = None if min_params is None else math.ceil(_exact_size("min_params", min_params))
        high = None if params is None else math.floor(_exact_size("params", params))
        work = None if macs is None else math.floor(_exact_size("macs", macs))
        if low is not None and high is not None and low > high:
            raise BudgetError(f"min_params={low:,} is above params={high:,}")
        vars(self).update(params=high, macs=work, min_params=low, rule=rule)

    def to_dict(self) -> dict[str, Any]:
        """The arguments that differ from their defaults: `Budget(**budget.to_dict())` is equal."""
        return {name: value for name, value in vars(self).items() if value not in (None, "center")}

    def __repr__(self) -> str:
        fields = (
            f"{name}={value:_}" if isinstance(value, int) else f"{name}={value!r}"
            for name, value in self.to_dict().items()
        )
        return f"Budget({', '.join(fields)})"


def checked_budget(budget: Budget | None) -> Budget:
    if budget is not None and not isinstance(budget, Budget):
        raise BudgetError(f"expected a Budget, such as Budget(params=30e6), not {shown(budget)}")
    return budget or Budget()


def limits_of(budget: Budget) -> tuple[int, int, int]:
    """The enumerator's form: least parameters, most parameters, most multiply-adds."""
    return budget.min_params or 0, budget.params or MAX_SIZE, budget.macs or MAX_SIZE
