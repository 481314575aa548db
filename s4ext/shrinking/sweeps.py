"""Finds the best subnet along a sweep, and runs few images through those that are clearly worse."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy

import numpy as np

from s4ext.errors import BudgetError
from s4ext.evaluation.by_class import Floats
from s4ext.evaluation.scorer import Scorer
from s4ext.search.scoring import Score
from s4ext.space import Budget, Subnet

# A sweep ends after this many steps that found nothing better.
_PATIENCE = 2
# The best of some dozen subnets that are all equally good leads by about this many errors.
_ERRORS_TO_LEAD = 2
_LEAST_IMAGES = 12


class Judge:
    """A `Score` that goes through a scorer's images in growing parts, and runs none of them twice.

    Its `quick` twin stops after the first `few` images, and shares what has been run.
    """

    def __init__(self, scorer: Scorer, few: int) -> None:
        self._scorer, images = scorer, scorer.num_images
        halves = (images >> times for times in range(images.bit_length()))
        self._stops = sorted({few, images, *(stop for stop in halves if stop >= _LEAST_IMAGES)})
        self._known: dict[Subnet, Floats] = {}
        self.quick: Judge = copy(self)
        self.quick._stops = [stop for stop in self._stops if stop <= few]

    def __call__(self, subnets: Sequence[Subnet]) -> Floats:
        return np.array([self._scores(each, self._stops[-1]).mean() for each in subnets])

    def leads(self, subnet: Subnet, other: Subnet) -> bool:
        """Whether it is clearly the better on all the images."""
        return self._leads(subnet, other, self._stops[-1])

    def trails(self, subnet: Subnet, other: Subnet) -> bool:
        """Whether it is clearly the worse after any part."""
        return any(self._leads(other, subnet, stop) for stop in self._stops)

    def _leads(self, subnet: Subnet, other: Subnet, images: int) -> bool:
        gains = self._scores(subnet, images) - self._scores(other, images)
        return bool(gains.mean() > _ERRORS_TO_LEAD * gains.std() / np.sqrt(max(images - 1, 1)))

    def _scores(self, subnet: Subnet, images: int) -> Floats:
        known = self._known.get(subnet, np.zeros(0))
        # The same parts each time, so that stored scores serve any later sweep.
        for stop in self._stops:
            if len(known) < stop <= images:
                part = self._scorer.image_scores([subnet], np.arange(len(known), stop))[0]
                self._known[subnet] = known = np.concatenate([known, part])
        return known[:images]


def best_of(score: Score, leader: Subnet, *others: Subnet) -> Subnet:
    """The earlier wins a tie."""
    for subnet in others:
        if not (isinstance(score, Judge) and score.trails(subnet, leader)):
            own, leading = np.asarray(score([subnet, leader]), float)
            leader = subnet if own > leading else leader
    return leader


def peak(steps: Iterable[Iterable[Subnet]], score: Score, budget: Budget) -> Subnet:
    """The best subnet of a sweep whose scores rise and then fall. A step may have none."""
    leader, misses = None, 0
    for subnets in filter(None, map(list, steps)):
        before, leader = leader, best_of(score, *([leader] if leader else []), *subnets)
        misses = misses + 1 if leader == before else 0
        if misses == _PATIENCE:
            break
    if leader is None:
        raise BudgetError(f"nothing within this model fits {budget}")
    return leader
