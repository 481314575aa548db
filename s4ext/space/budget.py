"""Limits on a subnet's costs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext._space import MAX_COSTS, MAX_SIZE
from s4ext.errors import BudgetError
from s4ext.space.costs import LATENCY, Cost, StepTimes, count
from s4ext.space.layout import Layout
from s4ext.space.subnet import Subnet
from s4ext.space.values import shown
from s4ext.times import parse_time, time_text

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
    """Inclusive limits on a subnet's costs. None sets no limit.

    Args:
        params: The most parameters: a number, or text such as "30M".
        macs: The most multiply-adds for one image.
        min_params: The fewest parameters.
        rule: The subnet of a space that must meet the upper limits for the space to be legal:
            "smallest", "center" or "largest".
        latency_table: The `LatencyTable` that predicts `latency`.
        **limits: `NAME=` or `min_NAME=`, for any cost among the family's `costs`. With a table,
            `latency` is text such as "20ms", or microseconds.

    Raises:
        BudgetError: If a limit is no positive number, a minimum is above its maximum, or more than
            four costs are limited. A cost that a family lacks is refused when the two meet.

    Example:
        >>> Budget(params="30M", macs="4.6G")
        Budget(params=30_000_000, macs=4_600_000_000)
    """

    params: int | None
    macs: int | None
    min_params: int | None
    rule: str
    latency_table: StepTimes | None
    _others: tuple[tuple[str, int], ...]

    def __init__(
        self,
        params: float | str | None = None,
        macs: float | str | None = None,
        min_params: float | str | None = None,
        rule: str = "center",
        latency_table: StepTimes | None = None,
        **limits: float | str | None,
    ) -> None:
        if not isinstance(rule, str) or rule not in RULES:
            raise BudgetError(f"rule must be one of {', '.join(RULES)}, not {shown(rule)}")
        if not isinstance(latency_table, StepTimes | None):
            raise BudgetError(f"latency_table must be a LatencyTable, not {shown(latency_table)}")
        for key in (LATENCY, f"min_{LATENCY}"):
            text = limits.get(key)
            if isinstance(text, str) and latency_table:
                limits[key] = parse_time(text)
            elif isinstance(text, str) and not _SIZE.fullmatch(text.strip().lower()):
                raise BudgetError(f"{key}={shown(text)} needs latency_table=profile(space)")
        named = {"params": params, "macs": macs, "min_params": min_params}
        sizes = {
            key: (math.ceil if key.startswith("min_") else math.floor)(_exact_size(key, size))
            for key, size in (named | limits).items()
            if size is not None
        }
        vars(self).update({key: sizes.pop(key, None) for key in named}, rule=rule)
        vars(self).update(_others=tuple(sorted(sizes.items())), latency_table=latency_table)
        for name, (least, most) in self.limits.items():
            if least > most:
                raise BudgetError(f"min_{name}={least:,} is above {name}={most:,}")
        if len(self.limits) > MAX_COSTS:
            raise BudgetError(f"a budget limits at most {MAX_COSTS} costs, not {list(self.limits)}")

    @cached_property
    def limits(self) -> Mapping[str, tuple[int, int]]:
        """The least and the most of each cost that is limited. An open end is 0 or 2**61."""
        sizes = {key: size for key, size in self.to_dict().items() if key != "rule"}
        names = (key.removeprefix("min_") for key in sizes)
        return {name: (sizes.get(f"min_{name}", 0), sizes.get(name, MAX_SIZE)) for name in names}

    @cached_property
    def costs(self) -> tuple[Cost, ...]:
        """What counts each of `limits`: its name, or the latency's table."""
        return tuple(map(self._cost, self.limits))

    def count(
        self, family: Layout[Any], subnets: Subnet | Sequence[Subnet], name: str
    ) -> NDArray[np.int64]:
        """The cost `name` of the family's `subnets`. The table's latency is in microseconds."""
        return count(family, subnets, self._cost(name))

    def _cost(self, name: str) -> Cost:
        return self.latency_table or name if name == LATENCY else name

    def allows(self, family: Layout[Any], subnets: Subnet | Sequence[Subnet]) -> NDArray[np.bool_]:
        """Whether each of the family's `subnets` meets every limit. One subnet gives one bool."""
        fits = np.ones(() if isinstance(subnets, Subnet) else len(subnets), dtype=np.bool_)
        for name, (least, most) in self.limits.items():
            sizes = self.count(family, subnets, name)
            fits &= (least <= sizes) & (sizes <= most)
        return fits[()]

    def to_dict(self) -> dict[str, Any]:
        """The arguments that differ from their defaults, but for `latency_table`."""
        sizes = {"params": self.params, "macs": self.macs, "min_params": self.min_params}
        given = sizes | dict(self._others) | {"rule": self.rule}
        return {name: value for name, value in given.items() if value not in (None, "center")}

    def identity(self) -> dict[str, Any]:
        """`to_dict`, with the digest of any table: all that decides which subnets fit."""
        table = self.latency_table
        return self.to_dict() | ({"latency_table": table.digest} if table else {})

    def __repr__(self) -> str:
        given = self.to_dict()
        if self.latency_table:
            given |= {k: time_text(v) for k, v in given.items() if k.endswith(LATENCY)}
        fields = (
            f"{name}={value:_}" if isinstance(value, int) else f"{name}={value!r}"
            for name, value in given.items()
        )
        return f"Budget({', '.join(fields)})"


def checked_budget(budget: Budget | None) -> Budget:
    if budget is not None and not isinstance(budget, Budget):
        raise BudgetError(f"expected a Budget, such as Budget(params=30e6), not {shown(budget)}")
    return budget or Budget()
