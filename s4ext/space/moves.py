"""The best neighbour of a space, which `csrc/space/best_move.h` finds without listing them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from s4ext import _space
from s4ext.errors import S4Error
from s4ext.space.budget import Budget
from s4ext.space.choices import Choices, Direction, SpaceT, stepped
from s4ext.space.costs import check_costs, shape_of, slots_of
from s4ext.space.encoding import Encoding
from s4ext.space.enumerator import within_table_limit
from s4ext.space.steps import outline_of

_Shifts = list[tuple[int, int]]
"""The positions of some axes, each with its step of -1 or 1."""


def best_moves(
    space: Choices,
    gradients: Iterable[Collection[float]],
    budget: Budget,
    accept: Callable[[Any], object],
) -> list[Direction | None]:
    """One for each gradient, which has a gain for each axis."""
    check_costs(space.family, budget.costs)
    gains = np.array([np.array(list(own), float) / (math.hypot(*own) or 1) for own in gradients])
    limits = [(0, most) for _, most in budget.limits.values()]

    @cache
    def is_allowed(*direction: int) -> bool:
        moved = shifted(space, direction)
        return bool(moved and moved.is_legal(budget) and accept(moved))

    groups = list(_move_groups(space, budget))
    try:
        with within_table_limit(budget):
            found = _space.best_moves(groups, gains, limits, lambda move: is_allowed(*move))
    except _space.TooManyRefusals:
        raise S4Error(
            f"the best {_space.MAX_REFUSALS:,} moves were all refused: set the space's limits"
        ) from None
    return [None if move is None else tuple(move) for move in found]


def _move_groups(
    space: Choices, budget: Budget
) -> Iterator[tuple[Any, _Shifts, list[list[_Shifts]]]]:
    """For each move of the outer axes: the rule's subnet after any moves of the other axes."""
    steps, outer = space.steps, _outer_axes(space._encoding)
    moves = {axis: [0, *(m for m in (-1, 1) if shifted(space, {axis: m}))] for axis in steps}
    inner, position = moves | {axis: [0] for axis in outer}, {k: i for i, k in enumerate(steps)}

    def shifts(axes: list[str], own: Iterable[int]) -> _Shifts:
        return [(position[axis], move) for axis, move in zip(axes, own, strict=True) if move]

    for shared in product(*(moves[axis] for axis in outer)):
        if not (moved := shifted(space, dict(zip(outer, shared, strict=True)))):
            continue
        encoding, anchors = moved._encoding, moved._anchors(budget.rule)
        values = {k: tuple(stepped(anchors[k], m, steps[k]) for m in inner[k]) for k in steps}
        slots = list(_slots(encoding, values))
        network = (anchors[encoding.genes[gene].axis] for gene in encoding.network)
        outline = outline_of(space.family, *network)
        shape, order = shape_of(outline, tuple(slot for _, slot in slots), budget.costs)
        options = [
            [shifts(axes, own) for own in product(*(inner[axis] for axis in axes))]
            for axes, _ in (slots[i] for i in order)
        ]
        yield shape, shifts(outer, shared), options


def _outer_axes(encoding: Encoding) -> list[str]:
    """Those whose move changes what the others cost: the network's, and any that stages share."""
    genes = [encoding.genes[gene] for gene in encoding.network]
    if encoding.per_block:
        genes += [encoding.genes[gene] for group in encoding.tied.values() for gene in group]
    return list(dict.fromkeys(gene.axis for gene in genes if gene.axis == gene.dimension))


def _slots(encoding: Encoding, values: Mapping[str, Any]) -> Iterator[tuple[list[str], Any]]:
    """Each slot, after the axes that it decides. All blocks of an axis take one of its `values`."""
    genes, tied = encoding.genes, {gene for group in encoding.tied.values() for gene in group}
    for axis, own in encoding.axes.items():
        if places := tuple(p for gene in own if gene not in tied for p in genes[gene].places):
            yield [axis], (genes[own.start].dimension, places, values[axis])
    by_gene = slots_of(encoding, [values[gene.axis] for gene in genes])
    for first, group in encoding.tied.items():
        yield [genes[gene].axis for gene in group], by_gene[first]


def shifted(space: SpaceT, direction: Direction | Mapping[str, int]) -> SpaceT | None:
    """None if the family cannot build it, or it passes the space's limits."""
    try:
        return space.shifted(direction)
    except S4Error:
        return None
