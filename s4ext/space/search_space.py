"""The subnets that a family can build from a set of choices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from numbers import Real
from os import PathLike
from typing import Any

from s4ext import _space
from s4ext.errors import BudgetError, S4Error
from s4ext.space import moves, refusals
from s4ext.space.autoformer import PUBLISHED, read_space
from s4ext.space.budget import Budget, checked_budget
from s4ext.space.choices import Choices, Direction, check_names
from s4ext.space.coverage import distinct_steps
from s4ext.space.enumerator import Fitting, Loss, cheapest_of, fitting_of
from s4ext.space.layout import REGISTERED, Layout
from s4ext.space.subnet import Subnet
from s4ext.space.subnets import Subnets
from s4ext.space.values import checked_integer, checked_seed, shown

MAX_LISTED = 1_000_000
MAX_LISTED_AXES = 8


class SearchSpace(Choices):
    """The subnets that a family can build from the given choices.

    Args:
        family: The model family, such as `ViT(...)`.
        steps: How far a move shifts a dimension or an axis. The default is the smallest gap between
            its choices.
        per_block: If False, all blocks or stages share one value of each dimension.
        limits: For some dimensions, the largest choice that this space, or any that it moves to,
            may have: what pretrained weights fill, for one.
        **choices: For each dimension a list in any order, or one value, which fixes it. A dimension
            of blocks or stages also takes a list for each of them, and these then move separately.

    Raises:
        S4Error: If a dimension is missing or unknown, or the family cannot build a choice.

    Example:
        >>> SearchSpace(ViT(), embed_dim=[192, 256], depth=2, num_heads=[[1, 2], 3], mlp_ratio=4)
    """

    @property
    def num_subnets(self) -> int:
        radices = self._encoding.radices
        used = (set().union(*reads.values()) for _, reads in self._encoding.shapes.values())
        return sum(math.prod(radices[gene] for gene in genes) for genes in used)

    def __contains__(self, subnet: Any) -> bool:
        try:
            self._encoding.encode(subnet)
        except S4Error:
            return False
        return True

    def sample(self, n: int, seed: int = 0, budget: Budget | None = None) -> Subnets:
        """Independent draws with each decision uniform, conditioned on fitting the budget.

        Args:
            n: How many to draw.
            seed: It gives the same subnets on every platform, and a larger `n` only adds to them.
            budget: The limits that every draw meets.

        Raises:
            BudgetError: If no subnet fits.
        """
        n = checked_integer("the number of subnets", n, 0, self._most_rows())
        return Subnets(self._encoding, self._fitting(budget).sample(n, checked_seed(seed)))

    def all_subnets(self, budget: Budget | None = None) -> Subnets:
        """Every subnet that fits `budget`, once. More than a million raise `S4Error`."""
        limit = min(MAX_LISTED, self._most_rows() - 1)
        genes = fitting_of(self._encoding, checked_budget(budget)).first(limit + 1)
        if len(genes) > limit:
            raise S4Error(f"more than {limit:,} subnets fit, too many to list: sample them instead")
        return Subnets(self._encoding, genes)

    def distinct_steps(self) -> dict[Any, Subnet]:
        """Every step that some subnet runs, with one such subnet."""
        return distinct_steps(self._encoding)

    def cheapest(self, loss: Loss, budget: Budget | None = None, count: int = 1) -> Subnets:
        """The subnets within the budget whose values have the least sum of losses, exactly.

        Args:
            loss: `loss(dimension, block, value)` gives a number, or `inf` to forbid the value.
                `block` is the position among the subnet's values, or None for a network dimension.
            budget: The limits to meet.
            count: How many subnets to return.

        Returns:
            The best first. There are fewer than `count` only if no more fit.

        Raises:
            BudgetError: If no subnet fits and has a finite loss.

        Example:
            >>> space.cheapest(lambda name, block, value: 1 / value, Budget(params="5M"))[0]
        """
        if not callable(loss):
            raise S4Error(f"loss must be a function of dimension, block and value: {shown(loss)}")
        count, budget = checked_integer("count", count, 1, _space.MAX_PICKS), checked_budget(budget)
        if not len(genes := cheapest_of(self._encoding, loss, budget, count)):
            raise BudgetError(f"with a finite loss, {refusals.nothing_fits(self, budget)}")
        return Subnets(self._encoding, genes)

    def with_choice(self, subnet: Subnet, axis: str, value: float) -> Subnet:
        """`subnet` with `value` in every block of `axis`. Blocks that it gains are at their center.

        Raises:
            S4Error: If the subnet is outside this space, or the axis has no such choice.
        """
        encoding = self._encoding
        check_names("a choice", {axis: value}, encoding.axes)
        if value not in (choices := self.axes[axis]):
            raise S4Error(f"{axis} {shown(value)} is none of the choices {list(choices)}")
        row = encoding.centered(subnet)
        row[encoding.axes[axis]] = choices.index(value)
        return encoding.decode(row.tolist())

    def extended(self, **choices: Any) -> SearchSpace:
        """This space with optional dimensions of its family, such as a ViT's `image_size`.

        Args:
            **choices: As for `SearchSpace`. Those of a dimension that it has are replaced.

        Raises:
            S4Error: If the family cannot have such a dimension, or cannot build a choice.
        """
        steps = {k: v for k, v in self.steps.items() if k.partition(".")[0] not in choices}
        family = self.family.choosing([*self.dimensions, *choices])
        return self.from_dict(family, self.to_dict() | {"steps": steps} | choices)

    def neighbors(self, budget: Budget | None = None) -> dict[Direction, SearchSpace]:
        """The spaces that are legal under `budget` and at most a step away on each axis.

        Raises:
            S4Error: If more than 8 axes can move. `best_move` has no such limit.
        """
        budget = checked_budget(budget)
        if (axes := sum(map(bool, self._steps))) > MAX_LISTED_AXES:
            raise S4Error(f"{axes} axes make too many neighbours to list: use best_move")
        directions = product(*((-1, 0, 1) if step else (0,) for step in self._steps))
        built = {move: moves.shifted(self, move) for move in directions if any(move)}
        return {move: space for move, space in built.items() if space and space.is_legal(budget)}

    def best_move(
        self,
        gradient: Mapping[str, float],
        budget: Budget | None = None,
        accept: Callable[[SearchSpace], object] | None = None,
    ) -> Direction | None:
        """The direction of the legal neighbour with the highest cosine to the gradient.

        It is exact for any number of axes, among the moves whose shifts can each be built alone.

        Args:
            gradient: The gain for one step along each axis. A missing axis gains nothing.
            budget: What makes a neighbour legal.
            accept: Is asked about legal neighbours, the better ones first, and may refuse them.

        Returns:
            A direction for `shifted`, or None if no neighbour gains anything.

        Raises:
            S4Error: If a gain is not a finite number, or the best 4,096 moves are all refused.
        """
        check_names("a gradient", gradient, self._encoding.axes)
        if not all(isinstance(gain, Real) and math.isfinite(gain) for gain in gradient.values()):
            raise S4Error(f"a gradient has a finite number for each axis, not {shown(gradient)}")
        gains = [gradient.get(axis, 0) for axis in self._encoding.axes]
        return moves.best_moves(self, [gains], checked_budget(budget), accept or bool)[0]

    def check_legal(self, budget: Budget) -> None:
        """Unless legal under `budget`, raise `BudgetError` with the nearest legal shift."""
        if not self.is_legal(budget):
            raise BudgetError(refusals.not_legal(self, budget))

    @classmethod
    def from_dict(cls, family: Layout[Any], values: Mapping[str, Any]) -> SearchSpace:
        """The space of `family` whose `to_dict` is `values`."""
        if not isinstance(values, Mapping) or not all(
            isinstance(key, str) and key not in ("self", "family") for key in values
        ):
            raise S4Error(f"a space is a mapping of dimensions to choices, not {shown(values)}")
        return cls(family, **values)

    @staticmethod
    def from_autoformer(
        path: str | PathLike[str], family: Layout[Any] | None = None
    ) -> SearchSpace:
        """The `SEARCH_SPACE` of the YAML file at `path`. `family` is by default AutoFormer's."""
        return read_space(path, partial(SearchSpace, family or REGISTERED["vit"](**PUBLISHED)))

    def _most_rows(self) -> int:
        return _space.MAX_ROW_BYTES // len(self._encoding.radices)

    def _fitting(self, budget: Budget | None) -> Fitting:
        """The subnets that fit. Raises `BudgetError` if there are none."""
        budget = checked_budget(budget)
        if (fitting := fitting_of(self._encoding, budget)).empty():
            raise BudgetError(refusals.nothing_fits(self, budget))
        return fitting
