"""The evolutionary search for the best subnet of a space within a budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from s4ext.errors import BudgetError, S4Error
from s4ext.search import scoring
from s4ext.search.breeding import Breeder
from s4ext.search.finalists import confirmed
from s4ext.search.racing import Race
from s4ext.search.records import counted
from s4ext.search.results import Candidate, Generation, SearchResult
from s4ext.search.scoring import Meter, Score
from s4ext.space import Budget, SearchSpace, Subnet, Subnets
from s4ext.space.budget import checked_budget
from s4ext.space.encoding import Genes
from s4ext.space.values import checked_integer, checked_seed, is_collection, shown

METHODS = ("evolution", "random", "trades")
MAX_POPULATION = 100_000
MAX_CANDIDATES = 10_000_000


class Evolution:
    """The evolutionary search, for a loop of your own: `ask` for subnets, and `tell` their scores.

    The first generation is random, and each later one is bred from the best so far. If no more
    than `generations * population` subnets fit, each is asked for instead. None comes twice.
    It can be pickled at any point, if `accept` can.

    Args:
        space: where to search.
        budget: what every subnet must fit.
        generations: the most rounds.
        population: the subnets in a round.
        seed: the same seed and scores give the same subnets.
        parents: how many of the best subnets breed.
        method: "evolution"; "random", where no generation is bred; or "trades", whose mutations
            grow one decision and shrink others, for a `start` that already fills the budget.
        start: one subnet or several, to score first. The rest of that generation is bred from them.
        accept: a limit of your own. It is called once with a subnet, before `ask` gives it out.

    Raises:
        S4Error: an argument is wrong.
        BudgetError: nothing fits the budget, a start does not, or `accept` refuses all.

    Example:
        >>> search = Evolution(space, budget, generations=5)
        >>> while subnets := search.ask():
        ...     search.tell(subnets, [my_score(subnet) for subnet in subnets])
        >>> search.result.best
    """

    def __init__(
        self,
        space: SearchSpace,
        budget: Budget,
        generations: int = 20,
        population: int = 50,
        seed: int = 0,
        *,
        parents: int = 10,
        method: str = "evolution",
        start: Subnet | Sequence[Subnet] | None = None,
        accept: Callable[[Subnet], object] | None = None,
    ) -> None:
        scoring.check_space(space)
        scoring.check_callable("accept", accept, optional=True)
        scoring.check_option("method", method, METHODS)
        population = checked_integer("population", population, 1, MAX_POPULATION)
        generations = checked_integer("generations", generations, 1, MAX_CANDIDATES // population)
        self._generations, self._population, self._method = generations, population, method
        self._parents = min(checked_integer("parents", parents, 1), population)
        self._space, self._budget = space, checked_budget(budget)
        starts = [] if start is None else _listed(start)
        for subnet in starts:
            scoring.check_start(subnet, space, self._budget)

        breeding_rng, self._racing_rng = np.random.default_rng(checked_seed(seed)).spawn(2)
        self._breeder = Breeder(space, self._budget, accept, breeding_rng)
        # Counting what fits takes a large table, which a search from a start can do without.
        may_list = not starts or space.num_subnets <= generations * population
        given = self._breeder.given(starts)
        others = self._breeder.everything(generations * population) if may_list else None
        self._everything = None if others is None else np.concatenate([given, others])
        self._index, self._work = 0, 0
        self._done: list[Generation] = []
        self._leaders: list[tuple[Candidate, Genes]] = []
        self._told: dict[Subnet, float] = {}
        self._begin(given)
        if not self._asked:
            tried = self._breeder.tried
            raise BudgetError(f"accept refused all {tried:,} subnets tried within {self._budget}")

    def ask(self) -> Subnets:
        """The subnets of this generation that have no score yet, or none once the search is over.

        Score them in one call if you can, so that they share work.
        """
        return self._asked[[i for subnet, i in self._places.items() if subnet not in self._told]]

    def tell(
        self, subnets: Subnet | Sequence[Subnet], scores: Any, *, subnet_images: int | None = None
    ) -> Generation | None:
        """Record the scores of some or all of the subnets that `ask` gave, in any order.

        Args:
            subnets: one subnet, or several.
            scores: a finite number for each, higher being better; None for one that failed.
            subnet_images: the work that they took, for the record.

        Returns:
            The generation, if this completed it and some subnet has a score by now.

        Raises:
            S4Error: a subnet is not waiting for a score, or a score is wrong. Nothing is recorded.
        """
        subnets = _listed(subnets)
        scores = _listed(scores.tolist() if hasattr(scores, "tolist") else scores)
        if len(scores) != len(subnets):
            raise S4Error(f"tell() got {len(scores)} scores for {len(subnets)} subnets")
        values = scoring.checked_scores([0 if s is None else s for s in scores], subnets)
        work = checked_integer("subnet_images", subnet_images or 0, 0)
        told: dict[Subnet, float] = {}
        for subnet, given, value in zip(subnets, scores, values.tolist(), strict=True):
            if not isinstance(subnet, Subnet) or subnet not in self._places:
                raise S4Error(f"{shown(subnet)} is not among the subnets that ask() last gave")
            if subnet in told or subnet in self._told:
                raise S4Error(f"{subnet} has been told its score already")
            told[subnet] = np.nan if given is None else value
        self._told |= told
        self._work += work
        return self._finish() if told and len(self._told) == len(self._asked) else None

    @property
    def result(self) -> SearchResult:
        """What the complete generations found. Raises `S4Error` while they hold no score."""
        if not self._done:
            raise S4Error("there is no result until tell() has the scores of a whole generation")
        return SearchResult(tuple(self._done), self._everything is not None)

    def _begin(self, starts: Genes) -> None:
        index, size = self._index, self._population
        parents = np.stack([row for _, row in self._leaders]) if self._leaders else starts
        wanted = max(size - len(starts), 0)
        if index == self._generations:
            genes = starts
        elif self._everything is not None:
            genes = self._everything[index * size : (index + 1) * size]
        elif self._method == "random" or not len(parents):
            genes = np.concatenate([starts, self._breeder.samples(wanted)])
        else:
            children = self._breeder.children(parents, wanted, self._method == "trades")
            genes = np.concatenate([starts, children])
        self._asked = Subnets(self._space._encoding, genes)
        self._places = {subnet: place for place, subnet in enumerate(self._asked)}
        self._told, self._work = {}, 0

    def _finish(self) -> Generation | None:
        scores = np.array([self._told[subnet] for subnet in self._places])
        subnets, dropped = self._asked[~np.isnan(scores)], self._asked[np.isnan(scores)]
        costs = counted(self._budget, self._space.family, subnets)
        scored = []
        for place, subnet in enumerate(subnets):
            own = {name: values[place] for name, values in costs.items()}
            sizes = own.pop("params"), own.pop("macs")
            scored.append(Candidate(subnet, self._told[subnet], *sizes, self._index, own))
        leaders = [*self._leaders, *zip(scored, subnets._genes, strict=True)]
        self._leaders = sorted(leaders, key=lambda leader: leader[0].rank)[: self._parents]
        generation = None
        if self._leaders:
            best, work = self._leaders[0][0], self._work or None
            generation = Generation(self._index, best, tuple(scored), dropped, work)
            self._done.append(generation)
        self._index += 1
        self._begin(subnets._genes[:0])
        return generation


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
    start: Subnet | Sequence[Subnet] | None = None,
    racing: bool = True,
    screen: Score | None = None,
    accept: Callable[[Subnet], object] | None = None,
    on_generation: Callable[[Generation], object] | None = None,
) -> SearchResult:
    """Find the subnet with the highest score among those that fit the budget.

    This is a loop over an `Evolution`.

    Args:
        space: where to search.
        budget: what every subnet must fit.
        score: a function from subnets to one finite number each, or an evaluator's scorer.
        generations: the most rounds.
        population: the subnets in a round.
        seed: decides the subnets that are tried, and the order of the images.
        parents: how many of the best subnets breed.
        method: "evolution", "random" or "trades": see `Evolution`.
        start: one subnet or several, to score first and to breed from.
        racing: with a scorer, stop early on a subnet that trails the parents and, except under
            "trades", the Pareto front. It is then left out of `history`.
        screen: a cheaper score, such as an int8 evaluator's scorer. The whole evolution runs on it,
            and `score` then judges the best and the Pareto front. The result holds only those.
        accept: a limit of your own. It is called once with a subnet, before that is scored.
        on_generation: is called with each `Generation` when it ends, with any `screen`'s scores.

    Returns:
        The best subnet, the Pareto front and the history.

    Raises:
        S4Error: an argument or a score is wrong.
        BudgetError: nothing fits the budget, a start does not, or `accept` refuses all.

    Example:
        >>> evolve(space, Budget(params="5M"), evaluator.scorer(data.val)).best
    """
    meter = Meter(score)
    if screen is not None:
        meter = Meter(screen, "screen")
    scoring.check_callable("on_generation", on_generation, optional=True)
    if not isinstance(racing, bool):
        raise S4Error(f"racing must be True or False, not {shown(racing)}")
    options: dict[str, Any] = {"method": method, "start": start, "accept": accept}
    search = Evolution(space, budget, generations, population, seed, parents=parents, **options)
    race = None
    if racing and meter.by_image and search._everything is None:
        race = Race(meter, search._parents, search._racing_rng)
    # Trades all lie at the budget, where there is no front to find.
    fronts = [] if method == "trades" else list({"params": None, **search._budget.limits})

    while subnets := search.ask():
        if race:
            costs = [search._budget.count(space.family, subnets, cost) for cost in fronts]
            sizes = np.array(costs, np.int64)
            scores = race.run(subnets, sizes.reshape(-1, len(subnets)).T)
        else:
            scores = meter(subnets)
        told = [None if np.isnan(value) else value for value in scores]
        generation = search.tell(subnets, told, subnet_images=meter.take_work())
        if generation and on_generation is not None:
            on_generation(generation)
    if screen is None:
        return search.result
    starts = [] if start is None else _listed(start)
    return confirmed(search.result, score, search._parents, fronts, starts)


def _listed(values: Any) -> list[Any]:
    return list(values) if is_collection(values) else [values]
