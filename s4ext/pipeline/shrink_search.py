"""The stages of `s4ext shrink` that score the supernet. One evaluator serves them all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial

from torch import Tensor

from s4ext.config.schema import EvaluateConfig
from s4ext.data.split import Split
from s4ext.errors import BudgetError
from s4ext.pipeline import files
from s4ext.pipeline.files import Record
from s4ext.pipeline.outputs import measured, outputs_of, sizes_of
from s4ext.pipeline.scores import StoredScorer, screen_inputs
from s4ext.pipeline.store import Store
from s4ext.search import Iteration
from s4ext.shrinking import baselines
from s4ext.shrinking.guess import Curves, guess, loss_curves
from s4ext.shrinking.joint import JointGuess, scaled
from s4ext.shrinking.search import LocalSearch
from s4ext.shrinking.sweeps import Judge, best_of
from s4ext.shrinking.tokens import MERGES, merge_harms
from s4ext.space import Budget, SearchSpace, Subnet

SUPERNET = files.NTH_SUPERNET.format(1)
# Of the limit on time, for subnets that stand by. The table is seldom off by more than a tenth.
_SAFER = (0.97, 0.93, 0.87, 0.75)


class Searching:
    """`scorer(n)` scores minus the divergence on the first n validation images."""

    def __init__(
        self, store: Store, plan: LocalSearch, scorer: Callable[[int], StoredScorer], errors: Curves
    ) -> None:
        self._store, self._plan = store, plan
        self._few, self._all = scorer(plan.few), scorer(plan.images)
        self._judge = Judge(self._all, plan.few)
        self._inputs = self._all.inputs | {"few": plan.few, "budget": plan.budget.identity()}

        def compute(_: object) -> Record:
            store.progress.advance("Measure each cut")
            return loss_curves(plan.whole, errors, self._few)

        with store.clock.stage("guess"):
            self._curves = store.stage(
                "curves", self._few.inputs, compute, "Measure each cut"
            ).record
            store.progress.advance("Guess")
            self._guess = self._guessed(plan.budget, self._judge)

    def searched(self, settings: EvaluateConfig) -> tuple[Subnet, Record]:
        """The winner, and the fields of result.json on how it was found."""
        store, plan = self._store, self._plan
        inputs = self._inputs | {"method": plan.method, "iterations": plan.iterations}
        with store.clock.stage("explore"):
            moved = store.stage("exploration", inputs, self._explore, "Explore").record
        exploration = moved["exploration"]
        store.log("exploration", "exploration", {"exploration": exploration})

        def compute(_: object) -> Record:
            advance = partial(store.progress.advance, "Search")
            advance()
            space = SearchSpace.from_dict(plan.whole.family, moved["space"])
            start, work = Subnet.from_dict(moved["start"]), plan.work - moved["work"]
            with self._all.screen(settings) as screen:
                found = plan.evolved(space, start, self._all, work, advance, screen)
            return found.to_dict() | {"subnet_images": moved["work"] + found.subnet_images}

        inputs |= {"work": plan.work, "population": plan.population} | screen_inputs(settings)
        with store.clock.stage("search"):
            search = dict(store.stage("search", inputs, compute, "Search").record)
        store.log("search", "search", {"weights": SUPERNET, "search": search})
        best = Subnet.from_dict(search.pop("best")["subnet"])
        search |= {"weights": SUPERNET, "images": plan.images, "guess": self._guess.to_dict()}
        return best, exploration | {"search": search}

    def baselines(self, wanted: Collection[str]) -> dict[str, Subnet]:
        """The better even cut of those at the full width and at the guess's, if one fits."""
        if "even cut" not in wanted:
            return {}
        whole, widths = self._plan.whole, (self._plan.whole.largest, self._guess)
        self._store.progress.advance("Cut evenly")
        cuts = baselines.even_cuts(whole, self._plan.budget, [each.embed_dim for each in widths])
        return {"even cut": best_of(self._judge.quick, *cuts)} if cuts else {}

    def standing_by(self, subnets: Iterable[Subnet]) -> list[Subnet]:
        """For a winner that misses its time: these, and some faster guesses, the best first."""
        found = [*subnets, self._guess]
        for number, share in enumerate(_SAFER):
            self._store.progress.advance("Guess faster models", number, len(_SAFER))
            with suppress(BudgetError):
                found.append(self._faster(scaled(self._plan.budget, share, ["latency"])))
        return sorted(dict.fromkeys(found), key=lambda each: -self._judge.quick([each])[0])

    def curve(self, shares: Sequence[float], val: Split, reference: Tensor) -> list[Record]:
        """The guesses for these shares of the limited cost, where any subnet is that small."""
        store, whole, given = self._store, self._plan.whole, self._plan.budget
        cost = "latency" if given.latency_table else next(iter(given.limits))
        images = val.take(slice(self._plan.images))

        def point(budget: Budget, _: object) -> Record:
            subnet = self._guessed(budget, self._judge.quick)
            outputs = outputs_of(store.ranks, self._all.evaluator, subnet, images)
            found = measured(whole.family, images, outputs, reference.__getitem__)
            return sizes_of(whole.family, subnet) | {
                k: found[k] for k in ("accuracy", "divergence")
            }

        points = []
        for number, share in enumerate(shares):
            store.progress.advance("Try other sizes", number, len(shares))
            limit = max(int(share * given.count(whole.family, whole.largest, cost)), 1)
            limits: Record = {cost: limit, "latency_table": given.latency_table}
            with suppress(BudgetError):
                inputs = self._inputs | {"budget": (budget := Budget(**limits)).identity()}
                points.append(store.stage("point", inputs, partial(point, budget)).record)
        return points

    def _guessed(self, budget: Budget, score: Judge) -> Subnet:
        return guess(self._plan.whole, self._curves, budget, score)

    def _faster(self, budget: Budget) -> Subnet:
        return self._guessed(budget, self._judge.quick)

    def _start_in(self, space: SearchSpace) -> Subnet:
        return self._plan.guess_in(space, self._curves, self._judge.quick)

    def _explore(self, _: object) -> Record:
        store, plan, done = self._store, self._plan, list[Iteration]()

        def on_iteration(iteration: Iteration) -> None:
            done.append(iteration)
            number, record = len(done), iteration.to_dict()
            store.log("iteration", f"iteration {number}", {"number": number, "iteration": record})
            store.progress.explored(number, record)
            if iteration.direction and number < plan.iterations:
                store.progress.advance(f"Measure gradient {number + 1}")

        if plan.iterations and plan.method != "fixed":
            store.progress.advance("Measure gradient 1")
        found = plan.explored(self._guess, self._all, on_iteration)
        start = found.subnet or self._start_in(found.space)
        return {
            "exploration": found.to_dict(),
            "space": found.space.to_dict(),
            "start": start.to_dict(),
            "work": found.subnet_images,
        }


class JointSearching(Searching):
    """The same where subnets also choose their image size, their merges or both."""

    def __init__(
        self, store: Store, plan: LocalSearch, scorer: Callable[[int], StoredScorer], errors: Curves
    ) -> None:
        super().__init__(store, plan, scorer, errors)
        self._inputs |= {"space": plan.whole.to_dict()}
        with store.clock.stage("guess"):
            self._alone = self._joint.alone(plan.budget, self._judge)
            self._guess = best_of(self._judge, self._guess, *self._alone.values())

    def searched(self, settings: EvaluateConfig) -> tuple[Subnet, Record]:
        """Any change of a merge changes which tokens meet, so a small lead is mostly luck."""
        best, record = super().searched(settings)
        with self._store.clock.stage("search"):
            is_clear = self._judge.leads(best, self._guess)
        record["search"]["guess_stands"] = not is_clear
        return best if is_clear else self._guess, record

    def baselines(self, wanted: Collection[str]) -> dict[str, Subnet]:
        alone = {name: subnet for name, subnet in self._alone.items() if name in wanted}
        return alone | super().baselines(wanted)

    @cached_property
    def _joint(self) -> JointGuess:
        whole = self._plan.whole
        harms = merge_harms(whole, self._few) if MERGES in whole.dimensions else []
        return JointGuess(whole, self._curves, harms)

    def _guessed(self, budget: Budget, score: Judge) -> Subnet:
        return self._joint.best(budget, self._judge.quick, score)

    def _faster(self, budget: Budget) -> Subnet:
        with suppress(BudgetError):
            return self._joint.fewer_tokens(self._guess, budget, self._judge.quick, self._guess)
        return super()._faster(budget)

    def _start_in(self, space: SearchSpace) -> Subnet:
        drawn = space.sample(self._plan.population, self._plan.seed, self._plan.budget)
        return drawn[int(self._few(drawn).argmax())]
