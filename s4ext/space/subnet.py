"""One architecture."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from os import PathLike
from typing import Any

from s4ext.errors import S4Error
from s4ext.space.autoformer import read_subnet
from s4ext.space.dimension import BLOCK_COUNT, STANDARD, Dimension
from s4ext.space.values import MAX_BLOCKS, is_collection, shown

REPEATED = frozenset(name for name, dimension in STANDARD.items() if dimension.scope == "block")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Subnet:
    """One architecture: a value for each dimension of a family, read as `subnet.NAME`.

    A dimension of blocks or stages takes a list, in running order, or one value for all of them.
    The two forms are equal. A standard dimension that the subnet lacks reads as None.

    Args:
        *standard: The values of `embed_dim`, `depth`, `num_heads` and `mlp_ratio`, in that order.
        **values: The values of any dimensions.

    Raises:
        S4Error: If a value is not a number in range. Whether names and lengths suit a family is
            checked when the two meet.

    Example:
        >>> Subnet(embed_dim=48, depth=2, num_heads=[1, 3], mlp_ratio=2).mlp_ratio
        (2, 2)
    """

    def __init__(self, /, *standard: Any, **values: Any) -> None:
        given = dict(zip(STANDARD, standard, strict=False))
        if len(given) < len(standard) or given.keys() & values.keys():
            raise S4Error(f"a subnet has one value for each dimension, not {standard} and {values}")
        given |= values
        own: dict[str, Any] = {}
        for name in STANDARD | given:
            if given.get(name) is not None:
                numbers = _any_familys(name).checked_each(given[name], MAX_BLOCKS)
                own[name] = numbers if is_collection(given[name]) else numbers[0]
        if isinstance(depth := own.get(BLOCK_COUNT), int):
            lists = {name for name in REPEATED if isinstance(own.get(name), tuple)}
            blocks = max([depth, *(len(own[name]) for name in lists)])
            own |= {name: (own[name],) * blocks for name in own.keys() & REPEATED - lists}
        vars(self).update(own)

    def __getattr__(self, name: str) -> Any:
        if name in STANDARD:
            return None
        raise AttributeError(f"this subnet has {', '.join(vars(self))}, and no {name}")

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: a number or a list for each dimension."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Subnet:
        """`values` has the form of `to_dict`, or one of AutoFormer's."""
        if isinstance(values, Mapping) and values.keys() & {"layer_num", "RETRAIN", "DEPTH"}:
            return cls.from_autoformer(values)
        if not (isinstance(values, Mapping) and values and all(type(k) is str for k in values)):
            raise S4Error(f"a subnet is a mapping of dimensions to values, not {shown(values)}")
        return cls(**values)

    @staticmethod
    def from_autoformer(source: str | PathLike[str] | Mapping[str, Any]) -> Subnet:
        """`source` is a YAML file with a `RETRAIN` block, that block, or a config dict."""
        return read_subnet(source, Subnet)

    def _collapsed(self) -> dict[str, Any]:
        return {
            name: v[0] if isinstance(v, tuple) and v and v.count(v[0]) == len(v) else v
            for name, v in vars(self).items()
        }

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Subnet):
            return NotImplemented
        return self._collapsed() == other._collapsed()

    def __hash__(self) -> int:
        # Without the names, whose hashes differ from process to process.
        return hash(tuple(value for _, value in sorted(self._collapsed().items())))

    def __repr__(self) -> str:
        return f"Subnet({', '.join(f'{k}={v}' for k, v in self._collapsed().items())})"


def unchecked_subnet(values: Mapping[str, Any]) -> Subnet:
    """A subnet of values that a space has checked, with a tuple for each block or stage one."""
    subnet = object.__new__(Subnet)
    vars(subnet).update(values)
    return subnet


@lru_cache(maxsize=256)
def _any_familys(name: str) -> Dimension:
    """Allows all that some family could mean by this name."""
    if name not in STANDARD:
        return Dimension(name, ratio=True, least=0, most=1 << 53)
    return replace(STANDARD[name], least=0) if name in REPEATED else STANDARD[name]
