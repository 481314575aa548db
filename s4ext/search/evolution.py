"""The evolutionary search for the best subnet of a space within a budget."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from s4ext.errors import BudgetError, S4Error
from s4ext.search import scoring
from s4ext.search.breeding import Breeder
from s4ext.search.pareto import pareto_front
from s4ext.search.racing import Race
from s4ext.search.scoring import ImageScorer, Score
from s4ext.space import Budget, SearchSpace, Subnet, Subnets, count
from s4ext.space.budget import checked_budget
from s4ext.space.encoding import Genes
from s4ext.space.values import checked_integer, checked_seed, shown

METHODS = ("evolution", "random")
MAX_POPULATION = 100_000
MAX_CANDIDATES = 10_000_000


@dataclass(frozen=True)
class Candidate:
    """A subnet with its full score."""

    subnet: Subnet
    score: float
    params: int
    macs: int
    generation: int

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "subnet": self.subnet.to_dict()}


@dataclass(frozen=True)
class Generation:
    """One round of the search."""

    index: int
    best: Candidate
    """The best so far."""
    scored: tuple[Candidate, ...] = field(repr=False)
    dropped: Subnets = field(repr=False)
    """Those that racing stopped early. They have no score."""
    subnet_images: int | None
    """The work done: images run, summed over subnets. None for a plain function."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "best_score": self.best.score,
            "scored": len(self.scored),
            "dropped": len(self.dropped),
            "subnet_images": self.subnet_images,
        }


@dataclass(frozen=True, repr=False)
class SearchResult:
    """What `evolve` found. Every score in it is a full one."""

    generations: tuple[Generation, ...]
    exhaustive: bool
    """Whether the space was small enough to score every subnet that fits."""

    @property
    def winner(self) -> Candidate:
        """The highest score. A tie goes to fewer parameters."""
        return self.generations[-1].best

    @property
    def best(self) -> Subnet:
        return self.winner.subnet

    @property
    def score(self) -> float:
        return self.winner.score

    @property
    def history(self) -> tuple[Candidate, ...]:
        """All candidates that were scored in full, in order."""
        return tuple(candidate for each in self.generations for candidate in each.scored)

    @property
    def pareto(self) -> tuple[Candidate, ...]:
        """Those of `history` that outscore all with no more parameters, smallest first."""
        by_size = sorted(self.history, key=lambda c: (c.params, _rank(c)))
        return tuple(pareto_front(by_size, lambda candidate: candidate.score))

    def to_dict(self) -> dict[str, Any]:
        return {
            "best": self.winner.to_dict(),
            "exhaustive": self.exhaustive,
            "generations": [generation.to_dict() for generation in self.generations],
            "pareto": [candidate.to_dict() for candidate in self.pareto],
            "history": [candidate.to_dict() for candidate in self.history],
        }

    def __repr__(self) -> str:
        return f"SearchResult(best={self.best}, score={self.score}, params={self.winner.params:_})"


def evolve(
    space: SearchSpace,
    budget: Budget,
    score: Score,
    generations: int = 20,
    population: int = 50,
    seed: int = 0,
    *,
    parents: int = 10,
    method: str = "evolution",
    racing: bool = True,
    accept: Callable[[Subnet], object] | None = None,
    on_generation: Callable[[Generation], object] | None = None,
) -> SearchResult:
    """Find the subnet with the highest score among those that fit the budget.

    The first generation is random, and each later one is bred from the best `parents` so far;
    with `method="random"` all are random. If no more than `generations * population` subnets fit,
    each is scored in full instead. No subnet is scored twice.

    `racing` stops scoring candidates that trail both the parents and the Pareto front, which
    leaves them out of `history`; it needs an `ImageScorer`. `accept(subnet)` adds a limit of the
    caller's own, and is asked once about a subnet, before that is scored.
    """
    scoring.check_space(space)
    scoring.check_callable("score", score)
    scoring.check_callable("accept", accept, optional=True)
    scoring.check_callable("on_generation", on_generation, optional=True)
    scoring.check_option("method", method, METHODS)
    population = checked_integer("population", population, 1, MAX_POPULATION)
    generations = checked_integer("generations", generations, 1, MAX_CANDIDATES // population)
    parents = min(checked_integer("parents", parents, 1), population)
    if not isinstance(racing, bool):
        raise S4Error(f"racing must be True or False, not {shown(racing)}")
    breeding_rng, racing_rng = np.random.default_rng(checked_seed(seed)).spawn(2)

    budget = checked_budget(budget)
    breeder = Breeder(space, budget, accept, breeding_rng)
    everything = breeder.everything(generations * population)
    race = None
    if racing and everything is None and isinstance(score, ImageScorer):
        race = Race(score, parents, racing_rng)

    done: list[Generation] = []
    leaders: list[tuple[Candidate, Genes]] = []
    for index in range(generations):
        if everything is not None:
            genes = everything[index * population : (index + 1) * population]
        elif method == "random" or not leaders:
            genes = breeder.samples(population)
        else:
            genes = breeder.children(np.stack([row for _, row in leaders]), population)
        if not len(genes):
            break

        subnets = Subnets(space._encoding, genes)
        scores, work = _run(subnets, score, race, budget)
        finished = ~np.isnan(scores)
        scored = _candidates(space, subnets[finished], scores[finished].tolist(), index)
        leaders += zip(scored, genes[finished], strict=True)
        leaders = sorted(leaders, key=lambda leader: _rank(leader[0]))[:parents]
        done.append(Generation(index, leaders[0][0], scored, subnets[~finished], work))
        if on_generation is not None:
            on_generation(done[-1])

    if not done:
        raise BudgetError(f"accept refused all {breeder.tried:,} subnets tried within {budget}")
    return SearchResult(tuple(done), everything is not None)


def _run(
    subnets: Subnets, score: Score, race: Race | None, budget: Budget
) -> tuple[np.ndarray, int | None]:
    """Full scores, with NaN for a dropped subnet, and the subnet-images that they took."""
    if race is not None:
        measures = ("params", "macs") if budget.macs else ("params",)
        sizes = [count(subnets._encoding.family, subnets, what) for what in measures]
        outcome = race.run(subnets, np.stack(sizes, axis=1))
        return outcome.scores, int(outcome.images.sum())
    work = len(subnets) * scoring.num_images(score) if isinstance(score, ImageScorer) else None
    return scoring.scores(score, subnets), work


def _candidates(
    space: SearchSpace, subnets: Subnets, scores: list[float], generation: int
) -> tuple[Candidate, ...]:
    params, macs = (count(space.family, subnets, what).tolist() for what in ("params", "macs"))
    rows = zip(subnets, scores, params, macs, strict=True)
    return tuple(Candidate(*row, generation) for row in rows)


def _rank(candidate: Candidate) -> tuple[float, int, int]:
    return -candidate.score, candidate.params, candidate.macs
