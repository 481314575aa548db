"""Fills in a family's layout for one subnet."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Generic

from s4ext.errors import S4Error
from s4ext.space.dimension import BLOCK_COUNT
from s4ext.space.layout import Decision, Layout, Link, StageDecision, StepT
from s4ext.space.subnet import REPEATED, Subnet
from s4ext.space.values import MAX_BLOCKS, Number, exact, shown

# A stage's moves, three for each dimension, are the options of one slot.
_MAX_TIED_DIMENSIONS = 5


class Outline(Generic[StepT]):
    """A family's layout for one value of each network dimension. It remembers the steps it made."""

    def __init__(self, family: Layout[StepT], network: tuple[Number, ...]) -> None:
        self.family = family
        declared = family.declared
        names = [name for name in declared if declared[name].scope == "network"]
        self.items = tuple(family.layout(**dict(zip(names, map(exact, network), strict=True))))
        self.places: dict[str, dict[int, list[int]]] = {k: {} for k in declared if k not in names}
        """For each other dimension, its blocks or stages in running order, with their decisions."""
        self.stages = {i: x for i, x in enumerate(self.items) if isinstance(x, StageDecision)}
        self.is_chained = any(isinstance(item, Link) for item in self.items)
        if self.is_chained and self.stages:
            raise S4Error(f"the layout of {family!r} cannot have both a Link and a StageDecision")
        blocks: dict[int, None] = {}
        for index, item in enumerate(self.items):
            if isinstance(item, StageDecision):
                self._place_stage(index, item)
            if not isinstance(item, Decision | Link) or item.dimension is None:
                continue
            if item.dimension not in self.places:
                raise S4Error(
                    f"the layout of {family!r} has a decision for {shown(item.dimension)}, which "
                    "is none of its dimensions of blocks or stages"
                )
            self.places[item.dimension].setdefault(item.block, []).append(index)
            if declared[item.dimension].scope == "block":
                blocks[item.block] = None
        self.blocks = tuple(blocks)
        for name, places in self.places.items():
            if not 1 <= len(places) <= MAX_BLOCKS:
                raise S4Error(
                    f"the layout of {family!r} must decide {name} for 1 to {MAX_BLOCKS} "
                    f"{declared[name].scope}s, not {len(places)}"
                )
        self._steps: dict[tuple[int, Number], StepT] = {}
        self._runs: dict[tuple[Any, ...], tuple[StepT, ...]] = {}
        self._followed: dict[Hashable, tuple[Sequence[StepT], Hashable]] = {}

    def _place_stage(self, index: int, item: StageDecision[StepT]) -> None:
        known = {name for name, each in self.family.declared.items() if each.scope == "stage"}
        if not known.issuperset(item.dimensions) or len(item.dimensions) > _MAX_TIED_DIMENSIONS:
            raise S4Error(
                f"a StageDecision takes up to {_MAX_TIED_DIMENSIONS} dimensions of stages, but one "
                f"of {self.family!r} has {shown(item.dimensions)}"
            )
        for name in item.dimensions:
            self.places[name].setdefault(item.stage, []).append(index)

    def steps_at(self, index: int, at: Mapping[tuple[str, int], Number]) -> tuple[StepT, ...]:
        """What the decision `items[index]` selects. `at` has values by dimension and place."""
        item: Any = self.items[index]
        if index not in self.stages:
            return (item.step(exact(at[item.dimension, item.block])),)
        values = [at[name, item.stage] for name in item.dimensions]
        if (key := (index, *values)) not in self._runs:
            self._runs[key] = tuple(item.steps(*map(exact, values)))
        return self._runs[key]

    def follow(
        self, index: int, state: Hashable, value: Number | None
    ) -> tuple[Sequence[StepT], Hashable]:
        """The steps of `items[index]` in this state and with its value, and the next state."""
        if (found := self._followed.get((index, state, value))) is None:
            item: Any = self.items[index]
            given = () if value is None else (exact(value),)
            if isinstance(item, Link):
                found = item.steps(state, *given)
            else:
                found = [item.step(*given) if given else item], state
            self._followed[index, state, value] = found
        return found

    def _linked(self, values: Mapping[str, Any]) -> tuple[StepT, ...]:
        at = {
            index: value
            for name, places in self.places.items()
            for indices, value in zip(places.values(), values[name], strict=True)
            for index in indices
        }
        steps: list[StepT] = []
        state = None
        for index in range(len(self.items)):
            own, state = self.follow(index, state, at.get(index))
            steps += own
        return tuple(steps)

    def filled(self, values: Mapping[str, Any]) -> tuple[StepT, ...]:
        if self.is_chained:
            return self._linked(values)
        steps: list[Any] = list(self.items)
        for name, places in self.places.items():
            for indices, value in zip(places.values(), values[name], strict=True):
                for index in indices:
                    if index in self.stages:
                        continue
                    if (step := self._steps.get((index, value))) is None:
                        step = self._steps[index, value] = steps[index].step(exact(value))
                    steps[index] = step
        if self.stages:
            at = {
                (name, place): value
                for name, places in self.places.items()
                for place, value in zip(places, values[name], strict=True)
            }
            for index in reversed(self.stages):
                steps[index : index + 1] = self.steps_at(index, at)
        return tuple(steps)


@lru_cache(maxsize=1024)
def outline_of(family: Layout[Any], *network: Number) -> Outline[Any]:
    return Outline(family, network)


def steps_of(layout: Layout[StepT], subnet: Subnet) -> tuple[StepT, ...]:
    """The steps that `subnet` runs, in order. Raises `S4Error` if the family cannot build it."""
    outline, values = resolved(layout, subnet)
    return outline.filled(values)


def resolved(layout: Layout[StepT], subnet: Subnet) -> tuple[Outline[StepT], dict[str, Any]]:
    """Its layout, and in the family's order a number, or one for each block or stage."""
    if not isinstance(subnet, Subnet):
        raise S4Error(f"expected a Subnet, not {shown(subnet)}")
    declared, given = layout.declared, vars(subnet)
    if given.keys() != declared.keys():
        raise S4Error(
            f"a subnet of {layout!r} has {', '.join(declared)}, but this one has {', '.join(given)}"
        )
    values = {name: given[name] for name in declared}
    distinct = tuple(frozenset(v if isinstance(v, tuple) else [v]) for v in values.values())
    outline = _checked_outline(layout, distinct)
    for (name, value), choices in zip(values.items(), distinct, strict=True):
        due = len(outline.places.get(name, ()))
        if isinstance(value, tuple):
            if len(value) == due:
                continue
            # One value that `Subnet` repeated, without knowing the family, is still one value.
            lengths = given.get(BLOCK_COUNT), len(outline.blocks)
            if name not in REPEATED or len(choices) > 1 or len(value) not in lengths:
                wanted = f"{due} {declared[name].scope}s here" if due else "one for the network"
                raise S4Error(
                    f"{name}={shown(value)} has {len(value)} values, but this family has {wanted}"
                )
            value = value[0]
        values[name] = (value,) * due if due else value
    return outline, values


@lru_cache(maxsize=4096)
def _checked_outline(family: Layout[Any], distinct: tuple[frozenset[Number], ...]) -> Outline[Any]:
    pairs = list(zip(family.declared.values(), distinct, strict=True))
    family.check_choices({d.name: [exact(d.checked(v)) for v in sorted(own)] for d, own in pairs})
    return outline_of(family, *(min(own) for d, own in pairs if d.scope == "network"))
