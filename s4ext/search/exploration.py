"""Moves a search space, step by step, towards higher scores within a budget."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from s4ext.errors import S4Error
from s4ext.evaluation.by_class import weighted_sums
from s4ext.search import scoring
from s4ext.search.direction import (
    MOVES,
    RuleOut,
    choose_among_many,
    choose_move,
    lists_neighbors,
    ruled_out_moves,
)
from s4ext.search.gradient import MAX_SAMPLES, accuracy_gradient, check_gradient_arguments
from s4ext.search.local import Climb
from s4ext.search.reasons import reason_for
from s4ext.search.records import counted, listed_choices, listed_reasons, named
from s4ext.search.s3 import THRESHOLD, s3_gradient, s3_move
from s4ext.search.scoring import Meter, Score
from s4ext.space import Budget, Direction, SearchSpace, Subnet, Subnets
from s4ext.space.budget import checked_budget
from s4ext.space.chain.table import Estimate
from s4ext.space.moves import shifted
from s4ext.space.values import checked_integer, checked_seed, shown

METHODS = ("s4", "s3", "s3-backtrack", "fixed")

_SURVEY = 300
_SURVEY_SHARE = 0.1
_MIN_SURVEY_IMAGES = 200


@dataclass(frozen=True)
class Survey:
    """Random subnets of a whole space, scored to show how the space does. It decides nothing."""

    subnets: Subnets
    scores: tuple[float, ...] = field(repr=False)
    images: int | None
    """The size of the slice behind each score. None for a plain function, which scores in full."""
    budget: Budget = field(repr=False)

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    def to_dict(self) -> dict[str, Any]:
        family = self.subnets._encoding.family
        return {
            "images": self.images,
            "mean": self.mean,
            "scores": list(self.scores),
            "fits": self.budget.allows(family, self.subnets).tolist(),
            **counted(self.budget, family, self.subnets),
        }


@dataclass(frozen=True)
class Iteration:
    """What was measured in one space, and what followed. A direction has a step for each axis.

    Attributes:
        space: where it measured.
        share_within: the share of its random subnets that fit the budget. Under S3 it can be 0.
        gradient: the score gained per step along each axis: under S3, the E-T score.
        standard_error: that of each axis's gain.
        direction: the move. None where the exploration stopped, and all 0 where a start subnet
            stayed for more images.
        stop_reason: None if it went on. Else "no_legal_neighbor", "zero_gradient", "no_ascent",
            "revisit", "no_gain" or "below_threshold".
        reason: a sentence on why it moved as it did, or stopped.
        cosine: between the gradient and the best legal direction. None under S3, or from a start
            subnet.
        confidence: the share of bootstrap draws that pick the same legal neighbour, or likewise
            pick none. From a start subnet: the chance that more images would judge the move as
            these did.
        preferred: where the gradient would lead with no budget and nothing ruled out.
        blocked: the neighbours that the family can build but the budget rules out. This and
            `ruled_out` are empty if more than 8 axes can move, or from a start subnet.
        ruled_out: the neighbours that `rule_out` or the space's limits forbid, with the reasons.
        survey: the scores of random subnets, if any were asked for.
        subnet: where the gradient was measured, if S4 had a start subnet. `direction` is then its
            move.
        subnet_images: the work done: images run, summed over subnets. None for a plain function.
    """

    space: SearchSpace
    share_within: float
    gradient: dict[str, float]
    standard_error: dict[str, float]
    direction: Direction | None
    stop_reason: str | None
    reason: str = field(compare=False)
    cosine: float | None
    confidence: float
    preferred: Direction | None
    blocked: tuple[Direction, ...] = field(repr=False)
    ruled_out: dict[Direction, str] = field(repr=False)
    survey: Survey | None = field(repr=False)
    subnet: Subnet | None = field(repr=False)
    subnet_images: int | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "space": listed_choices(self.space),
            "share_within": self.share_within,
            **({"share_is_estimate": True} if isinstance(self.share_within, Estimate) else {}),
            "gradient": dict(self.gradient),
            "standard_error": dict(self.standard_error),
            "direction": named(self.space, self.direction),
            "stop_reason": self.stop_reason,
            "reason": self.reason,
            "cosine": self.cosine,
            "confidence": self.confidence,
            "preferred": named(self.space, self.preferred),
            "blocked": [named(self.space, direction) for direction in self.blocked],
            "ruled_out": listed_reasons(self.space, self.ruled_out),
            "survey": None if self.survey is None else self.survey.to_dict(),
            "subnet": None if self.subnet is None else self.subnet.to_dict(),
            "subnet_images": self.subnet_images,
        }


@dataclass(frozen=True)
class Exploration:
    """The path that a space took.

    Attributes:
        space: the space to search: `reached`, unless backtracking left that.
        iterations: one for each space that was measured, in order.
        stop_reason: that of the last iteration, or "iterations" if none of them stopped, or
            "fixed".
        method: as given to `explore`.
        reached: where the moves ended. `fit` has not seen it if the last iteration moved.
        backtracks: the steps from `reached` back to `space`.
        fits: whether any subnet of `space` fits the budget. Only "s3" can end where none does.
        subnet: where S4 took `start`; under other methods, `start` itself if `space` holds it. Else
            None.
    """

    space: SearchSpace
    iterations: tuple[Iteration, ...]
    stop_reason: str
    method: str
    reached: SearchSpace = field(repr=False)
    backtracks: int
    fits: bool
    subnet: Subnet | None = field(repr=False)

    @property
    def subnet_images(self) -> int:
        """The work of all iterations. A plain function's counts as 0."""
        return sum(iteration.subnet_images or 0 for iteration in self.iterations)

    def to_dict(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "space": listed_choices(self.space),
            "fits": self.fits,
            "reached": listed_choices(self.reached),
            "backtracks": self.backtracks,
            "subnet": None if self.subnet is None else self.subnet.to_dict(),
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
    survey: int | None = None,
    threshold: float = THRESHOLD,
    start: Subnet | None = None,
    images: int | None = None,
    rule_out: RuleOut | None = None,
    on_iteration: Callable[[Iteration], object] | None = None,
) -> Exploration:
    """Move a space up the gradient of its score, one step at a time, within a budget.

    Args:
        space: where to start.
        budget: what the spaces on the way must fit.
        fit: gives the score for a space's subnets, as a rule by training a supernet.
        method: "s4", or a baseline. "s3" moves each axis whose slope passes `threshold`, whatever
            the budget; "s3-backtrack" then returns to the latest space in which something fits;
            "fixed" stays where it is.
        iterations: the most moves.
        samples: how many random subnets a gradient averages over.
        seed: decides those subnets, and the images.
        estimator: "default", or "paper", which runs every variant on all images.
        move: "cosine" is the paper's choice of a neighbour. "steepest" prefers any that climbs the
            axis with the largest gain, at whatever cost to the others.
        survey: how many random subnets each iteration scores, only for the record. The default is
            300, or 0 with a `start`.
        threshold: the least gain a step for which S3 moves an axis.
        start: a good subnet that fits. S4 then measures at that subnet alone, and moves it while
            its score rises, with the space following. `samples`, `estimator` and `move` are unused.
        images: how many of a scorer's images a gradient runs on, others each time. By default all.
        rule_out: forbids a space by returning the reason, and allows it by returning None.
        on_iteration: is called with each `Iteration` when it ends.

    Returns:
        The path that the space took, and the space to search.

    Raises:
        S4Error: an argument is wrong. All are checked before the first `fit`.
        BudgetError: the start does not fit the budget.

    Example:
        >>> found = explore(space, budget, lambda _: scorer, start=guess, images=64)
        >>> evolve(found.space, budget, scorer, method="trades", start=found.subnet)
    """
    check_gradient_arguments(space, samples, estimator)
    budget = checked_budget(budget)
    scoring.check_callable("fit", fit)
    scoring.check_callable("on_iteration", on_iteration, optional=True)
    scoring.check_callable("rule_out", rule_out, optional=True)
    scoring.check_option("method", method, METHODS)
    scoring.check_option("move", move, MOVES)
    checked_integer("iterations", iterations, 0)
    survey = (0 if start else _SURVEY) if survey is None else survey
    checked_integer("survey", survey, 0, MAX_SAMPLES)
    images = None if images is None else checked_integer("images", images, 1)
    if isinstance(threshold, bool) or not (isinstance(threshold, Real) and float(threshold) >= 0):
        raise S4Error(f"threshold must be a number of at least 0, not {shown(threshold)}")
    if move == "steepest" and not lists_neighbors(space):
        raise S4Error("move='steepest' lists every neighbour, and this space has too many axes")
    seeds = np.random.default_rng(checked_seed(seed))
    if start is None:
        space.check_legal(budget)
    else:
        scoring.check_start(start, space, budget)
    if rule_out and (reason := rule_out(space)):
        raise S4Error(f"the start space is ruled out: {reason}")
    if method == "fixed":
        return _ended(method, [], space, start, budget, "fixed")

    climb = Climb(space, budget, start, rule_out) if start and method == "s4" else None
    slice_seed = _next_seed(seeds)
    done: list[Iteration] = []
    for index in range(iterations):
        gradient_seed, survey_seed = _next_seed(seeds), _next_seed(seeds)
        meter = sliced = Meter(fit(space), "what fit returns")
        if images and images < len(meter.images):
            order = np.random.default_rng(slice_seed).permutation(meter.images)
            sliced = meter.limited_to(np.roll(order, -index * images)[:images])
        ruled_out = {} if climb else ruled_out_moves(space, rule_out)
        if climb:
            gradient, step = climb.step(meter, sliced)
        elif method == "s4":
            gradient = accuracy_gradient(space, sliced, samples, gradient_seed, estimator)
            visited = [past.space for past in done]
            if lists_neighbors(space):
                step = choose_move(space, budget, gradient, visited, ruled_out, move)
            else:
                step = choose_among_many(space, budget, gradient, visited, rule_out)
        else:
            gradient = s3_gradient(space, budget, sliced, samples, gradient_seed)
            step = s3_move(gradient, threshold, partial(_is_possible, space, rule_out))
        sample = space.sample(survey, survey_seed) if survey else None
        done.append(
            Iteration(
                space,
                space.share_within(budget),
                gradient.gain,
                gradient.standard_error,
                reason=reason_for(space, step, gradient.gain, ruled_out, is_tried=bool(climb)),
                ruled_out=ruled_out,
                survey=_survey(sample, budget, meter, slice_seed) if sample else None,
                subnet=start if climb else None,
                subnet_images=meter.take_work(),
                **vars(step),
            )
        )
        # The score may hold a supernet, which must not stay in memory beside the next one.
        del meter, sliced
        if on_iteration is not None:
            on_iteration(done[-1])
        if step.direction is None:
            return _ended(method, done, space, start, budget, str(step.stop_reason))
        space, start = (
            (climb.space, climb.subnet) if climb else (space.shifted(step.direction), start)
        )
    return _ended(method, done, space, start, budget, "iterations")


def _is_possible(space: SearchSpace, rule_out: RuleOut | None, direction: Direction) -> bool:
    moved = shifted(space, direction)
    return moved is not None and not (rule_out and rule_out(moved))


def _ended(
    method: str,
    done: list[Iteration],
    reached: SearchSpace,
    subnet: Subnet | None,
    budget: Budget,
    stop_reason: str,
) -> Exploration:
    way_back = [reached, *(past.space for past in reversed(done) if past.direction)]
    fits = [space.share_within(budget) > 0 for space in way_back]
    # Something fits in the start space, so the way back ends there at the latest.
    steps = fits.index(True) if method == "s3-backtrack" else 0
    space = way_back[steps]
    subnet = subnet if subnet in space else None
    return Exploration(space, tuple(done), stop_reason, method, reached, steps, fits[steps], subnet)


def _survey(subnets: Subnets, budget: Budget, meter: Meter, slice_seed: int) -> Survey:
    """Every iteration uses the same images, so that their surveys can be compared."""
    images, weights = len(meter.images), meter.weights
    size = max(round(images * _SURVEY_SHARE), _MIN_SURVEY_IMAGES)
    # Images are drawn by weight, so that a balanced score's slice does not miss a rare class.
    ranks = np.argsort(np.random.default_rng(slice_seed).permutation(images)) + 1
    priorities = weights / ranks
    order = np.argsort(-priorities, kind="stable")
    indices = np.sort(order[:size])
    # An image stands for those like it that were not drawn (priority sampling).
    cutoff = priorities[order[size]] * images if size < images else 0.0
    counts = np.maximum(weights[indices], cutoff)
    counts /= counts.max()
    totals = weighted_sums(meter.image_scores(subnets, indices), counts)
    scores = totals / weighted_sums(np.ones((1, len(indices))), counts)
    return Survey(subnets, tuple(scores.tolist()), len(indices) if meter.by_image else None, budget)


def _next_seed(seeds: np.random.Generator) -> int:
    return int(seeds.integers(2**63))
