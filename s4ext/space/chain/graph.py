"""A chained layout as a graph with a layer for each slot. A subnet is a path through it.

A node is the state that earlier choices left, such as the tokens that remain. It has an edge for
each option of the slot, and costs add up over a path's edges.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from s4ext.errors import S4Error
from s4ext.space.steps import Outline
from s4ext.space.values import Number

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Limits = Sequence[tuple[int, int]]
"""The least and the most of each cost."""
Slots = Sequence[tuple[str, tuple[int, ...], tuple[Number, ...]]]

_MAX_EDGES = 1_000_000


class Edge(NamedTuple):
    steps: tuple[Any, ...]
    target: int


def running_order(outline: Outline[Any], slots: Slots) -> list[int]:
    return sorted(range(len(slots)), key=lambda k: _items(outline, slots[k])[0])


def _items(outline: Outline[Any], slot: Any) -> list[int]:
    """The decisions that read a slot. One that this layout lacks lies past its end."""
    name, places, _ = slot
    found = [index for place in places for index in outline.places[name].get(place, ())]
    return sorted(found) or [len(outline.items)]


def edges_of(outline: Outline[Any], slots: Slots) -> Iterator[list[list[Edge]]]:
    """For each of `slots`, which are in running order: its edges by node and option.

    Where blocks share a slot, its value is part of the state up to the last of them.
    """
    items = [_items(outline, slot) for slot in slots]
    owners = {index: k for k, own in enumerate(items) for index in own}
    ends = [*(own[0] for own in items[1:]), len(outline.items)]
    nodes: dict[tuple[Hashable, tuple[tuple[int, Number], ...]], int] = {(None, ()): 0}
    total = 0
    for k, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if (total := total + len(nodes) * len(slots[k][2])) > _MAX_EDGES:
            raise S4Error(
                f"this space has over {_MAX_EDGES:,} different steps, since earlier choices change "
                "later ones: use fewer choices, or evenly spaced ones"
            )
        sources, nodes, layer = nodes, {}, list[list[Edge]]()
        for before, held in sources:
            layer.append([])
            for value in slots[k][2]:
                values: dict[Any, Number] = dict(held) | {k: value}
                steps, state = list[Any](), before
                for index in range(start, end):
                    own, state = outline.follow(index, state, values.get(owners.get(index)))
                    steps += own
                kept = tuple(pair for pair in values.items() if items[pair[0]][-1] >= end)
                node = (state, kept) if k + 1 < len(slots) else (None, ())
                layer[-1].append(Edge(tuple(steps), nodes.setdefault(node, len(nodes))))
        yield layer


class Layer(NamedTuple):
    targets: Integers
    """[nodes, options]: nodes of the next layer. All paths start and end at a node 0."""
    sizes: Integers
    """[nodes, options, costs]"""


def extremes(layers: Sequence[Layer], reduce: Any) -> list[Integers]:
    """For each layer and the end, [nodes, costs]: the least or the most that the rest adds."""
    rest = [np.zeros((1, layers[0].sizes.shape[2]), np.int64)]
    for targets, sizes in reversed(layers):
        rest.append(reduce(sizes + rest[-1][targets], axis=1))
    return rest[::-1]


@dataclass(frozen=True, eq=False)
class Limited:
    """A graph under limits, in the form that the solvers read.

    An edge's size is what it adds to the least total that was still possible, in the largest unit
    that divides all. So no running total above `high` can fit. Costs that all paths meet are gone.
    """

    layers: list[Layer]
    low: Integers
    high: Integers

    @classmethod
    def of(cls, layers: Sequence[Layer], limits: Limits) -> Limited | None:
        """None if some cost alone shows that no path fits."""
        least, most = extremes(layers, np.min), extremes(layers, np.max)[0][0]
        low, high = np.array(limits, np.int64).reshape(-1, 2).T
        binds = (low > least[0][0]) | (high < most)
        low, high = (np.maximum(low - least[0][0], 0), np.minimum(high, most) - least[0][0])
        excess = [
            (sizes + after[targets] - before[:, None])[..., binds]
            for (targets, sizes), before, after in zip(layers, least, least[1:], strict=False)
        ]
        unit = np.maximum(np.gcd.reduce([np.gcd.reduce(own, axis=(0, 1)) for own in excess]), 1)
        low, high = -(-low[binds] // unit), high[binds] // unit
        if (low > high).any():
            return None
        # Nodes with the same future become one, as all do where only parameters count.
        merged, renamed = [], np.zeros(1, np.int64)
        for layer, sizes in zip(reversed(layers), reversed(excess), strict=True):
            targets = renamed[layer.targets]
            numbers: dict[bytes, int] = {}
            keys = (a.tobytes() + b.tobytes() for a, b in zip(targets, sizes, strict=True))
            renamed = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
            kept = np.unique(renamed, return_index=True)[1]
            merged.append(Layer(targets[kept], sizes[kept] // unit))
        return cls(merged[::-1], low, high)

    @cached_property
    def most(self) -> list[Integers]:
        return extremes(self.layers, np.max)

    @cached_property
    def radices(self) -> list[int]:
        return [layer.targets.shape[1] for layer in self.layers]

    @property
    def paths(self) -> int:
        return math.prod(self.radices)

    def children(
        self, filled: int, nodes: Integers, totals: Integers
    ) -> tuple[Integers, Integers, Integers, Integers]:
        """The parent, option, node and totals of each next step that no single cost rules out."""
        targets, sizes = self.layers[filled]
        nodes, totals = targets[nodes], totals[:, None] + sizes[nodes]
        is_open = (totals <= self.high) & (totals + self.most[filled + 1][nodes] >= self.low)
        parents, options = np.nonzero(is_open.all(2))
        return parents, options, nodes[parents, options], totals[parents, options]

    def start(self) -> tuple[Integers, Integers]:
        """The node and the totals of the empty path."""
        return np.zeros(1, np.int64), np.zeros((1, len(self.low)), np.int64)
