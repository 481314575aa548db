"""Moves a search space, step by step, towards higher scores within a budget."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from s4ext.errors import S4Error
from s4ext.evaluation.by_class import weighted_sums
from s4ext.search import scoring
from s4ext.search.direction import MOVES, RuleOut, choose_move, ruled_out_moves
from s4ext.search.gradient import MAX_SAMPLES, accuracy_gradient, check_gradient_arguments
from s4ext.search.records import listed_choices, listed_reasons, named
from s4ext.search.s3 import THRESHOLD, s3_gradient, s3_move
from s4ext.search.scoring import ImageScorer, Score
from s4ext.space import Budget, SearchSpace, Subnets, count
from s4ext.space.budget import checked_budget
from s4ext.space.search_space import Direction
from s4ext.space.values import checked_integer, checked_seed, shown

METHODS = ("s4", "s3", "s3-backtrack", "fixed")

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
    share_within: float
    """The share of its random subnets that fit the budget. Under S3 it can be 0."""
    gradient: dict[str, float]
    """The score gained per step along each dimension: under S3, the E-T score."""
    standard_error: dict[str, float]
    direction: Direction | None
    """None where the exploration stopped."""
    stop_reason: str | None
    """None if it moved. Else "no_legal_neighbor", "zero_gradient", "no_ascent", "revisit" or,
    under S3, "below_threshold"."""
    cosine: float | None
    """Between the gradient and the best legal direction. None under S3."""
    confidence: float
    """The share of bootstrap draws that pick the same legal neighbour, or likewise pick none."""
    preferred: Direction | None
    """Where the gradient would lead with no budget and nothing ruled out."""
    blocked: tuple[Direction, ...] = field(repr=False)
    """The neighbours that the family can build but the budget rules out."""
    ruled_out: dict[Direction, str] = field(repr=False)
    """The neighbours that `rule_out` or the space's limits forbid, with the reasons."""
    survey: Survey | None = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "space": listed_choices(self.space),
            "share_within": self.share_within,
            "gradient": dict(self.gradient),
            "standard_error": dict(self.standard_error),
            "direction": named(self.space, self.direction),
            "stop_reason": self.stop_reason,
            "cosine": self.cosine,
            "confidence": self.confidence,
            "preferred": named(self.space, self.preferred),
            "blocked": [named(self.space, direction) for direction in self.blocked],
            "ruled_out": listed_reasons(self.space, self.ruled_out),
            "survey": None if self.survey is None else self.survey.to_dict(),
        }


@dataclass(frozen=True)
class Exploration:
    """The path that a space took."""

    space: SearchSpace
    """The space to search: `reached`, unless backtracking left that."""
    iterations: tuple[Iteration, ...]
    stop_reason: str
    """That of the last iteration, or "iterations" if all of them moved, or "fixed"."""
    method: str
    reached: SearchSpace = field(repr=False)
    """Where the moves ended. `fit` has not seen it if the last iteration moved."""
    backtracks: int
    """The steps from `reached` back to `space`."""
    fits: bool
    """Whether any subnet of `space` fits the budget. Only "s3" can end where none does."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "space": listed_choices(self.space),
            "fits": self.fits,
            "reached": listed_choices(self.reached),
            "backtracks": self.backtracks,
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
    move: str = "cosine",
    survey: int = 300,
    threshold: float = THRESHOLD,
    rule_out: RuleOut | None = None,
    on_iteration: Callable[[Iteration], object] | None = None,
) -> Exploration:
    """Move `space` up the accuracy gradient, one legal step for each of at most `iterations`.

    `fit(space)` returns the score for that space's subnets, as a rule by training a supernet.
    `samples` and `estimator` go to `accuracy_gradient`. Each iteration also scores `survey` random
    subnets, and is passed to `on_iteration` when it ends. All arguments are checked before the
    first `fit`. `move="cosine"` is the paper's choice of a neighbour. "steepest" prefers any that
    climbs the dimension with the largest gain, at whatever cost to the others.

    That is the method "s4". "s3" moves each dimension whose slope passes `threshold`, whatever the
    budget, and "s3-backtrack" then returns to the latest space in which something fits. "fixed"
    stays where it is. Under any of them `rule_out(space)` forbids a space by returning the reason.
    """
    check_gradient_arguments(space, samples, estimator)
    budget = checked_budget(budget)
    scoring.check_callable("fit", fit)
    scoring.check_callable("on_iteration", on_iteration, optional=True)
    scoring.check_callable("rule_out", rule_out, optional=True)
    scoring.check_option("method", method, METHODS)
    scoring.check_option("move", move, MOVES)
    checked_integer("iterations", iterations, 0)
    checked_integer("survey", survey, 0, MAX_SAMPLES)
    if isinstance(threshold, bool) or not (isinstance(threshold, Real) and float(threshold) >= 0):
        raise S4Error(f"threshold must be a number of at least 0, not {shown(threshold)}")
    seeds = np.random.default_rng(checked_seed(seed))
    space.check_legal(budget)
    if rule_out and (reason := rule_out(space)):
        raise S4Error(f"the start space is ruled out: {reason}")
    if method == "fixed":
        return _ended(method, [], space, budget, "fixed")

    slice_seed = _next_seed(seeds)
    done: list[Iteration] = []
    for _ in range(iterations):
        gradient_seed, survey_seed = _next_seed(seeds), _next_seed(seeds)
        score = fit(space)
        scoring.check_callable("what fit returns", score)
        ruled_out = ruled_out_moves(space, rule_out)
        if method == "s4":
            gradient = accuracy_gradient(space, score, samples, gradient_seed, estimator)
            visited = [past.space for past in done]
            step = choose_move(space, budget, gradient, visited, ruled_out, move)
        else:
            gradient = s3_gradient(space, budget, score, samples, gradient_seed)
            step = s3_move(gradient, threshold, space.neighbors().keys() - ruled_out.keys())
        surveyed = _survey(space.sample(survey, survey_seed), score, slice_seed) if survey else None
        # The score may hold a supernet, which must not stay in memory beside the next one.
        del score
        done.append(
            Iteration(
                space,
                space.share_within(budget),
                gradient.gain,
                gradient.standard_error,
                ruled_out=ruled_out,
                survey=surveyed,
                **vars(step),
            )
        )
        if on_iteration is not None:
            on_iteration(done[-1])
        if step.direction is None:
            return _ended(method, done, space, budget, str(step.stop_reason))
        space = space.shifted(step.direction)
    return _ended(method, done, space, budget, "iterations")


def _ended(
    method: str, done: list[Iteration], reached: SearchSpace, budget: Budget, stop_reason: str
) -> Exploration:
    way_back = [reached, *(past.space for past in reversed(done) if past.direction)]
    fits = [space.share_within(budget) > 0 for space in way_back]
    # The start space is legal, so the way back ends there at the latest.
    steps = fits.index(True) if method == "s3-backtrack" else 0
    return Exploration(
        way_back[steps], tuple(done), stop_reason, method, reached, steps, fits[steps]
    )


def _survey(subnets: Subnets, score: Score, slice_seed: int) -> Survey:
    """Every iteration uses the same images, so that their surveys can be compared."""
    if not isinstance(score, ImageScorer):
        return Survey(subnets, tuple(scoring.scores(score, subnets).tolist()), None)
    images = scoring.num_images(score)
    size = max(round(images * _SURVEY_SHARE), _MIN_SURVEY_IMAGES)
    # Images are drawn by weight, so that a balanced score's slice does not miss a rare class.
    weights = scoring.image_weights(score)
    ranks = np.argsort(np.random.default_rng(slice_seed).permutation(images)) + 1
    priorities = weights / ranks
    order = np.argsort(-priorities, kind="stable")
    indices = np.sort(order[:size])
    # An image stands for those like it that were not drawn (priority sampling).
    cutoff = priorities[order[size]] * images if size < images else 0.0
    counts = np.maximum(weights[indices], cutoff)
    counts /= counts.max()
    totals = weighted_sums(scoring.image_scores(score, subnets, indices), counts)
    scores = totals / weighted_sums(np.ones((1, len(indices))), counts)
    return Survey(subnets, tuple(scores.tolist()), len(indices))


def _next_seed(seeds: np.random.Generator) -> int:
    return int(seeds.integers(2**63))
