"""A first subnet for a budget: the one whose cuts, each made alone, add up to the least harm."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from s4ext.search.scoring import Score
from s4ext.shrinking.sweeps import best_of, peak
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
    """The best of the knapsack's subnets: at each width, and then with each size of key."""

    def loss(dimension: str, block: int | None, value: Any) -> float:
        axis = f"{dimension}.{block}"
        return 0 if block is None else curves[axis][space.axes[axis].index(value)]

    def sweep(axis: str, values: Iterable[int], fixed: dict[str, list[int]]) -> Subnet:
        spaces = (space.replaced(fixed | {axis: [value]}) for value in values)
        fitting = (each for each in spaces if budget.allows(space.family, [each.smallest]).all())
        return peak(([each.cheapest(loss, budget)[0]] for each in fitting), score, budget)

    # Keys of about half a head cost little, so the widths are tried with those.
    keys = space.axes.get("key_dim", ())
    thin = {"key_dim": [keys[(len(keys) - 1) // 3]]} if keys else {}
    first = sweep("embed_dim", reversed(space.axes["embed_dim"]), thin)
    if not keys:
        return first
    return best_of(score, first, sweep("key_dim", keys, {"embed_dim": [first.embed_dim]}))
