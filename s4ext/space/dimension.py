"""What a family lets its subnets choose."""

from __future__ import annotations

import keyword
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from itertools import islice
from numbers import Real
from typing import Any

from s4ext.errors import S4Error
from s4ext.space.values import MAX_DENOMINATOR, Number, exact, is_collection, plain, shown

SCOPES = ("network", "stage", "block")

# The other arguments of a space, and the methods of a subnet.
_RESERVED = ("self", "family", "steps", "per_block", "limits", "to_dict", "from_dict")


@dataclass(frozen=True)
class Dimension:
    """One thing that the subnets of a family choose, such as a width or a kernel size.

    Args:
        name: The keyword of `Subnet` and `SearchSpace`, and the key in a config.
        scope: A subnet has one value for the "network", for each "stage" or for each "block".
        ratio: Whether values may be fractions. Otherwise they are whole numbers.
        least: The smallest value. By default values are above 0, and `least=0` allows 0.
        most: The largest value. By default it is 1,024 for a ratio, and otherwise 2**20.
        shrinks: Larger values make a subnet cheaper, so a space's `largest` takes the least.

    Raises:
        S4Error: If the name cannot be a keyword argument, or the scope or range is wrong.

    Example:
        >>> dimensions = ("embed_dim", "depth", Dimension("kernel", "stage", most=9))
    """

    name: str
    scope: str = "block"
    _: KW_ONLY
    ratio: bool = False
    least: float | None = None
    most: float | None = None
    shrinks: bool = False

    def __post_init__(self) -> None:
        name = self.name
        is_name = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
        if not is_name or name.startswith("_") or name in _RESERVED:
            raise S4Error(f"a dimension cannot be called {shown(name)}")
        if self.scope not in SCOPES:
            raise S4Error(f"a scope is one of {', '.join(SCOPES)}, not {shown(self.scope)}")
        if not 0 <= (self.least or 0) <= self._most:
            raise S4Error(f"{name} needs 0 <= least <= most, not {self.least} and {self._most}")

    @property
    def _most(self) -> float:
        return (1024 if self.ratio else 1 << 20) if self.most is None else self.most

    def allows(self, value: Any) -> bool:
        """Whether the number `value` lies in this dimension's range."""
        is_enough = value > 0 if self.least is None else value >= self.least
        return bool(is_enough and value <= self._most)

    def checked(self, value: Any, label: str | None = None) -> Number:
        """`value` as an int or a float. Raises `S4Error`, naming `label`, unless it is allowed."""
        if type(value) is int and self.allows(value):
            return value
        label = label or self.name
        if isinstance(value, bool) or not isinstance(value, Real):
            raise S4Error(f"{label} must be a number, not {shown(value)}")
        if not self.allows(value):
            least = "above 0" if self.least is None else f"at least {self.least}"
            raise S4Error(f"{label} must be {least} and at most {self._most}, not {shown(value)}")
        # By way of its digits, so that a float32 0.1 is also one tenth.
        number = plain(exact(float(value if isinstance(value, float | Fraction) else str(value))))
        if number == 0 and value != 0:
            raise S4Error(f"{label} must be at least {1 / MAX_DENOMINATOR}, not {shown(value)}")
        if not self.ratio and not isinstance(number, int):
            raise S4Error(f"{label} must be a whole number, not {shown(value)}")
        return number

    def checked_each(self, values: Any, limit: int) -> tuple[Number, ...]:
        """`values` is one number, or up to `limit` of them, whose order is kept."""
        return tuple(map(self.checked, listed(self.name, values, limit)))


def listed(name: str, values: Any, limit: int) -> list[Any]:
    items = list(islice(values, limit + 1)) if is_collection(values) else [values]
    if not 1 <= len(items) <= limit:
        raise S4Error(f"{name} takes 1 to {limit} values, not {shown(values)}")
    return items


STANDARD = {
    dimension.name: dimension
    for dimension in (
        Dimension("embed_dim", "network"),
        Dimension("depth", "network", most=256),
        Dimension("num_heads", most=4096),
        Dimension("mlp_ratio", ratio=True),
        Dimension("mlp_channels"),
    )
}
"""The dimensions that a family can give by name alone, in the order of `Subnet`'s arguments."""

BLOCK_COUNT = STANDARD["depth"].name
"""A `Subnet` knows no family, so it repeats one value of a standard dimension this many times."""
