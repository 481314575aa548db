"""One architecture."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from os import PathLike
from typing import Any

from s4ext.errors import S4Error
from s4ext.space.values import (
    MAX_BLOCKS,
    MAX_VALUE,
    Number,
    checked_choice,
    checked_choices,
    is_collection,
    shown,
)

BLOCK_DIMENSIONS = ("num_heads", "mlp_ratio")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Subnet:
    """A width, a depth, and each block's heads and MLP ratio, in running order.

    One value stands for every block, and equals the same value given for each. A family with fixed
    stages has more blocks than `depth`; one value covers those too. `num_heads` is None in a
    family that does not choose it.
    """

    embed_dim: int
    depth: int
    num_heads: tuple[int, ...] | None
    mlp_ratio: tuple[float, ...]

    def __init__(
        self,
        embed_dim: int,
        depth: int,
        num_heads: int | Iterable[int] | None = None,
        mlp_ratio: float | Fraction | Iterable[float | Fraction] | None = None,
    ) -> None:
        if mlp_ratio is None:
            raise S4Error("a subnet needs mlp_ratio: one value, or one for each block")
        width = checked_choice("embed_dim", embed_dim)
        depth = int(checked_choice("depth", depth))
        given = {"num_heads": num_heads, "mlp_ratio": mlp_ratio}
        values = {k: checked_choices(k, v, MAX_BLOCKS) for k, v in given.items() if v is not None}
        lengths = {name: len(values[name]) for name in values if is_collection(given[name])}
        blocks = max([depth, *lengths.values()])
        for name, length in lengths.items():
            if length != blocks:
                raise S4Error(
                    f"{name}={shown(values[name])} has {length} values for {blocks} blocks "
                    f"(depth={depth}): give one value, or one for each block"
                )
        per_block = {name: v if name in lengths else v * blocks for name, v in values.items()}
        vars(self).update({"embed_dim": width, "depth": depth, "num_heads": None, **per_block})

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, with a list for each per-block dimension."""
        heads = {} if self.num_heads is None else {"num_heads": list(self.num_heads)}
        whole = {"embed_dim": self.embed_dim, "depth": self.depth}
        return {**whole, **heads, "mlp_ratio": list(self.mlp_ratio)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Subnet:
        """From the form of `to_dict`, or from one of AutoFormer's."""
        if isinstance(values, Mapping) and values.keys() & {"layer_num", "RETRAIN", "DEPTH"}:
            return cls.from_autoformer(values)
        if not isinstance(values, Mapping) or not (
            {"embed_dim", "depth"} <= values.keys() <= MAX_VALUE.keys()
        ):
            keys = list(values) if isinstance(values, Mapping) else values
            raise S4Error(
                "a subnet is a mapping of embed_dim, depth, mlp_ratio and perhaps num_heads, "
                f"not {shown(keys)}"
            )
        return cls(**values)

    @staticmethod
    def from_autoformer(source: str | PathLike[str] | Mapping[str, Any]) -> Subnet:
        """From a YAML file with a `RETRAIN` block, that block, or a config dict (`layer_num`)."""
        from s4ext.pretrained.autoformer import read_subnet

        return read_subnet(source)

    def _key(self) -> tuple[Any, ...]:
        return self.embed_dim, self.depth, _collapsed(self.num_heads), _collapsed(self.mlp_ratio)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Subnet) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        fields = zip(MAX_VALUE, self._key(), strict=True)
        return f"Subnet({', '.join(f'{k}={v}' for k, v in fields if v is not None)})"


def unchecked_subnet(values: Mapping[str, Any]) -> Subnet:
    """A subnet of values that a space has checked, with a tuple for each block dimension."""
    subnet = object.__new__(Subnet)
    vars(subnet).update({"num_heads": None, **values})
    return subnet


def _collapsed(values: tuple[Number, ...] | None) -> Number | tuple[Number, ...] | None:
    return values[0] if values and values.count(values[0]) == len(values) else values
