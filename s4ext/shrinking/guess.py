"""A first subnet for a budget: the one whose cuts, each made alone, add up to the least harm."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from s4ext.errors import BudgetError
from s4ext.search.scoring import Score
from s4ext.space import Budget, SearchSpace, Subnet

Curves = dict[str, list[float]]
"""For each block's axis, a number for each of its choices."""

# The shares of a branch at which its cut is scored.
_MEASURED = (0, 1 / 6, 1 / 2)
_TINY = 1e-9


def loss_curves(space: SearchSpace, errors: Curves, score: Score) -> Curves:
    """The divergence from cutting each branch alone to each size.

    A few sizes are scored. Between them it follows `errors`, the variance that the branch loses.
    """
    cuts = [
        (axis, place)
        for axis, own in errors.items()
        for place in sorted({round(share * (len(own) - 1)) for share in _MEASURED})
    ]
    whole = space.largest
    subnets = [space.with_choice(whole, axis, space.axes[axis][place]) for axis, place in cuts]
    # The whole model's own divergence is rounding, which every cut has too.
    floor, *scores = np.asarray(score([whole, *subnets]), float)
    curves = {}
    for axis, own in errors.items():
        points = [
            (own[at], floor - s) for (a, at), s in zip(cuts, scores, strict=True) if a == axis
        ]
        lost, harm = np.array([(0, 0), *reversed(points)]).T
        harm[1:] = np.maximum.accumulate(np.maximum(harm[1:], _TINY * lost[1:]))
        curves[axis] = np.interp(own, lost, harm).tolist()
    return curves


def guess(space: SearchSpace, curves: Curves, budget: Budget, score: Score) -> Subnet:
    """The knapsack's subnet at each width, from the widest down, while that scores higher."""

    def loss(width: int, dimension: str, block: int | None, value: Any) -> float:
        if block is None:
            return math.inf if dimension == "embed_dim" and value != width else 0
        axis = f"{dimension}.{block}"
        return curves[axis][space.axes[axis].index(value)]

    scores: dict[Subnet, float] = {}
    for width in reversed(space.axes["embed_dim"]):
        narrow = space.replaced({"embed_dim": [width]})
        if not budget.allows(space.family, [narrow.smallest]).all():
            continue
        subnet = narrow.cheapest(partial(loss, width), budget)[0]
        (scores[subnet],) = np.asarray(score([subnet]), float)
        if len(scores) > 2 and max(list(scores.values())[-2:]) < max(scores.values()):
            break
    if not scores:
        raise BudgetError(f"nothing within this model fits {budget}")
    return max(scores, key=scores.__getitem__)
