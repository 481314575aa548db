"""The costs of subnets, and the tables of costs from which the enumerator works."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext import _space
from s4ext.errors import S4Error, did_you_mean
from s4ext.space.chain.graph import running_order
from s4ext.space.chain.table import Chain, ChainTable
from s4ext.space.encoding import Encoding
from s4ext.space.layout import Decision, Layout, SizedStep, StageDecision
from s4ext.space.steps import Outline, steps_of
from s4ext.space.subnet import Subnet
from s4ext.space.subnets import Subnets
from s4ext.space.values import Number, Value, exact, is_collection, shown

Slot = tuple[str, tuple[int, ...], tuple[Number, ...]]
"""A dimension, the blocks or stages that take one value of it, and the values to choose from."""

Shape = _space.Shape | Chain
"""The subnets that agree on all dimensions of the whole network."""

LATENCY = "latency"

TiedSlots = tuple[tuple[str, ...], tuple[tuple[int, ...], ...], tuple[tuple[Number, ...], ...]]
"""The fields of several slots that the enumerator takes as one, with each combination of values."""

_Call = tuple[Callable[..., SizedStep], tuple[Any, ...]]


class StepTimes(ABC):
    """A cost that is measured, and so is no part of a family. It is immutable and hashable."""

    @abstractmethod
    def microseconds(self, step: Any) -> int:
        """What `step` adds. Raises `S4Error` if it is not known."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """Of all that decides the times."""


Cost = str | StepTimes
"""The name of one of a family's `costs`, or a table of times."""


def count(layout: Layout[Any], subnets: Subnet | Iterable[Subnet], what: Cost) -> NDArray[np.int64]:
    """Adds up a cost over each subnet's steps.

    Args:
        layout: The family.
        subnets: One subnet or many. `Subnets` of this family are counted in C++.
        what: One of the family's `costs`, such as "params" or "macs"; or a `LatencyTable`.

    Returns:
        An array or, for a single subnet, a `numpy.int64`.

    Raises:
        S4Error: If the family has no such cost or cannot build a subnet, or a sum passes 2**61.
    """
    check_costs(layout, [what])
    if isinstance(subnets, Subnet):
        size: NDArray[np.int64] = count(layout, [subnets], what)[0]
        return size
    if isinstance(subnets, Subnets) and subnets._encoding.family == layout:
        encoding = subnets._encoding
        return table_of(encoding, (what,)).count(encoding.packed(subnets._genes), 0)
    if not is_collection(subnets):
        raise S4Error(f"expected a Subnet or a sequence of them, not {shown(subnets)}")
    listed: Any = subnets
    return np.array([_total(layout, steps_of(layout, s), what) for s in listed], dtype=np.int64)


def check_costs(family: Layout[Any], names: Iterable[Cost]) -> None:
    for name in names:
        if not isinstance(name, StepTimes) and name not in family.costs:
            hint = did_you_mean(name, family.costs)
            if name == LATENCY:
                hint = "it is measured, so pass Budget(latency=..., latency_table=profile(space))"
            raise S4Error(f"{type(family).__name__} has no cost {shown(name)}: {hint}")


@lru_cache(maxsize=256)
def table_of(encoding: Encoding, costs: tuple[Cost, ...]) -> _space.SizeTable | ChainTable:
    found: Any = shapes_of(encoding, costs)
    shapes, genes = zip(*found.values(), strict=True)
    if isinstance(shapes[0], Chain):
        return ChainTable(len(encoding.genes), found)
    return _space.size_table(encoding.packed_radices, len(encoding.network), shapes, genes)


@lru_cache(maxsize=256)
def shapes_of(
    encoding: Encoding, costs: tuple[Cost, ...]
) -> dict[tuple[int, ...], tuple[Shape, list[int]]]:
    """By the network's genes: the shape, and the gene of each of its slots."""
    check_costs(encoding.family, costs)
    slots = slots_of(encoding, [gene.choices for gene in encoding.genes])
    shapes = {}
    for start, (outline, reads) in encoding.shapes.items():
        genes = sorted({gene for own in reads.values() for gene in own} & slots.keys())
        shape, order = shape_of(outline, tuple([slots[gene] for gene in genes]), costs)
        shapes[start] = shape, [genes[i] for i in order]
    return shapes


def slots_of(
    encoding: Encoding, values: Sequence[tuple[Number, ...]]
) -> dict[int, Slot | TiedSlots]:
    """By gene, given each gene's values. Of tied genes, only the first has an entry."""
    slots: dict[int, Any] = {
        index: (gene.dimension, gene.places, values[index])
        for index, gene in enumerate(encoding.genes)
    }
    for first, group in encoding.tied.items():
        slots[first] = tuple(zip(*map(slots.pop, group), strict=True))
    return slots


@lru_cache(maxsize=1 << 12)
def shape_of(
    outline: Outline[Any], slots: tuple[Slot | TiedSlots, ...], costs: tuple[Cost, ...]
) -> tuple[Shape, list[int]]:
    """The enumerator's table for one layout, and the order in which it holds `slots`.

    Slots of one dimension stay together, so that their sums coincide, and those that move the size
    most come first, so that a subnet's fate is known early. A seed's draws depend on this order.
    """
    if outline.is_chained:
        return _chain_of(outline, slots, costs)
    first = outline.family.costs[:1]
    spreads = [_spread(outline, slot, first) for slot in slots]
    widest: dict[object, int] = {}
    for (name, _, _), spread in zip(slots, spreads, strict=True):
        widest[name] = max(widest.get(name, 0), spread)
    names = sorted(widest, key=widest.__getitem__, reverse=True)
    order = sorted(range(len(slots)), key=lambda i: (names.index(slots[i][0]), -spreads[i]))
    try:
        options = [_slot_costs(outline, slots[i], costs) for i in order]
        return _space.shape(_fixed_costs(outline, costs), options), order
    except OverflowError as error:
        raise S4Error(f"this space is too large to count: {error}") from None


def _chain_of(
    outline: Outline[Any], slots: Any, costs: tuple[Cost, ...]
) -> tuple[Chain, list[int]]:
    def size(steps: tuple[SizedStep, ...]) -> tuple[int, ...]:
        return _run_costs(outline.family, steps, costs)

    order = running_order(outline, slots)
    return Chain(outline, [slots[i] for i in order], size), order


@lru_cache(maxsize=1 << 16)
def _run_costs(
    family: Layout[Any], steps: tuple[SizedStep, ...], costs: tuple[Cost, ...]
) -> tuple[int, ...]:
    return tuple(_total(family, steps, name) for name in costs)


@lru_cache(maxsize=1024)
def _fixed_costs(outline: Outline[Any], costs: tuple[Cost, ...]) -> NDArray[np.int64]:
    items: Any = outline.items
    steps = [step for step in items if not isinstance(step, Decision | StageDecision)]
    return np.array([_total(outline.family, steps, name) for name in costs], dtype=np.int64)


@lru_cache(maxsize=1 << 15)
def _spread(outline: Outline[Any], slot: Slot | TiedSlots, costs: tuple[Cost, ...]) -> int:
    return int(np.ptp(_slot_costs(outline, slot, costs)))


@lru_cache(maxsize=1 << 15)
def _slot_costs(outline: Outline[Any], slot: Any, costs: tuple[Cost, ...]) -> NDArray[np.int64]:
    """[values, costs]"""
    name, places, values = slot
    if isinstance(name, tuple):
        return _tied_costs(outline, slot, costs)
    items: Any = outline.items
    calls = [
        _call_of(items[i].step) for place in places for i in outline.places[name].get(place, ())
    ]
    return _option_costs(outline.family, tuple(calls), values, costs)


def _tied_costs(
    outline: Outline[Any], slots: TiedSlots, costs: tuple[Cost, ...]
) -> NDArray[np.int64]:
    names, places, values = slots
    owners = {(name, place): k for k, name in enumerate(names) for place in places[k]}
    items = {index for name, place in owners for index in outline.places[name].get(place, ())}
    rows = []
    for option in product(*values):
        at = {key: option[k] for key, k in owners.items()}
        steps = [step for index in items for step in outline.steps_at(index, at)]
        rows.append([_total(outline.family, steps, name) for name in costs])
    return np.array(rows, dtype=np.int64)


def _call_of(maker: Callable[[Value], SizedStep]) -> _Call:
    """Partial functions never compare equal, though most blocks have the same in every layout."""
    if isinstance(maker, partial) and not maker.keywords:
        with suppress(TypeError):
            hash(call := (maker.func, maker.args))
            return call
    return partial(maker), ()


@lru_cache(maxsize=1 << 13)
def _option_costs(
    family: Layout[Any],
    calls: tuple[_Call, ...],
    values: tuple[Number, ...],
    costs: tuple[Cost, ...],
) -> NDArray[np.int64]:
    rows = [[_value_cost(family, calls, value, name) for name in costs] for value in values]
    return np.array(rows, dtype=np.int64)


@lru_cache(maxsize=1 << 16)
def _value_cost(family: Layout[Any], calls: tuple[_Call, ...], value: Number, name: Cost) -> int:
    return _total(family, [make(*arguments, exact(value)) for make, arguments in calls], name)


def _total(family: Layout[Any], steps: Sequence[SizedStep], name: Cost) -> int:
    total = 0
    for step in steps:
        size = family.cost(step, name) if isinstance(name, str) else name.microseconds(step)
        if not isinstance(size, int | Integral) or size < 0:
            raise S4Error(
                f"the {name} of {shown(step)} must be a whole number of at least 0, not "
                f"{shown(size)}: count in a smaller unit"
            )
        total += int(size)
    if total > _space.MAX_SIZE:
        raise S4Error(f"a size of {shown(total)} is too large to count: the limit is 2^61")
    return total
