"""A first subnet where tokens can go too: the image size, the merges and the weights together.

The harms of these do not add up, since each changes what the others act on. So a few dozen whole
subnets are scored, each of which fills the budget. They differ in only three things: the size, the
schedule of merges, and the share of the saving that is left to the weights. With so few choices
there is little room to fit noise.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from s4ext.errors import BudgetError
from s4ext.search.scoring import Score
from s4ext.shrinking.guess import Curves, guess
from s4ext.shrinking.sweeps import peak
from s4ext.shrinking.tokens import MERGES, SIZE, Schedule, even_schedule, measured_schedule
from s4ext.space import Budget, SearchSpace, Subnet

TOKEN_COSTS = ("macs", "latency")
"""Those that fewer tokens lower."""

# How far over the budget the tokens may leave a subnet, for cuts in the weights to make up.
_EXCESSES = (1, 1.06, 1.15, 1.3, 1.5, 2, 3, 5, 10, 100)
# At 1 even the first merges cost something, so they come late. Models differ in this.
_HARM_POWERS = (1, 1.5)
_BISECTIONS = 12


class JointGuess:
    """`space` has one token dimension or both. `harms` are those of `merge_harms`, if it merges."""

    def __init__(self, space: SearchSpace, curves: Curves, harms: Sequence[float]) -> None:
        self._space, self._curves, self._whole = space, curves, space.largest
        self._sizes = space.axes.get(SIZE, (space.family.image_size,))
        self._schedules: list[Schedule] = []
        if harms:
            counts = space.choices[MERGES][0]
            self._schedules = [measured_schedule(counts, harms, power) for power in _HARM_POWERS]
            self._schedules.append(even_schedule(counts, len(harms)))

    def best(self, budget: Budget, few: Score, score: Score) -> Subnet:
        """`few` makes the small choices, and `score` judges. Raises `BudgetError` if none fits."""
        others = {k: most for k, most in budget.to_dict().items() if k not in TOKEN_COSTS}
        weights = self._cut(self._whole, Budget(**others), few) if others else self._whole

        def steps() -> Iterator[list[Subnet]]:
            tokens = None
            for excess in _EXCESSES:
                with suppress(BudgetError):
                    judge = few if tokens else score
                    tokens = self.fewer_tokens(weights, scaled(budget, excess), judge, tokens)
                    yield [self._cut(tokens, budget, few)]

        return peak(steps(), score, budget)

    def fewer_tokens(
        self, weights: Subnet, budget: Budget, score: Score, near: Subnet | None = None
    ) -> Subnet:
        """Those weights with the best tokens that fit. Raises `BudgetError` if none do.

        With `near`, the best for a similar budget, only two sizes are tried.
        """
        resized = [self._with(weights, size) for size in self._sizes]
        fitting = np.flatnonzero(budget.allows(self._space.family, resized))
        # Below the largest size that needs no merge, a size would only waste the budget.
        sizes = self._sizes[max(fitting, default=0) :]
        if near:
            side = getattr(near, SIZE, sizes[0])
            sizes = tuple(sorted(sizes, key=lambda size: abs(size - side))[:2])
        return peak((self._merged(weights, size, budget) for size in sizes), score, budget)

    def alone(self, budget: Budget, score: Score) -> dict[str, Subnet]:
        """The best by each single means that can meet the budget."""
        whole, family, found = self._whole, self._space.family, {}
        resized = (self._with(whole, size) for size in reversed(self._sizes))
        if smaller := next((each for each in resized if budget.allows(family, each)), None):
            found["smaller image"] = smaller
        with suppress(BudgetError):
            found["merging"] = peak([self._merged(whole, self._sizes[-1], budget)], score, budget)
        with suppress(BudgetError):
            found["fewer weights"] = self._cut(whole, budget, score)
        return found

    def _with(self, weights: Subnet, size: int, merges: Sequence[int] | None = None) -> Subnet:
        values, whole = weights.to_dict(), self._whole.to_dict()
        tokens = {SIZE: size, MERGES: merges or whole.get(MERGES)}
        return Subnet(**values | {name: own for name, own in tokens.items() if name in whole})

    def _merged(self, weights: Subnet, size: int, budget: Budget) -> Iterator[Subnet]:
        """For each schedule, the fewest merges that fit at this size."""
        family = self._space.family
        if budget.allows(family, unmerged := self._with(weights, size)):
            yield unmerged
            return
        patches = (size // family.patch_size) ** 2
        for schedule in self._schedules:
            weak, strong, strength, found = 0.0, 1.0, 1.0, None
            for _ in range(_BISECTIONS + 1):
                subnet = self._with(weights, size, schedule(patches, strength))
                if budget.allows(family, subnet):
                    strong, found = strength, subnet
                elif found is None:
                    break
                else:
                    weak = strength
                strength = (weak + strong) / 2
            if found:
                yield found

    def _cut(self, tokens: Subnet, budget: Budget, score: Score) -> Subnet:
        """With the weights of the knapsack's guess, unless it fits as it is."""
        if budget.allows(self._space.family, tokens):
            return tokens
        values = tokens.to_dict()
        fixed = {f"{MERGES}.{block}": [own] for block, own in enumerate(values.get(MERGES, ()))}
        curves = self._curves | {axis: [0.0] for axis in fixed}
        fixed |= {SIZE: [values[SIZE]]} if SIZE in values else {}
        return guess(self._space.replaced(fixed), curves, budget, score)


def scaled(budget: Budget, factor: float, costs: Collection[str] = TOKEN_COSTS) -> Budget:
    """With its limits on these costs multiplied."""
    limits: dict[str, Any] = {
        name: max(int(most * factor), 1) if name in costs else most
        for name, (_, most) in budget.limits.items()
    }
    return Budget(**limits, latency_table=budget.latency_table)
