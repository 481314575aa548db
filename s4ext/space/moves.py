"""The best neighbour of a space, found without listing its neighbours.

A move's cosine is its gain over the root of the number of axes that it shifts. That is greatest at
a corner of the hull of the points (axes shifted, gain), and each corner is a knapsack's answer:
the most gain, less a toll for each axis shifted, with which the rule's subnet still fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from s4ext import _space
from s4ext.errors import S4Error
from s4ext.space.budget import Budget
from s4ext.space.choices import Choices, Direction, SpaceT, stepped
from s4ext.space.costs import check_costs, shape_of
from s4ext.space.enumerator import within_table_limit
from s4ext.space.steps import outline_of

MAX_REFUSALS = 4096

# Gains are scaled to length 1, so those this close differ only by rounding.
_TIE = 1e-9


class _Move(NamedTuple):
    shifted: int
    gain: float
    direction: Direction | None

    @property
    def cosine(self) -> float:
        return self.gain / math.sqrt(max(self.shifted, 1))


def best_move(
    space: Choices, gains: Mapping[str, float], budget: Budget, accept: Callable[[Any], object]
) -> Direction | None:
    check_costs(space.family, budget.costs)
    length = math.hypot(*gains.values()) or 1
    gain = {axis: gains.get(axis, 0) / length for axis in space.axes}
    knapsacks = list(_knapsacks(space, budget))
    limits = [(0, most) for _, most in budget.limits.values()]

    @cache
    def is_allowed(direction: Direction) -> bool:
        moved = shifted(space, direction)
        return bool(moved and moved.is_legal(budget) and accept(moved))

    def corner(toll: float) -> _Move:
        """The allowed move with the most gain after tolls. Staying put gains 0."""

        def loss(axis: str, move: int) -> float:
            return toll * abs(move) - gain[axis] * move

        for count in (1, 16, 256, MAX_REFUSALS):
            ranked = []
            for network, shape, options in knapsacks:
                fixed = sum(loss(axis, move) for axis, move in network.items())
                losses = [[loss(axis, move) for move in own] for axis, own in options.items()]
                with within_table_limit(budget):
                    picks = shape.cheapest(losses, limits, count)
                ranked += [(fixed + own, network, options, pick) for own, pick in picks]
            ranked.sort(key=lambda entry: entry[0])
            for total, network, options, pick in ranked[:count]:
                if total > -_TIE:
                    return _Move(0, 0, None)
                moves = network | {k: options[k][i] for k, i in zip(options, pick, strict=True)}
                if is_allowed(direction := tuple(moves[axis] for axis in gain)):
                    gained = math.fsum(gain[axis] * move for axis, move in moves.items())
                    return _Move(sum(map(abs, direction)), gained, direction)
            if len(ranked) < count:
                return _Move(0, 0, None)
        raise S4Error(f"the best {MAX_REFUSALS:,} moves were all refused: set the space's limits")

    best = corner(0)
    edges = [(_Move(0, 0, None), best)]
    while edges:
        left, right = edges.pop()
        most = right.gain / math.sqrt(left.shifted + 1)
        if right.shifted - left.shifted < 2 or most <= best.cosine:
            continue
        toll = (right.gain - left.gain) / (right.shifted - left.shifted)
        found = corner(toll)
        if found.gain - left.gain > toll * (found.shifted - left.shifted) + _TIE:
            best = max(best, found, key=lambda move: move.cosine)
            edges += [(left, found), (found, right)]
    return best.direction


def _knapsacks(
    space: Choices, budget: Budget
) -> Iterator[tuple[dict[str, int], _space.Shape, dict[str, list[int]]]]:
    """For each move of the network's axes: the rule's subnet after any moves of the other axes."""
    encoding, steps, anchors = space._encoding, space.steps, space._anchors(budget.rule)
    moves = {axis: [0, *(m for m in (-1, 1) if shifted(space, {axis: m}))] for axis in steps}
    network = [encoding.genes[gene].axis for gene in encoding.network]
    axes = [axis for axis in steps if axis not in network]
    for own in product(*(moves[axis] for axis in network)):
        if not (moved := shifted(space, direction := dict(zip(network, own, strict=True)))):
            continue
        slots = []
        for axis in axes:
            genes = [gene for gene in moved._encoding.genes if gene.axis == axis]
            values = tuple(stepped(anchors[axis], move, steps[axis]) for move in moves[axis])
            slots.append((genes[0].dimension, tuple(p for g in genes for p in g.places), values))
        outline = outline_of(space.family, *map(moved._anchors(budget.rule).get, network))
        shape, order = shape_of(outline, tuple(slots), budget.costs)
        yield direction, shape, {axes[i]: moves[axes[i]] for i in order}


def shifted(space: SpaceT, direction: Direction | Mapping[str, int]) -> SpaceT | None:
    """None if the family cannot build it, or it passes the space's limits."""
    try:
        return space.shifted(direction)
    except S4Error:
        return None
