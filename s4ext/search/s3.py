"""S3, the baseline: each axis follows its own E-T error, wherever that takes the budget."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from s4ext.search.direction import Move
from s4ext.search.gradient import Gradient
from s4ext.search.scoring import Meter, Score
from s4ext.search.uncertainty import Floats
from s4ext.space import Budget, Direction, SearchSpace, Subnet, Subnets
from s4ext.space.encoding import Genes
from s4ext.space.values import Number

THRESHOLD = 0.0005

_MOST_TOP, _TOP_ONE_IN = 50, 6
_BOOTSTRAP_DRAWS = 200


def s3_gradient(
    space: SearchSpace, budget: Budget, score: Score, samples: int, seed: int
) -> Gradient:
    """The E-T score gained per step along each axis, by least squares over its choices."""
    rng = np.random.default_rng(seed)
    drawn = space._encoding.random(samples, rng)
    groups = [_by_choice(space, budget, k, drawn, rng) for k in range(len(space.axes))]
    distinct = list(dict.fromkeys(s for own in groups for group in own.values() for s in group))
    scores = Meter.of(score)(distinct) if distinct else ()
    known = dict(zip(distinct, scores, strict=True))
    tables = [np.array([[known[s] for s in group] for group in own.values()]) for own in groups]

    def slopes(columns: np.ndarray) -> list[float]:
        return [
            _slope(np.array(list(own)) / step, _et_scores(table[:, columns])) if own else 0.0
            for own, table, step in zip(groups, tables, space.steps.values(), strict=True)
        ]

    resampled = (rng.integers(samples, size=samples) for _ in range(_BOOTSTRAP_DRAWS))
    bootstrap = np.array(list(map(slopes, resampled)))
    gain = np.array(slopes(np.arange(samples)))
    return Gradient.of(space, gain, bootstrap.std(axis=0), bootstrap)


def s3_move(gradient: Gradient, threshold: float, possible: Callable[[Direction], bool]) -> Move:
    gain, possible = np.array(list(gradient.gain.values())), cache(possible)
    direction, wanted = _possible_part(gain, threshold, possible), _signs(gain, threshold)
    agree = [_possible_part(draw, threshold, possible) == direction for draw in gradient._bootstrap]
    stop = None if direction else "no_legal_neighbor" if any(wanted) else "below_threshold"
    return Move(direction, stop, None, float(np.mean(agree)), wanted if any(wanted) else None, ())


def _by_choice(
    space: SearchSpace, budget: Budget, k: int, drawn: Genes, rng: np.random.Generator
) -> dict[Number, list[Subnet]]:
    """Random subnets with axis `k` fixed at each choice, within the budget if it leaves two.

    The choices share their other decisions where those fit, so that these add no noise to a slope.
    """
    (axis, choices), encoding = list(space.axes.items())[k], space._encoding
    if len(choices) == 1:
        return {}
    parts = {v: space.replaced({axis: [v]}) for v in choices}
    compared = [v for v in choices if parts[v].share_within(budget)]
    if len(compared) < 2:
        budget, compared = Budget(), list(choices)
    groups = {}
    for value in compared:
        genes = drawn.copy()
        genes[:, encoding.columns[k].start : encoding.columns[k].stop] = choices.index(value)
        subnets = Subnets(encoding, encoding.canonical(genes))
        kept = budget.allows(space.family, subnets)
        others = iter(parts[value].sample(int(np.sum(~kept)), int(rng.integers(2**63)), budget))
        groups[value] = [s if ok else next(others) for s, ok in zip(subnets, kept, strict=True)]
    return groups


def _et_scores(table: Floats) -> Floats:
    """For each row, the average of its mean and the mean of its best."""
    top = min(max(table.shape[1] // _TOP_ONE_IN, 1), _MOST_TOP)
    ranked = np.sort(table, axis=1)
    return (ranked.mean(axis=1) + ranked[:, -top:].mean(axis=1)) / 2


def _slope(x: Floats, y: Floats) -> float:
    centered = x - x.mean()
    # Taking off one value keeps a flat score exactly flat.
    return float(centered @ (y - y[0]) / (centered @ centered))


def _signs(gain: Floats, threshold: float) -> Direction:
    return tuple(int(np.sign(value)) if abs(value) > threshold else 0 for value in gain)


def _possible_part(
    gain: Floats, threshold: float, possible: Callable[[Direction], bool]
) -> Direction | None:
    """The steps that pass the threshold, taken steepest first while the move stays possible."""
    wanted, direction = _signs(gain, threshold), (0,) * len(gain)
    if any(wanted) and possible(wanted):
        return wanted
    for k in np.argsort(-np.abs(gain), kind="stable"):
        if wanted[k] and possible(further := (*direction[:k], wanted[k], *direction[k + 1 :])):
            direction = further
    return direction if any(direction) else None
