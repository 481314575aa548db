"""What a search space is: choices for each dimension, and the axes along which they shift."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

from s4ext._space import MAX_CHOICES, MAX_GENES
from s4ext.errors import S4Error, did_you_mean
from s4ext.space.budget import RULES, Budget, checked_budget
from s4ext.space.dimension import Dimension, listed
from s4ext.space.encoding import Encoding
from s4ext.space.enumerator import share_of
from s4ext.space.layout import Layout
from s4ext.space.steps import outline_of
from s4ext.space.subnet import Subnet, unchecked_subnet
from s4ext.space.values import (
    MAX_BLOCKS,
    Number,
    checked_integer,
    exact,
    is_collection,
    plain,
    shown,
)

Direction = tuple[int, ...]
"""How many steps each axis moves, in the order of `SearchSpace.axes`."""

MAX_TABLE_ENTRIES = 1_000_000

SpaceT = TypeVar("SpaceT", bound="Choices")


@dataclass(frozen=True, init=False, repr=False)
class Choices:
    """The part of `SearchSpace` that moves and refusals are built on."""

    _encoding: Encoding
    _steps: tuple[Number, ...]
    _limits: tuple[tuple[str, Number], ...]

    def __init__(
        self,
        family: Layout[Any],
        *,
        steps: Mapping[str, float] | None = None,
        per_block: bool = True,
        limits: Mapping[str, float] | None = None,
        **choices: Any,
    ) -> None:
        if not isinstance(family, Layout):
            raise S4Error(f"expected a model family, such as ViT(...), not {shown(family)}")
        if not isinstance(per_block, bool):
            raise S4Error(f"per_block must be True or False, not {shown(per_block)}")
        declared = family.declared
        for name in choices:
            if name not in declared and name in (able := family.choosing(choices)).declared:
                raise S4Error(f"to choose {name}, build the space on {able!r}")
        check_names("a space", choices, declared, family.advice())
        if missing := [name for name in declared if name not in choices]:
            raise S4Error(f"a space needs choices for {' and '.join(missing)}")
        own = tuple(_checked_choices(d, choices[k], family.advice()) for k, d in declared.items())
        vars(self).update(_encoding=Encoding(family, own, per_block))
        vars(self).update(_limits=self._checked_limits({} if limits is None else limits))
        family.check_choices({name: list(map(exact, v)) for name, v in self.values.items()})
        _check_table_size(self._encoding)
        vars(self).update(_steps=self._checked_steps({} if steps is None else steps))

    @property
    def family(self) -> Any:
        return self._encoding.family

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the family's dimensions."""
        return tuple(self._encoding.family.declared)

    @property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """Each dimension's ascending choices, or a tuple of those for each block, as given."""
        return dict(zip(self.dimensions, self._encoding.choices, strict=True))

    @property
    def values(self) -> dict[str, tuple[Any, ...]]:
        """The ascending values that each dimension takes in any block."""
        return {
            name: tuple(sorted(set().union(*own))) if isinstance(own[0], tuple) else own
            for name, own in self.choices.items()
        }

    @property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        """What a move shifts, with its choices: a dimension, or one block's, as "num_heads.3"."""
        return {k: self._encoding.genes[v.start].choices for k, v in self._encoding.axes.items()}

    @property
    def steps(self) -> dict[str, Number]:
        """How far one move shifts each axis: 0 for an axis with one choice."""
        return dict(zip(self._encoding.axes, self._steps, strict=True))

    @property
    def limits(self) -> dict[str, Number]:
        """The largest choice allowed, for the dimensions that have one."""
        return dict(self._limits)

    @property
    def per_block(self) -> bool:
        return self._encoding.per_block

    @property
    def smallest(self) -> Subnet:
        return self._subnet_by("smallest")

    @property
    def center(self) -> Subnet:
        """Each axis's median choice, the lower of two."""
        return self._subnet_by("center")

    @property
    def largest(self) -> Subnet:
        return self._subnet_by("largest")

    def replaced(self: SpaceT, axes: Mapping[str, Any]) -> SpaceT:
        """The space with other choices on these axes. Raises `S4Error` if it cannot be built."""
        check_names("a change", axes, self._encoding.axes)
        choices: dict[str, Any] = {}
        for axis, own in (self.axes | dict(axes)).items():
            name, _, block = axis.partition(".")
            choices[name] = [*choices.get(name, ()), own if is_collection(own) else [own]]
            choices[name] = choices[name] if block else own
        choices["steps"] = {axis: step for axis, step in self.steps.items() if step}
        return type(self)(self.family, **self.to_dict() | choices)

    def shifted(self: SpaceT, direction: Sequence[int] | Mapping[str, int]) -> SpaceT:
        """The space with each axis's choices moved by so many of its steps.

        Args:
            direction: A whole number for each of `axes`, or a mapping from some of them.

        Raises:
            S4Error: If an axis with one choice would move, or the result cannot be built.
        """
        axes, steps = self.axes, self.steps
        if isinstance(direction, Mapping):
            check_names("a direction", direction, axes)
            direction = [direction.get(axis, 0) for axis in axes]
        if not is_collection(direction) or len(direction) != len(axes):
            raise S4Error(
                f"a direction has a number for each of {(*axes,)}, not {shown(direction)}"
            )
        moved = {}
        for (axis, own), move in zip(axes.items(), direction, strict=True):
            if move := checked_integer(f"the move of {axis}", move, -(1 << 20), 1 << 20):
                if not steps[axis]:
                    raise S4Error(
                        f"{axis} has one choice, {own[0]}, so it is fixed and cannot move"
                    )
                moved[axis] = [stepped(value, move, steps[axis]) for value in own]
        return self.replaced(moved)

    def share_within(self, budget: Budget) -> float:
        """The probability that a random subnet fits `budget`. It is 0 only if none does.

        It is exact, but for large spaces that merge tokens. Where those have too many different
        totals to list, it is measured on 65,536 weighted draws for each width, depth and size.
        """
        return share_of(self._encoding, checked_budget(budget))

    def is_legal(self, budget: Budget) -> bool:
        """Whether the budget's rule allows this space, and some subnet meets all its limits."""
        budget = checked_budget(budget)
        over, under = self._misses(budget, budget.rule)
        return not over and (not under or self.share_within(budget) > 0)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: lists for each dimension, "steps", "per_block" and any "limits"."""
        choices = {name: as_lists(own) for name, own in self.choices.items()}
        limits = {"limits": self.limits} if self._limits else {}
        return {**choices, "steps": self.steps, "per_block": self.per_block, **limits}

    def __repr__(self) -> str:
        fields = self.to_dict()
        fields["steps"] = {k: v for k, v in self.steps.items() if v != _least_gap(self.axes[k])}
        given = (f"{k}={v}" for k, v in fields.items() if v != {} and v is not True)
        return f"{type(self).__name__}({self.family!r}, {', '.join(given)})"

    def _anchors(self, rule: str) -> dict[str, Number]:
        """The choice that `rule` takes on each axis."""
        anchors, declared = {}, self.family.declared
        for axis, own in self.axes.items():
            rules = RULES[::-1] if declared[axis.partition(".")[0]].shrinks else RULES
            anchors[axis] = own[(len(own) - 1) * rules.index(rule) // 2]
        return anchors

    def _subnet_by(self, rule: str) -> Subnet:
        # From its own layout alone: most neighbours of a space are asked for nothing else.
        anchors, genes = self._anchors(rule), self._encoding.genes
        values: dict[str, Any] = {name: anchors.get(name) for name in self.dimensions}
        outline = outline_of(self.family, *(anchors[g.axis] for g in genes if not g.places))
        at = {
            (gene.dimension, place): anchors[gene.axis] for gene in genes for place in gene.places
        }
        values |= {k: tuple(at[k, place] for place in v) for k, v in outline.places.items()}
        return unchecked_subnet(values)

    def _misses(self, budget: Budget, rule: str) -> tuple[bool, bool]:
        """Whether that rule's subnet is over an upper limit, and whether under a lower one."""
        subnet = self._subnet_by(rule)
        sizes = [(budget.count(self.family, subnet, k), *own) for k, own in budget.limits.items()]
        return any(n > most for n, _, most in sizes), any(n < least for n, least, _ in sizes)

    def _checked_limits(self, limits: Mapping[str, float]) -> tuple[tuple[str, Number], ...]:
        check_names("limits", limits, self.dimensions)
        checked = tuple(
            (name, dimension.checked(limits[name], f"the limit of {name}"))
            for name, dimension in self.family.declared.items()
            if name in limits
        )
        for name, limit in checked:
            if (largest := self.values[name][-1]) > limit:
                raise S4Error(f"{name} {largest} is above this space's limit of {limit}")
        return checked

    def _checked_steps(self, steps: Mapping[str, float]) -> tuple[Number, ...]:
        check_names("steps", steps, dict.fromkeys([*self.dimensions, *self._encoding.axes]))
        checked = []
        for axis, own in self.axes.items():
            dimension = self.family.declared[axis.partition(".")[0]]
            given, step = steps.get(axis, steps.get(dimension.name)), _least_gap(own)
            if given is not None and (step or given != 0):
                given = replace(dimension, least=None).checked(given, f"the step of {axis}")
                step = step and given
            checked.append(step)
        return tuple(checked)


def stepped(value: Number, move: int, step: Number) -> Number:
    return plain(exact(value) + move * exact(step))


def as_lists(choices: tuple[Any, ...]) -> list[Any]:
    return [list(each) if isinstance(each, tuple) else each for each in choices]


def check_names(owner: str, given: object, known: Collection[str], advice: str = "") -> None:
    if not isinstance(given, Mapping):
        raise S4Error(f"{owner} must map dimensions to numbers, not {shown(given)}")
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known, f"this family has {', '.join(known)}")
            raise S4Error(f"{owner} cannot have {shown(name)}: {hint}{advice}")


def _checked_choices(dimension: Dimension, given: Any, advice: str) -> tuple[Any, ...]:
    items = listed(dimension.name, given, MAX_BLOCKS)
    if not any(map(is_collection, items)):
        return _ascending(dimension, items)
    if dimension.scope == "network":
        raise S4Error(f"{dimension.name} holds for the whole network, so it takes one list{advice}")
    return tuple(_ascending(dimension, each) for each in items)


def _ascending(dimension: Dimension, values: Any) -> tuple[Number, ...]:
    choices = tuple(sorted(dimension.checked_each(values, MAX_CHOICES)))
    if repeated := [a for a, b in pairwise(choices) if a == b]:
        raise S4Error(f"{dimension.name} lists {repeated[0]} twice")
    return choices


def _least_gap(choices: tuple[Number, ...]) -> Number:
    return plain(min((exact(b) - exact(a) for a, b in pairwise(choices)), default=0))


def _check_table_size(encoding: Encoding) -> None:
    shapes = math.prod(encoding.radices[gene] for gene in encoding.network)
    options = sum(len(gene.choices) * len(gene.places) for gene in encoding.genes)
    options += sum(encoding.packed_radices[first] for first in encoding.tied)
    if shapes * max(options, 1) > MAX_TABLE_ENTRIES or len(encoding.genes) > MAX_GENES:
        raise S4Error(
            f"this space has too many choices: {shapes:,} for the whole network x {options:,} in "
            f"its blocks. The most is {MAX_TABLE_ENTRIES:,}, in {MAX_GENES:,} decisions"
        )
