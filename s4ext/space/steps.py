"""Fills in a family's layout for one subnet."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Generic

from s4ext.errors import S4Error
from s4ext.space.layout import Decision, Layout, StepT
from s4ext.space.subnet import BLOCK_DIMENSIONS, Subnet
from s4ext.space.values import MAX_BLOCKS, Number, exact, shown


class Outline(Generic[StepT]):
    """A family's layout at one width and depth. It remembers the steps that it has made."""

    def __init__(self, family: Layout[StepT], embed_dim: int, depth: int) -> None:
        self.items = tuple(family.layout(embed_dim, depth))
        self.decisions = {i: d for i, d in enumerate(self.items) if isinstance(d, Decision)}
        self.blocks = tuple(dict.fromkeys(d.block for d in self.decisions.values()))
        made = sorted((d.dimension, d.block) for d in self.decisions.values())
        due = sorted((name, block) for name in family.dimensions[2:] for block in self.blocks)
        if made != due or not depth <= len(self.blocks) <= MAX_BLOCKS:
            raise S4Error(
                f"the layout of {family!r} at depth {depth} must have {depth} to {MAX_BLOCKS} "
                f"blocks, each with one decision for each of {family.dimensions[2:]}"
            )
        self._positions = {block: position for position, block in enumerate(self.blocks)}
        self._steps: dict[tuple[int, Number], StepT] = {}

    def step(self, place: int, value: Number) -> StepT:
        """What the decision at `items[place]` becomes."""
        step = self._steps.get((place, value))
        if step is None:
            step = self._steps[place, value] = self.decisions[place].step(exact(value))
        return step

    def filled(self, values: dict[str, tuple[Number, ...]]) -> tuple[StepT, ...]:
        steps: list[Any] = list(self.items)
        for place, decision in self.decisions.items():
            value = values[decision.dimension][self._positions[decision.block]]
            steps[place] = self.step(place, value)
        return tuple(steps)


@lru_cache(maxsize=1024)
def outline_of(family: Layout[Any], embed_dim: int, depth: int) -> Outline[Any]:
    return Outline(family, embed_dim, depth)


def steps_of(layout: Layout[StepT], subnet: Subnet) -> tuple[StepT, ...]:
    """The steps that `subnet` runs, in order. Raises `S4Error` if the family cannot build it."""
    if not isinstance(subnet, Subnet):
        raise S4Error(f"expected a Subnet, not {shown(subnet)}")
    values = {k: v for k in BLOCK_DIMENSIONS if (v := getattr(subnet, k)) is not None}
    distinct = tuple((name, frozenset(v)) for name, v in values.items())
    outline = _checked_outline(layout, subnet.embed_dim, subnet.depth, distinct)
    blocks = len(outline.blocks)
    for name, choices in distinct:
        length = len(values[name])
        if length == blocks:
            continue
        if length != subnet.depth or len(choices) > 1:
            raise S4Error(
                f"{name}={shown(values[name])} has {length} values, but this family has "
                f"{blocks} blocks at depth {subnet.depth}"
            )
        values[name] = values[name][:1] * blocks
    return outline.filled(values)


@lru_cache(maxsize=4096)
def _checked_outline(
    family: Layout[Any],
    embed_dim: int,
    depth: int,
    distinct: tuple[tuple[str, frozenset[Number]], ...],
) -> Outline[Any]:
    choices: dict[str, list[Number]] = {"embed_dim": [embed_dim], "depth": [depth]}
    choices.update((name, sorted(values)) for name, values in distinct)
    if choices.keys() != set(family.dimensions):
        raise S4Error(
            f"a subnet of {family!r} has {', '.join(family.dimensions)}, "
            f"but this one has {', '.join(choices)}"
        )
    family.check_choices({name: [exact(v) for v in values] for name, values in choices.items()})
    return outline_of(family, embed_dim, depth)
