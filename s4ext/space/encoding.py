"""How the subnets of a space are stored as rows of small integers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext.space.layout import Layout
from s4ext.space.steps import outline_of
from s4ext.space.subnet import Subnet, unchecked_subnet
from s4ext.space.values import Number

Genes = NDArray[np.uint8]
"""[subnets, genes]. A gene is the index of a choice."""

WIDTH, DEPTH = 0, 1


@dataclass(frozen=True)
class Encoding:
    """A row holds the width, the depth, then for each other dimension a gene for each block.

    A block has the same gene at every depth, so changing the depth keeps the shared blocks. With
    `per_block=False`, one gene serves all blocks.
    """

    family: Layout[Any]
    choices: tuple[tuple[Number, ...], ...]
    """Ascending, in the order of the family's dimensions."""
    per_block: bool

    def blocks_at(self, depth: Number) -> tuple[int, ...]:
        return outline_of(self.family, self.choices[WIDTH][0], depth).blocks

    @cached_property
    def columns(self) -> tuple[range, ...]:
        """Each dimension's genes."""
        span = len(self.blocks_at(self.choices[DEPTH][-1])) if self.per_block else 1
        starts = range(2, 2 + span * (len(self.choices) - 2), span)
        return range(1), range(1, 2), *(range(start, start + span) for start in starts)

    @cached_property
    def offsets(self) -> tuple[list[int], ...]:
        """For each depth, where its blocks are among a dimension's genes."""
        deepest = self.blocks_at(self.choices[DEPTH][-1])
        offset = {block: i if self.per_block else 0 for i, block in enumerate(deepest)}
        return tuple([offset[b] for b in self.blocks_at(depth)] for depth in self.choices[DEPTH])

    @cached_property
    def radices(self) -> list[int]:
        """How many choices each gene has."""
        return [len(c) for c, genes in zip(self.choices, self.columns, strict=True) for _ in genes]

    @cached_property
    def used(self) -> NDArray[np.bool_]:
        """[depths, genes]: which genes a subnet of each depth reads."""
        used = np.zeros((len(self.offsets), len(self.radices)), dtype=np.bool_)
        used[:, :2] = True
        for row, offsets in zip(used, self.offsets, strict=True):
            for genes in self.columns[2:]:
                row[genes.start :][offsets] = True
        return used

    def canonical(self, genes: Genes) -> Genes:
        """With unused genes set to 0, so that equal subnets have equal rows."""
        return genes * self.used[genes[:, DEPTH]]

    def random(self, count: int, rng: np.random.Generator) -> Genes:
        """Uniform draws, for the unused genes too."""
        return rng.integers(self.radices, size=(count, len(self.radices))).astype(np.uint8)

    def decode(self, row: list[int]) -> Subnet:
        offsets = self.offsets[row[DEPTH]]
        values: list[Any] = [self.choices[WIDTH][row[WIDTH]], self.choices[DEPTH][row[DEPTH]]]
        for choices, genes in zip(self.choices[2:], self.columns[2:], strict=True):
            own = row[genes.start : genes.stop]
            values.append(tuple([choices[own[offset]] for offset in offsets]))
        return unchecked_subnet(dict(zip(self.family.dimensions, values, strict=True)))
