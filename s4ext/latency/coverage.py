"""The steps that a table must cover for a space, and subnets that stand for it."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from s4ext.errors import S4Error
from s4ext.latency.kinds import anonymous
from s4ext.space import SearchSpace, Subnet, Subnets
from s4ext.space.choices import stepped
from s4ext.space.values import checked_integer, shown
from s4ext.steps.step import Step

_DRAWS = 256


def widened(space: SearchSpace, moves: int) -> SearchSpace:
    """With each choice that so many moves can reach."""
    if not isinstance(space, SearchSpace):
        raise S4Error(f"expected a SearchSpace, not {shown(space)}")
    moves = checked_integer("moves", moves, 0)
    for (axis, choices), step in zip(space.axes.items(), space.steps.values(), strict=True):
        for sign in (-1, 1) if step else ():
            with suppress(S4Error):
                for move in range(1, moves + 1):
                    reached = (stepped(value, sign * move, step) for value in choices)
                    space = space.replaced({axis: sorted({*space.axes[axis], *reached})})
    return space


def distinct_steps(space: SearchSpace) -> dict[Step, Subnet]:
    """One step for each `anonymous` one of the space, with a subnet that runs it.

    Where a step depends on the choices before it there can be millions. Those at the ends of each
    axis then bound the rest, and the steps of random subnets fill in between.
    """
    if any(outline.is_chained for outline, _ in space._encoding.shapes.values()):
        # A block's first choice may be 0, and its second is then the least that does any work.
        kept = {gene.axis: 2 if gene.places else 1 for gene in space._encoding.genes}
        ends = {axis: sorted({*own[: kept[axis]], own[-1]}) for axis, own in space.axes.items()}
        drawn = {step: each for each in varied(space) for step in space.family.steps(each)}
        steps = drawn | space.replaced(ends).distinct_steps()
    else:
        steps = space.distinct_steps()
    return dict({anonymous(step): (step, subnet) for step, subnet in steps.items()}.values())


def varied(space: SearchSpace) -> list[Subnet]:
    """Random subnets, each with some dimensions as in the largest. Uniform ones are all alike."""
    encoding, rng = space._encoding, np.random.default_rng(0)
    dimensions = [space.dimensions.index(gene.dimension) for gene in encoding.genes]
    is_whole = (rng.random((_DRAWS, len(space.dimensions))) < 1 / 3)[:, dimensions]
    genes = np.where(is_whole, encoding.centered(space.largest), encoding.random(_DRAWS, rng))
    return list(Subnets(encoding, genes))
