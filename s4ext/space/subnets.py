"""Many subnets of one space, in one array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from s4ext.space.encoding import Encoding, Genes
from s4ext.space.subnet import Subnet


class Subnets(Sequence[Subnet]):
    """An immutable sequence that takes a few bytes a block. `SearchSpace.sample` makes one.

    An integer index gives a `Subnet`. A slice, an array of indices or a mask gives `Subnets`.
    """

    __slots__ = ("_encoding", "_genes")

    def __init__(self, encoding: Encoding, genes: Genes) -> None:
        self._encoding = encoding
        self._genes = genes

    def __len__(self) -> int:
        return len(self._genes)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Subnet: ...
    @overload
    def __getitem__(self, index: slice | list[int] | NDArray[Any]) -> Subnets: ...
    def __getitem__(self, index: Any) -> Subnet | Subnets:
        genes = self._genes[index, :]
        if genes.ndim == 1:
            return self._encoding.decode(genes.tolist())
        if genes.ndim != 2:
            raise IndexError(f"subnets take an index of one dimension, not {genes.ndim - 1}")
        return Subnets(self._encoding, genes)

    def __iter__(self) -> Iterator[Subnet]:
        return (self._encoding.decode(row.tolist()) for row in self._genes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Subnets):
            return NotImplemented
        if self._encoding == other._encoding:
            canonical = self._encoding.canonical
            return np.array_equal(canonical(self._genes), canonical(other._genes))
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash((len(self), *self[:8]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Subnets, (self._encoding, self._genes)

    def __repr__(self) -> str:
        shown = [repr(subnet) for subnet in self[:2]]
        rest = [f"and {len(self) - 2:,} more"] if len(self) > 2 else []
        return f"Subnets([{', '.join(shown + rest)}])"
