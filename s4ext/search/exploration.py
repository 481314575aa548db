"""Moves a search space, step by step, towards higher scores within a budget."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from s4ext.search import scoring
from s4ext.search.direction import choose_move
from s4ext.search.gradient import MAX_SAMPLES, accuracy_gradient, check_gradient_arguments
from s4ext.search.scoring import ImageScorer, Score
from s4ext.space import Budget, SearchSpace, Subnets, count
from s4ext.space.budget import checked_budget
from s4ext.space.search_space import Direction
from s4ext.space.values import checked_integer, checked_seed

METHODS = ("s4",)

_SURVEY_SHARE = 0.1
_MIN_SURVEY_IMAGES = 200


@dataclass(frozen=True)
class Survey:
    """Random subnets of a whole space, scored to show how the space does. It decides nothing."""

    subnets: Subnets
    scores: tuple[float, ...] = field(repr=False)
    images: int | None
    """The size of the slice behind each score. None for a plain function, which scores in full."""

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    def to_dict(self) -> dict[str, Any]:
        family = self.subnets._encoding.family
        sizes = {what: count(family, self.subnets, what).tolist() for what in ("params", "macs")}
        return {"images": self.images, "mean": self.mean, "scores": list(self.scores), **sizes}


@dataclass(frozen=True)
class Iteration:
    """What was measured in one space, and what followed. Directions are keys of its `neighbors`."""

    space: SearchSpace
    gradient: dict[str, float]
    """The score gained per step along each dimension."""
    standard_error: dict[str, float]
    direction: Direction | None
    """None where the exploration stopped."""
    stop_reason: str | None
    """One of "no_legal_neighbor", "zero_gradient", "no_ascent" and "revisit". None if it moved."""
    cosine: float | None
    """The highest between the gradient and a legal direction."""
    confidence: float
    """The share of bootstrap draws that pick the same legal neighbour, or likewise pick none."""
    preferred: Direction | None
    """Where the gradient would lead with no budget."""
    blocked: tuple[Direction, ...] = field(repr=False)
    """The neighbours that the family can build but the budget rules out."""
    survey: Survey | None = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        def named(direction: Direction | None) -> dict[str, int] | None:
            if direction is None:
                return None
            return dict(zip(self.space.dimensions, direction, strict=True))

        return {
            "space": _choices(self.space),
            "gradient": dict(self.gradient),
            "standard_error": dict(self.standard_error),
            "direction": named(self.direction),
            "stop_reason": self.stop_reason,
            "cosine": self.cosine,
            "confidence": self.confidence,
            "preferred": named(self.preferred),
            "blocked": [named(direction) for direction in self.blocked],
            "survey": None if self.survey is None else self.survey.to_dict(),
        }


@dataclass(frozen=True)
class Exploration:
    """The path that a space took."""

    space: SearchSpace
    """The last space. `fit` has not seen it if the last iteration moved."""
    iterations: tuple[Iteration, ...]
    stop_reason: str
    """That of the last iteration, or "iterations" if all of them moved."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "space": _choices(self.space),
            "iterations": [iteration.to_dict() for iteration in self.iterations],
            "stop_reason": self.stop_reason,
        }


def explore(
    space: SearchSpace,
    budget: Budget,
    fit: Callable[[SearchSpace], Score],
    method: str = "s4",
    iterations: int = 3,
    samples: int = 100,
    seed: int = 0,
    *,
    estimator: str = "default",
    survey: int = 300,
    on_iteration: Callable[[Iteration], object] | None = None,
) -> Exploration:
    """Move `space` up the accuracy gradient, one legal step for each of at most `iterations`.

    `fit(space)` returns the score for that space's subnets, as a rule by training a supernet.
    `samples` and `estimator` go to `accuracy_gradient`. Each iteration also scores `survey` random
    subnets, and is passed to `on_iteration` when it ends. All arguments are checked before the
    first `fit`.
    """
    check_gradient_arguments(space, samples, estimator)
    budget = checked_budget(budget)
    scoring.check_callable("fit", fit)
    scoring.check_callable("on_iteration", on_iteration, optional=True)
    scoring.check_option("method", method, METHODS)
    checked_integer("iterations", iterations, 0)
    checked_integer("survey", survey, 0, MAX_SAMPLES)
    seeds = np.random.default_rng(checked_seed(seed))
    space.check_legal(budget)

    slice_seed = _next_seed(seeds)
    done: list[Iteration] = []
    for _ in range(iterations):
        gradient_seed, survey_seed = _next_seed(seeds), _next_seed(seeds)
        score = fit(space)
        scoring.check_callable("what fit returns", score)
        gradient = accuracy_gradient(space, score, samples, gradient_seed, estimator)
        move = choose_move(space, budget, gradient, [past.space for past in done])
        surveyed = _survey(space.sample(survey, survey_seed), score, slice_seed) if survey else None
        # The score may hold a supernet, which must not stay in memory beside the next one.
        del score
        done.append(
            Iteration(space, gradient.gain, gradient.standard_error, survey=surveyed, **vars(move))
        )
        if on_iteration is not None:
            on_iteration(done[-1])
        if move.direction is None:
            return Exploration(space, tuple(done), str(move.stop_reason))
        space = space.shifted(move.direction)
    return Exploration(space, tuple(done), "iterations")


def _survey(subnets: Subnets, score: Score, slice_seed: int) -> Survey:
    """Every iteration uses the same images, so that their surveys can be compared."""
    if not isinstance(score, ImageScorer):
        return Survey(subnets, tuple(scoring.scores(score, subnets).tolist()), None)
    images = scoring.num_images(score)
    size = max(round(images * _SURVEY_SHARE), _MIN_SURVEY_IMAGES)
    indices = np.sort(np.random.default_rng(slice_seed).permutation(images)[:size])
    accuracies = scoring.correct(score, subnets, indices).mean(axis=1)
    return Survey(subnets, tuple(accuracies.tolist()), len(indices))


def _next_seed(seeds: np.random.Generator) -> int:
    return int(seeds.integers(2**63))


def _choices(space: SearchSpace) -> dict[str, list[Any]]:
    return {name: list(choices) for name, choices in space.choices.items()}
