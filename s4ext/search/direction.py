"""S4's rule for where a space moves, and for when it stops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from s4ext.search.gradient import Gradient
from s4ext.search.uncertainty import Floats
from s4ext.space import Budget, Direction, SearchSpace, count
from s4ext.space.moves import best_moves
from s4ext.space.search_space import MAX_LISTED_AXES

MOVES = ("cosine", "steepest")

# More than any two cosines differ by.
_PRECEDENCE = 3
# Cosines this close differ only by rounding.
_TIE = 1e-9
_NO_ASCENT = -1
# Where the neighbours are too many to list, each bootstrap draw takes a knapsack.
_DRAWS_IF_UNLISTED = 20


@dataclass(frozen=True)
class Move:
    """The fields of `Iteration` that follow from the gradient."""

    direction: Direction | None
    stop_reason: str | None
    cosine: float | None
    confidence: float
    preferred: Direction | None
    blocked: tuple[Direction, ...]


RuleOut = Callable[[SearchSpace], str | None]
"""Gives the reason why a space must not be moved to, or None."""


def lists_neighbors(space: SearchSpace) -> bool:
    return sum(map(bool, space.steps.values())) <= MAX_LISTED_AXES


def ruled_out_moves(space: SearchSpace, rule_out: RuleOut | None) -> dict[Direction, str]:
    """The moves that the family can build, but that `rule_out` or the space's limits forbid."""
    reasons = {}
    for direction, other in (_buildable(space) if lists_neighbors(space) else {}).items():
        past = (
            f"{name} {other.values[name][-1]:g} is past the space's limit of {limit:g}"
            for name, limit in space.limits.items()
            if other.values[name][-1] > limit
        )
        if reason := next(past, None) or (rule_out and rule_out(other)):
            reasons[direction] = str(reason)
    return reasons


def choose_move(
    space: SearchSpace,
    budget: Budget,
    gradient: Gradient,
    visited: Collection[SearchSpace],
    ruled_out: Collection[Direction],
    rule: str,
) -> Move:
    buildable, legal = _smallest_first(_buildable(space)), space.neighbors(budget)
    allowed = [
        direction for direction in buildable if direction in legal and direction not in ruled_out
    ]
    blocked = tuple(sorted(buildable.keys() - legal.keys() - set(ruled_out)))
    gain = np.array([list(gradient.gain.values())])

    unlimited = _picks(gain, list(buildable), rule)[0]
    preferred = None if unlimited == _NO_ASCENT else list(buildable)[unlimited]
    if not allowed:
        return Move(None, "no_legal_neighbor", None, 1.0, preferred, blocked)

    pick = _picks(gain, allowed, rule)[0]
    confidence = float(np.mean(_picks(gradient._bootstrap, allowed, rule) == pick))
    if not gain.any():
        return Move(None, "zero_gradient", None, confidence, preferred, blocked)
    cosines = _cosines(gain, allowed)[0]
    cosine = float(cosines.max() if pick == _NO_ASCENT else cosines[pick])
    if pick == _NO_ASCENT:
        return Move(None, "no_ascent", cosine, confidence, preferred, blocked)
    if legal[allowed[pick]] in visited:
        return Move(None, "revisit", cosine, confidence, preferred, blocked)
    return Move(allowed[pick], None, cosine, confidence, preferred, blocked)


def choose_among_many(
    space: SearchSpace,
    budget: Budget,
    gradient: Gradient,
    visited: Collection[SearchSpace],
    rule_out: RuleOut | None,
) -> Move:
    """The paper's rule, where the neighbours are too many to list."""
    gains = [gradient.gain.values(), *gradient._bootstrap[:_DRAWS_IF_UNLISTED]]
    direction, *draws = best_moves(
        space, gains, budget, lambda other: not (rule_out and rule_out(other))
    )
    confidence, preferred = draws.count(direction) / len(draws), space.best_move(gradient.gain)
    if direction is None:
        stop = "no_ascent" if any(gradient.gain.values()) else "zero_gradient"
        return Move(None, stop, None, confidence, preferred, ())
    cosine = _cosines(np.array([list(gradient.gain.values())]), [direction]).item()
    if space.shifted(direction) in visited:
        return Move(None, "revisit", cosine, confidence, preferred, ())
    return Move(direction, None, cosine, confidence, preferred, ())


def _buildable(space: SearchSpace) -> dict[Direction, SearchSpace]:
    return SearchSpace.from_dict(space.family, space.to_dict() | {"limits": None}).neighbors()


def _smallest_first(spaces: Mapping[Direction, SearchSpace]) -> dict[Direction, SearchSpace]:
    sizes = {move: int(count(s.family, s.center, "params")) for move, s in spaces.items()}
    return {move: spaces[move] for move in sorted(spaces, key=lambda move: (sizes[move], move))}


def _cosines(gains: Floats, directions: list[Direction]) -> Floats:
    """[gains, directions], with 0 for a gain of 0."""
    cosines: Floats = _unit(gains) @ _unit(np.array(directions, dtype=np.float64)).T
    return cosines


def _unit(vectors: Floats) -> Floats:
    lengths = np.hypot.reduce(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def _picks(gains: Floats, directions: list[Direction], rule: str) -> NDArray[np.int64]:
    """For each gain, the first direction with the highest cosine, if that is positive.

    Under "steepest", those that climb the steepest dimension come first, whatever their cosine.
    """
    if not directions:
        return np.full(len(gains), _NO_ASCENT)
    merits = _cosines(gains, directions)
    if rule == "steepest":
        steepest = np.abs(gains).argmax(axis=1, keepdims=True)
        climbs = np.array(directions).T[steepest[:, 0]] * np.take_along_axis(gains, steepest, 1) > 0
        merits += _PRECEDENCE * climbs
    best = merits.max(axis=1)
    return np.where(best > _TIE, np.argmax(merits >= best[:, None] - _TIE, axis=1), _NO_ASCENT)
