"""Searches around a guess: a small space that S4 moves, and then an evolution in it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from s4ext.search import Exploration, Generation, Iteration, SearchResult, evolve, explore
from s4ext.search.finalists import confirmed
from s4ext.search.scoring import Score
from s4ext.shrinking.guess import Curves, guess
from s4ext.shrinking.settings import ShrinkConfig
from s4ext.space import Budget, SearchSpace, Subnet

# What each pass over all axes may run: about a minute and a half on two cores.
_MACS_A_PASS = 1.8e13
_LEAST_IMAGES, _MOST_IMAGES, _MOST_JUDGES = 16, 128, 256
# A move is one step, so a step must be worth measuring.
_STEPS_AN_AXIS = 12
_MOST_GENERATIONS, _PARENTS = 200, 2


class _WorkDone(Exception):
    """Ends an evolution."""


@dataclass(frozen=True)
class LocalSearch:
    """All that decides a search but its scores. `whole` is the supernet's space."""

    whole: SearchSpace
    budget: Budget
    method: str
    iterations: int
    population: int
    seed: int
    few: int
    """The images on which each axis is measured."""
    images: int
    """Those that judge whole subnets."""
    work: int
    """Images run, summed over subnets. The evolution gets what the moves leave of it."""

    @classmethod
    def of(
        cls, config: ShrinkConfig, whole: SearchSpace, budget: Budget, validation: int
    ) -> LocalSearch:
        moves, search = config.explore, config.search
        axes = sum(len(own) > 1 for own in whole.axes.values())
        affordable = int(_MACS_A_PASS / axes / whole.family.count_macs(whole.largest))
        few = moves.images or min(max(affordable, _LEAST_IMAGES), _MOST_IMAGES)
        images = min(search.images or max(min(4 * few, _MOST_JUDGES), few), validation)
        few = min(few, images)
        # What S4 runs at most, and then about two generations.
        work = moves.iterations * ((2 * axes + 1) * few + 4 * images) + search.population * images
        work = work if search.work is None else search.work
        settings = moves.method, moves.iterations, search.population, config.seed
        return cls(whole, budget, *settings, few, images, work)

    def explored(
        self, start: Subnet, score: Score, on_iteration: Callable[[Iteration], object]
    ) -> Exploration:
        is_s3 = self.method == "s3"
        return explore(
            self._around(start),
            self.budget,
            lambda _: score,
            "s3-backtrack" if is_s3 else self.method,
            self.iterations,
            samples=2,
            seed=self.seed,
            start=start,
            # S3 runs three times the subnets that S4 does.
            images=max(self.few // 3, 1) if is_s3 else self.few,
            rule_out=self._outside,
            on_iteration=on_iteration,
        )

    def guess_in(self, space: SearchSpace, curves: Curves, score: Score) -> Subnet:
        """For a space that has moved away from the first guess."""
        known, wanted = self.whole.axes, space.axes
        own = {k: np.interp(wanted[k], known[k], curve).tolist() for k, curve in curves.items()}
        return guess(space, own, self.budget, score)

    def evolved(
        self,
        space: SearchSpace,
        start: Subnet,
        score: Score,
        work: int,
        on_step: Callable[[int, int], object],
        screen: Score | None = None,
    ) -> SearchResult:
        """It ends with the generation that uses up `work`. With none, only `start` is scored.

        `screen` is as for `evolve`.
        """
        if screen and work > 0:
            rough = self.evolved(space, start, screen, work, on_step)
            return confirmed(rough, score, _PARENTS, (), [start])
        done: list[Generation] = []

        def on_generation(generation: Generation) -> None:
            done.append(generation)
            if (spent := sum(each.subnet_images or 0 for each in done)) >= work:
                raise _WorkDone
            on_step(spent, work)

        sizes = (_MOST_GENERATIONS, self.population) if work > 0 else (1, 1)
        run = partial(evolve, space, self.budget, score, *sizes, self.seed, parents=_PARENTS)
        with suppress(_WorkDone):
            return run(method="trades", start=start, on_generation=on_generation)
        return SearchResult(tuple(done), exhaustive=False)

    def _around(self, subnet: Subnet) -> SearchSpace:
        """The subnet's choice on each axis, and one to either side."""
        values, near, steps = subnet.to_dict(), {}, {}
        for axis, own in self.whole.axes.items():
            name, _, block = axis.partition(".")
            at, last = own.index(values[name][int(block)] if block else values[name]), len(own) - 1
            stride = max(round(last / _STEPS_AN_AXIS), 1)
            near[axis] = sorted({own[max(at - stride, 0)], own[at], own[min(at + stride, last)]})
            steps[axis] = own[stride] - own[0] if last else 0
        choices = self.whole.replaced(near).to_dict() | {"steps": steps}
        return SearchSpace.from_dict(self.whole.family, choices)

    def _outside(self, space: SearchSpace) -> str | None:
        whole = self.whole.axes
        for axis, own in space.axes.items():
            if own[0] < whole[axis][0] or own[-1] > whole[axis][-1]:
                return f"the supernet has {axis} from {whole[axis][0]} to {whole[axis][-1]}"
        return None
