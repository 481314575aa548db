"""How the subnets of a space are stored as rows of small integers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext._space import MAX_CHOICES
from s4ext.errors import S4Error
from s4ext.space.layout import Layout
from s4ext.space.steps import Outline, outline_of, resolved
from s4ext.space.subnet import Subnet, unchecked_subnet
from s4ext.space.values import Number

Genes = NDArray[np.uint8]
"""[subnets, genes]. A gene is the index of a choice."""


@dataclass(frozen=True)
class Gene:
    dimension: str
    axis: str
    choices: tuple[Number, ...]
    places: tuple[int, ...]
    """The blocks or stages that take its value. A network dimension has none."""


@dataclass(frozen=True)
class Encoding:
    """A row has a gene for each network dimension, then one for each block or stage of the others.

    The network's genes select a shape. A block has the same gene in every shape, so a change of
    depth keeps the shared blocks. With `per_block=False`, one gene serves all blocks.
    """

    family: Layout[Any]
    choices: tuple[tuple[Any, ...], ...]
    """For each dimension: ascending numbers, or a tuple of those for each block or stage."""
    per_block: bool

    @cached_property
    def genes(self) -> tuple[Gene, ...]:
        declared = self.family.declared
        choices = dict(zip(declared, self.choices, strict=True))
        genes = [
            Gene(k, k, own, ()) for k, own in choices.items() if declared[k].scope == "network"
        ]
        largest = outline_of(self.family, *(gene.choices[-1] for gene in genes))
        for name, places in largest.places.items():
            own, scope = choices[name], declared[name].scope
            if not isinstance(own[0], tuple):
                groups = [(place,) for place in places] if self.per_block else [tuple(places)]
                genes += [Gene(name, name, own, group) for group in groups]
            elif not self.per_block:
                raise S4Error(f"{name} has choices for each {scope}, so per_block must be True")
            elif len(own) != len(places):
                raise S4Error(
                    f"{name} has {len(own)} lists of choices, but the largest subnet has "
                    f"{len(places)} {scope}s: give one list, or one for each {scope}"
                )
            else:
                genes += [Gene(name, f"{name}.{i}", own[i], (p,)) for i, p in enumerate(places)]
        return tuple(genes)

    @cached_property
    def network(self) -> list[int]:
        """The genes that select the shape."""
        return [index for index, gene in enumerate(self.genes) if not gene.places]

    @cached_property
    def radices(self) -> list[int]:
        """How many choices each gene has."""
        return [len(gene.choices) for gene in self.genes]

    @cached_property
    def tied(self) -> dict[int, tuple[int, ...]]:
        """The genes that a `StageDecision` reads together, by the first of each group."""
        gene_of = {(g.dimension, place): i for i, g in enumerate(self.genes) for place in g.places}
        largest = outline_of(self.family, *(self.genes[k].choices[-1] for k in self.network))
        groups: list[set[int]] = []
        for item in largest.stages.values():
            own = {gene_of[name, item.stage] for name in item.dimensions}
            joined = own.union(*(group for group in groups if group & own))
            groups = [*(group for group in groups if not group & own), joined]
        for group in groups:
            if (count := math.prod(self.radices[gene] for gene in group)) > MAX_CHOICES:
                axes = ", ".join(self.genes[gene].axis for gene in sorted(group))
                raise S4Error(
                    f"the choices of {axes} make {count:,} combinations in one stage, and the most "
                    f"is {MAX_CHOICES}: use fewer choices"
                )
        return {min(group): tuple(sorted(group)) for group in groups}

    @cached_property
    def packed_radices(self) -> list[int]:
        """In the enumerator's rows, the first of tied genes counts through all combinations."""
        radices = np.array(self.radices)
        for first, group in self.tied.items():
            radices[first], radices[list(group[1:])] = radices[list(group)].prod(), 1
        return list(map(int, radices))

    def packed(self, genes: Genes) -> Genes:
        rows = genes.copy() if self.tied else genes
        for first, group in self.tied.items():
            radices = [self.radices[gene] for gene in group]
            rows[:, first] = np.ravel_multi_index(tuple(genes[:, list(group)].T), radices)
            rows[:, list(group[1:])] = 0
        return rows

    def unpacked(self, rows: Genes) -> Genes:
        genes = rows.copy() if self.tied else rows
        for first, group in self.tied.items():
            radices = [self.radices[gene] for gene in group]
            genes[:, list(group)] = np.transpose(np.unravel_index(rows[:, first], radices))
        return genes

    @cached_property
    def axes(self) -> dict[str, range]:
        """Each axis's genes, in the order of the family's dimensions."""
        names = list(self.family.declared)
        axes: dict[str, range] = {}
        for index, gene in sorted(enumerate(self.genes), key=lambda g: names.index(g[1].dimension)):
            axes[gene.axis] = range(
                axes[gene.axis].start if gene.axis in axes else index, index + 1
            )
        return axes

    @property
    def columns(self) -> tuple[range, ...]:
        return tuple(self.axes.values())

    @cached_property
    def shapes(self) -> dict[tuple[int, ...], tuple[Outline[Any], dict[str, list[int]]]]:
        """By the network's genes: the layout, and the gene of each of its blocks and stages."""
        gene_of = {(g.dimension, place): i for i, g in enumerate(self.genes) for place in g.places}
        shapes = {}
        for start in product(*(range(self.radices[k]) for k in self.network)):
            values = [gene.choices[i] for gene, i in zip(self.genes, start, strict=False)]
            outline = outline_of(self.family, *values)
            try:
                reads = {k: [gene_of[k, place] for place in v] for k, v in outline.places.items()}
            except KeyError as error:
                raise S4Error(
                    f"the layout of {self.family!r} at {values} decides {error}, which its largest "
                    "layout does not"
                ) from None
            shapes[start] = outline, reads
        return shapes

    @cached_property
    def _used(self) -> NDArray[np.bool_]:
        used = np.zeros((*self.radices[: len(self.network)], len(self.genes)), dtype=np.bool_)
        for start, (_, reads) in self.shapes.items():
            used[start][self.network + [gene for own in reads.values() for gene in own]] = True
        return used

    def used(self, genes: Genes) -> NDArray[np.bool_]:
        """Which genes each row's subnet reads."""
        return np.broadcast_to(self._used[tuple(genes[:, self.network].T)], genes.shape)

    def canonical(self, genes: Genes) -> Genes:
        """With unused genes set to 0, so that equal subnets have equal rows."""
        return genes * self.used(genes)

    def centered(self, subnet: Subnet) -> Genes:
        """A subnet's row, with the blocks that it lacks at their center."""
        row = self.encode(subnet)
        centers = (np.array(self.radices) - 1) // 2
        return np.where(self.used(row[None])[0], row, centers.astype(np.uint8))

    def random(self, count: int, rng: np.random.Generator) -> Genes:
        """Uniform draws, for the unused genes too."""
        return rng.integers(self.radices, size=(count, len(self.radices))).astype(np.uint8)

    def decode(self, row: list[int]) -> Subnet:
        picked = [gene.choices[i] for gene, i in zip(self.genes, row, strict=True)]
        _, reads = self.shapes[tuple(row[: len(self.network)])]
        values = {
            name: tuple([picked[k] for k in reads[name]])
            if name in reads
            else picked[self.axes[name].start]
            for name in self.family.declared
        }
        return unchecked_subnet(values)

    def encode(self, subnet: Subnet) -> Genes:
        """The canonical row of a subnet. Raises `S4Error` if it lies outside the space."""
        row: dict[int, int] = {}

        def put(index: int, value: Number) -> None:
            gene = self.genes[index]
            if value not in gene.choices:
                raise S4Error(f"{gene.axis} {value} is none of the choices {list(gene.choices)}")
            if row.setdefault(index, gene.choices.index(value)) != gene.choices.index(value):
                raise S4Error(f"in this space all blocks share one {gene.axis}")

        values = resolved(self.family, subnet)[1]
        for index in self.network:
            put(index, values[self.genes[index].dimension])
        for name, indices in self.shapes[tuple(row.values())][1].items():
            for index, value in zip(indices, values[name], strict=True):
                put(index, value)
        return np.array([row.get(index, 0) for index in range(len(self.genes))], dtype=np.uint8)
