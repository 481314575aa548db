"""S4 around one good subnet: cheap enough for spaces with an axis for each block.

Each step scores the subnet with one axis at a time at its next choice down and up. Those variants
share their first blocks, so one call runs about half of each. The differences nearly add up, so the
best set of changes within the budget is a knapsack. It is kept only if it does score higher.
"""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import suppress
from statistics import NormalDist
from typing import Any

import numpy as np

from s4ext.errors import S4Error
from s4ext.search.direction import Move, RuleOut
from s4ext.search.gradient import Gradient
from s4ext.search.scoring import Meter
from s4ext.search.uncertainty import Floats
from s4ext.space import Budget, SearchSpace, Subnet
from s4ext.space.choices import stepped

# One proposal for each: a change counts for its gain less so many margins.
_CAUTIONS = (0, 0.5, 1.5)
# A margin is the standard error and this share of the gain, for what does not add up.
_INTERACTION = 0.1
# The proposals were chosen on some of the images that judge them, which flatters them.
_ERRORS_TO_MOVE = 1
# A change that gains nothing is not made.
_TIE = 1e-12

Changes = dict[str, dict[Any, tuple[float, float]]]
"""For each axis, the gain and its standard error at the subnet's choice and those beside it."""


class Climb:
    """A subnet that moves by at most one choice on each axis, and the space that follows it."""

    def __init__(
        self, space: SearchSpace, budget: Budget, start: Subnet, rule_out: RuleOut | None
    ) -> None:
        for gene in space._encoding.genes:
            if gene.places and gene.axis == gene.dimension and len(gene.choices) > 1:
                scope = space.family.declared[gene.dimension].scope
                raise S4Error(
                    f"to use a start subnet, give {gene.axis} a list of choices for each {scope}"
                )
        self.space, self.subnet = space, start
        self._budget, self._rule_out = budget, rule_out
        # By axis and pair of choices: what the higher one gained on each image, in any iteration.
        self._gains: dict[tuple[str, Any, Any], dict[int, float]] = defaultdict(dict)
        self._seen: set[int] = set()

    def step(self, meter: Meter, sliced: Meter) -> tuple[Gradient, Move]:
        """Measures the changes on the images of `sliced`, and judges the proposals on all."""
        space, here = self.space, self._values(self.subnet)
        changes = self._measure(here, sliced)
        gradient = self._gradient(changes)
        best = {axis: max(own, key=lambda value: own[value][0]) for axis, own in changes.items()}
        preferred = _signs(here, best)
        proposals = [self._proposal(here, changes, caution) for caution in _CAUTIONS]
        subnets = list(dict.fromkeys([self.subnet, *proposals]))
        self._seen.update(sliced.images.tolist())
        # While images remain that no step has measured, staying may yet lead to a move.
        stay = (0,) * len(here) if len(self._seen) < len(meter.images) else None
        if len(subnets) == 1:
            return gradient, Move(stay, None if stay else "no_ascent", None, 1.0, preferred, ())
        values = meter.image_scores(subnets, meter.images) * meter.weights
        gains = [_mean_and_error(own - values[0]) for own in values[1:]]
        (gain, error), subnet = max(zip(gains, subnets[1:], strict=True), key=lambda x: x[0][0])
        confidence = NormalDist().cdf(abs(gain / error - _ERRORS_TO_MOVE)) if error else 1.0
        if gain <= _ERRORS_TO_MOVE * error:
            return gradient, Move(
                stay, None if stay else "no_gain", None, confidence, preferred, ()
            )
        there = self._values(subnet)
        self.space, self.subnet = self._following(space, there), subnet
        return gradient, Move(_signs(here, there), None, None, confidence, preferred, ())

    def _values(self, subnet: Subnet) -> dict[str, Any]:
        """By axis. A block that the subnet lacks is at its center, as in `with_choice`."""
        encoding = self.space._encoding
        row = encoding.centered(subnet)
        return {axis: own[row[encoding.axes[axis].start]] for axis, own in self.space.axes.items()}

    def _measure(self, here: dict[str, Any], meter: Meter) -> Changes:
        beside = [
            (axis, value)
            for axis, choices in self.space.axes.items()
            for place, value in enumerate(choices)
            if abs(place - choices.index(here[axis])) == 1
        ]
        variants = [self.space.with_choice(self.subnet, axis, value) for axis, value in beside]
        values = meter.image_scores([self.subnet, *variants], meter.images)
        values = values * meter.weights[meter.images]
        changes = {axis: {value: (0.0, 0.0)} for axis, value in here.items()}
        for (axis, value), own in zip(beside, values[1:], strict=True):
            sign = 1 if value > here[axis] else -1
            known = self._gains[axis, min(value, here[axis]), max(value, here[axis])]
            known.update(zip(meter.images.tolist(), sign * (own - values[0]), strict=True))
            changes[axis][value] = _mean_and_error(sign * np.array(list(known.values())))
        return changes

    def _gradient(self, changes: Changes) -> Gradient:
        gains, errors = np.zeros((2, len(changes)))
        for k, (axis, own) in enumerate(changes.items()):
            if steps := (max(own) - min(own)) / (self.space.steps[axis] or 1):
                (low, low_error), (high, high_error) = own[min(own)], own[max(own)]
                gains[k], errors[k] = (
                    (high - low) / steps,
                    math.hypot(low_error, high_error) / steps,
                )
        return Gradient.of(self.space, gains, errors, gains[None])

    def _proposal(self, here: dict[str, Any], changes: Changes, caution: float) -> Subnet:
        def loss(dimension: str, block: int | None, value: Any) -> float:
            axis = dimension if dimension in here else f"{dimension}.{block}"
            if value not in changes[axis]:
                return math.inf
            gain, error = changes[axis][value]
            return (
                caution * (error + _INTERACTION * abs(gain)) - gain + _TIE * (value != here[axis])
            )

        return self.space.cheapest(loss, self._budget)[0]

    def _following(self, space: SearchSpace, values: dict[str, Any]) -> SearchSpace:
        """An axis whose value is its first or last choice gains one beyond, if that is allowed."""
        for axis, value in values.items():
            choices, step = space.axes[axis], space.steps[axis]
            # It gives up its farthest choice, unless that is beside the value.
            kept = max(len(choices) - 1, 2)
            if not step or choices[0] < value < choices[-1]:
                continue
            side, near = (1, choices[-kept:]) if value == choices[-1] else (-1, choices[:kept])
            with suppress(S4Error):
                moved = space.replaced({axis: [*near, stepped(value, side, step)]})
                space = space if self._rule_out and self._rule_out(moved) else moved
        return space


def _signs(here: dict[str, Any], there: dict[str, Any]) -> tuple[int, ...] | None:
    signs = tuple(int(np.sign(there[axis] - value)) for axis, value in here.items())
    return signs if any(signs) else None


def _mean_and_error(values: Floats) -> tuple[float, float]:
    return float(values.mean()), float(values.std() / math.sqrt(max(len(values) - 1, 1)))
