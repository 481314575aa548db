"""A set of choices for each dimension of a family."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, product
from os import PathLike
from typing import Any

from s4ext import _space
from s4ext.errors import BudgetError, S4Error
from s4ext.space import refusals
from s4ext.space.budget import Budget, checked_budget
from s4ext.space.encoding import DEPTH, Encoding
from s4ext.space.layout import Layout
from s4ext.space.shares import share_of
from s4ext.space.sizes import allowed_among, fitting_of
from s4ext.space.steps import steps_of
from s4ext.space.subnet import Subnet
from s4ext.space.subnets import Subnets
from s4ext.space.values import (
    MAX_VALUE,
    Number,
    checked_choice,
    checked_choices,
    checked_integer,
    checked_seed,
    exact,
    is_collection,
    plain,
    shown,
)

Direction = tuple[int, ...]
"""How many steps each dimension moves, in the order of `SearchSpace.dimensions`."""

MAX_CHOICES = 128
MAX_TABLE_ENTRIES = 1_000_000
MAX_LISTED = 1_000_000


@dataclass(frozen=True, init=False, repr=False)
class SearchSpace:
    """The subnets that a family can build from the given choices.

    Each dimension takes a list of choices, in any order, or one value, which fixes it. `steps`
    overrides how far a move shifts a dimension; the default is the smallest gap between its
    choices. With `per_block=False`, all blocks share one number of heads and one MLP ratio.
    `limits` maps dimensions to the largest choice that this space, or any that it moves to, may
    have: what pretrained weights fill, for one.
    """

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
        steps = {} if steps is None else steps
        _check_names(family, "a space", choices)
        _check_names(family, "steps", steps)
        if missing := [name for name in family.dimensions if name not in choices]:
            raise S4Error(f"a space needs choices for {' and '.join(missing)}")
        values = {name: _sorted_choices(name, choices[name]) for name in family.dimensions}
        highest = _checked_limits(family, {} if limits is None else limits, values)
        family.check_choices({name: [exact(v) for v in own] for name, own in values.items()})
        encoding = Encoding(family, tuple(values.values()), per_block)
        _check_table_size(encoding)
        sizes = tuple(_step(name, own, steps.get(name)) for name, own in values.items())
        vars(self).update(_encoding=encoding, _steps=sizes, _limits=highest)

    @property
    def family(self) -> Any:
        return self._encoding.family

    @property
    def dimensions(self) -> tuple[str, ...]:
        return self._encoding.family.dimensions

    @property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        """Each dimension's choices, ascending."""
        return dict(zip(self.dimensions, self._encoding.choices, strict=True))

    @property
    def steps(self) -> dict[str, Number]:
        """How far one move shifts each dimension: 0 for a dimension with one choice."""
        return dict(zip(self.dimensions, self._steps, strict=True))

    @property
    def limits(self) -> dict[str, Number]:
        """The largest choice allowed, for the dimensions that have one."""
        return dict(self._limits)

    @property
    def per_block(self) -> bool:
        return self._encoding.per_block

    @property
    def smallest(self) -> Subnet:
        return self._uniform([0] * len(self._steps))

    @property
    def center(self) -> Subnet:
        """Each dimension's median choice, the lower of two."""
        return self._uniform([(len(own) - 1) // 2 for own in self._encoding.choices])

    @property
    def largest(self) -> Subnet:
        return self._uniform([len(own) - 1 for own in self._encoding.choices])

    @property
    def num_subnets(self) -> int:
        widths, _, *others = map(len, self._encoding.choices)
        return widths * sum(math.prod(others) ** len(set(o)) for o in self._encoding.offsets)

    def __contains__(self, subnet: object) -> bool:
        if not isinstance(subnet, Subnet):
            return False
        for name, choices in self.choices.items():
            value = getattr(subnet, name)
            distinct = set(value) if isinstance(value, tuple) else {value}
            if not distinct.issubset(choices) or (len(distinct) > 1 and not self.per_block):
                return False
        try:
            steps_of(self.family, subnet)
        except S4Error:
            return False
        return True

    def share_within(self, budget: Budget) -> float:
        """The exact probability that a random subnet fits. It is 0 only if none does."""
        return share_of(self._encoding, checked_budget(budget))

    def sample(self, n: int, seed: int = 0, budget: Budget | None = None) -> Subnets:
        """Independent draws with each decision uniform, conditioned on fitting the budget.

        A seed gives the same subnets on every platform, and a larger `n` only adds to them.
        """
        n = checked_integer("the number of subnets", n, 0, self._most_rows())
        return Subnets(self._encoding, self._fitting(budget).sample(n, checked_seed(seed)))

    def all_subnets(self, budget: Budget | None = None) -> Subnets:
        """Every subnet that fits, once. More than a million are refused."""
        limit = min(MAX_LISTED, self._most_rows() - 1)
        genes = fitting_of(self._encoding, checked_budget(budget)).first(limit + 1)
        if len(genes) > limit:
            raise S4Error(f"more than {limit:,} subnets fit, too many to list: sample them instead")
        return Subnets(self._encoding, genes)

    def shifted(self, direction: Sequence[int] | Mapping[str, int]) -> SearchSpace:
        """The space with each dimension's choices moved by so many of its steps."""
        if isinstance(direction, Mapping):
            _check_names(self.family, "a direction", direction)
            direction = [direction.get(name, 0) for name in self.dimensions]
        if not is_collection(direction) or len(direction) != len(self.dimensions):
            raise S4Error(
                f"a direction has a number for each of {self.dimensions}, not {shown(direction)}"
            )
        choices: dict[str, Any] = {}
        for (name, own), step, move in zip(
            self.choices.items(), self._steps, direction, strict=True
        ):
            move = checked_integer(f"the move of {name}", move, -(1 << 20), 1 << 20)
            if move and not step:
                raise S4Error(f"{name} has one choice, {own[0]}, so it is fixed and cannot move")
            choices[name] = [plain(exact(v) + move * exact(step)) for v in own] if move else own
        return SearchSpace(self.family, **self.to_dict() | choices)

    def neighbors(self, budget: Budget | None = None) -> dict[Direction, SearchSpace]:
        """The legal spaces at most one step away in each dimension, by direction."""
        budget = checked_budget(budget)
        built = []
        for direction in product(*((-1, 0, 1) if step else (0,) for step in self._steps)):
            if any(direction):
                with suppress(S4Error):
                    built.append((direction, self.shifted(direction)))
        return dict(built[i] for i in _legal_among([space._encoding for _, space in built], budget))

    def is_legal(self, budget: Budget) -> bool:
        """Whether the budget's rule allows this space, and some subnet meets all its limits."""
        return bool(_legal_among([self._encoding], checked_budget(budget)))

    def check_legal(self, budget: Budget) -> None:
        """Unless legal, raise `BudgetError` with the sizes and the nearest legal shift."""
        if not self.is_legal(budget):
            raise BudgetError(refusals.not_legal(self, budget))

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: a list for each dimension, "steps", "per_block" and any "limits"."""
        choices = {name: list(own) for name, own in self.choices.items()}
        limits = {"limits": self.limits} if self._limits else {}
        return {**choices, "steps": self.steps, "per_block": self.per_block, **limits}

    @classmethod
    def from_dict(cls, family: Layout[Any], values: Mapping[str, Any]) -> SearchSpace:
        if not isinstance(values, Mapping) or not all(
            isinstance(key, str) and key not in ("self", "family") for key in values
        ):
            raise S4Error(f"a space is a mapping of dimensions to choices, not {shown(values)}")
        return cls(family, **values)

    @staticmethod
    def from_autoformer(
        path: str | PathLike[str], family: Layout[Any] | None = None
    ) -> SearchSpace:
        """The `SEARCH_SPACE` of a YAML file. The family is by default AutoFormer's for ImageNet."""
        from s4ext.pretrained.autoformer import read_space

        return read_space(path, family)

    def __repr__(self) -> str:
        fields = [repr(self.family), *(f"{k}={list(v)}" for k, v in self.choices.items())]
        steps = {k: v for k, v in self.steps.items() if v != _step(k, self.choices[k], None)}
        if steps:
            fields.append(f"steps={steps}")
        if not self.per_block:
            fields.append("per_block=False")
        if self._limits:
            fields.append(f"limits={self.limits}")
        return f"SearchSpace({', '.join(fields)})"

    def _uniform(self, indices: Sequence[int]) -> Subnet:
        columns = self._encoding.columns
        return self._encoding.decode([i for i, c in zip(indices, columns, strict=True) for _ in c])

    def _most_rows(self) -> int:
        return _space.MAX_ROW_BYTES // len(self._encoding.radices)

    def _fitting(self, budget: Budget | None) -> _space.FittingSubnets:
        """The subnets that fit. Raises `BudgetError` if there are none."""
        budget = checked_budget(budget)
        fitting = fitting_of(self._encoding, budget)
        if fitting.share() == 0:
            raise BudgetError(refusals.nothing_fits(self, budget))
        return fitting


def _legal_among(encodings: Sequence[Encoding], budget: Budget) -> list[int]:
    allowed = allowed_among(encodings, budget)
    return [i for i in allowed if not budget.min_params or share_of(encodings[i], budget)]


def _check_names(family: Layout[Any], owner: str, names: object) -> None:
    if not isinstance(names, Mapping):
        raise S4Error(f"{owner} must map dimensions to numbers, not {shown(names)}")
    for name in names:
        if name not in family.dimensions:
            close = difflib.get_close_matches(str(name), family.dimensions, n=1)
            raise S4Error(
                f"{owner} cannot have {shown(name)}: the dimensions of {type(family).__name__} are "
                + ", ".join(family.dimensions)
                + (f". Did you mean {close[0]}?" if close else "")
            )


def _sorted_choices(name: str, values: Any) -> tuple[Number, ...]:
    if name not in MAX_VALUE:
        raise S4Error(f"a family's dimensions are among {', '.join(MAX_VALUE)}, not {name!r}")
    choices = tuple(sorted(checked_choices(name, values, MAX_CHOICES)))
    if repeated := [a for a, b in pairwise(choices) if a == b]:
        raise S4Error(f"{name} lists {repeated[0]} twice")
    return choices


def _checked_limits(
    family: Layout[Any], limits: Mapping[str, float], choices: Mapping[str, tuple[Number, ...]]
) -> tuple[tuple[str, Number], ...]:
    _check_names(family, "limits", limits)
    checked = tuple(
        (name, checked_choice(name, limits[name], f"the limit of {name}"))
        for name in family.dimensions
        if name in limits
    )
    for name, limit in checked:
        if choices[name][-1] > limit:
            raise S4Error(f"{name} {choices[name][-1]} is above this space's limit of {limit}")
    return checked


def _step(name: str, choices: tuple[Number, ...], given: Any) -> Number:
    is_fixed = len(choices) == 1
    if given is None or (is_fixed and given == 0):
        return plain(min((exact(b) - exact(a) for a, b in pairwise(choices)), default=0))
    step = checked_choice(name, given, f"the step of {name}")
    return 0 if is_fixed else step


def _check_table_size(encoding: Encoding) -> None:
    widths, depths, *others = map(len, encoding.choices)
    blocks = len(encoding.blocks_at(encoding.choices[DEPTH][-1]))
    if widths * depths * blocks * sum(others) > MAX_TABLE_ENTRIES:
        raise S4Error(
            f"this space has too many choices: {widths} widths x {depths} depths x {blocks} blocks "
            f"x {sum(others)} choices a block is over {MAX_TABLE_ENTRIES:,}"
        )
