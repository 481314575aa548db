"""The stages of `s4ext shrink` that score the supernet. One evaluator serves them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from s4ext.data.split import Split
from s4ext.pipeline import files
from s4ext.pipeline.files import Record
from s4ext.pipeline.outputs import measured, outputs_of, sizes_of
from s4ext.pipeline.scores import StoredScorer
from s4ext.pipeline.store import Store
from s4ext.search import Iteration
from s4ext.shrinking import baselines
from s4ext.shrinking.guess import Curves, guess, loss_curves
from s4ext.shrinking.search import LocalSearch
from s4ext.space import Budget, SearchSpace, Subnet, count

SUPERNET = files.NTH_SUPERNET.format(1)


class Searching:
    """`scorer(n)` scores minus the divergence on the first n validation images."""

    def __init__(
        self, store: Store, plan: LocalSearch, scorer: Callable[[int], StoredScorer], errors: Curves
    ) -> None:
        self._store, self._plan = store, plan
        self._few, self._all = scorer(plan.few), scorer(plan.images)
        self._inputs = self._all.inputs | {"few": plan.few, "budget": plan.budget.to_dict()}

        def compute(_: object) -> Record:
            store.progress.advance("Measure each cut")
            return loss_curves(plan.whole, errors, self._few)

        with store.clock.stage("guess"):
            self._curves = store.stage(
                "curves", self._few.inputs, compute, "Measure each cut"
            ).record
            store.progress.advance("Guess")
            self._guess = guess(plan.whole, self._curves, plan.budget, self._all)

    def searched(self) -> tuple[Subnet, Record]:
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
            found = plan.evolved(space, start, self._all, work, advance)
            return found.to_dict() | {"subnet_images": moved["work"] + found.subnet_images}

        inputs |= {"work": plan.work, "population": plan.population}
        with store.clock.stage("search"):
            search = dict(store.stage("search", inputs, compute, "Search").record)
        store.log("search", "search", {"weights": SUPERNET, "search": search})
        best = Subnet.from_dict(search.pop("best")["subnet"])
        search |= {"weights": SUPERNET, "images": plan.images, "guess": self._guess.to_dict()}
        return best, exploration | {"search": search}

    def even_cut(self) -> Subnet:
        """The better of those at the full width and at the guess's."""
        whole, widths = self._plan.whole, (self._plan.whole.largest, self._guess)
        self._store.progress.advance("Cut evenly")
        cuts = baselines.even_cuts(whole, self._plan.budget, [each.embed_dim for each in widths])
        return cuts[int(self._few(cuts).argmax())]

    def curve(self, shares: Sequence[float], val: Split, reference: Tensor) -> list[Record]:
        """The guesses for these shares of the limited cost, where any subnet is that small."""
        store, whole, cost = self._store, self._plan.whole, next(iter(self._plan.budget.limits))
        images = val.take(slice(self._plan.images))

        def point(budget: Budget, _: object) -> Record:
            subnet = guess(whole, self._curves, budget, self._few)
            outputs = outputs_of(store.ranks, self._all.evaluator, subnet, images)
            found = measured(whole.family, images, outputs, reference.__getitem__)
            return sizes_of(whole.family, subnet) | {
                k: found[k] for k in ("accuracy", "divergence")
            }

        points = []
        for number, share in enumerate(shares):
            store.progress.advance("Try other sizes", number, len(shares))
            limit = max(int(share * count(whole.family, whole.largest, cost)), 1)
            limits: Record = {cost: limit}
            if (budget := Budget(**limits)).allows(whole.family, whole.smallest):
                inputs = self._inputs | {"budget": budget.to_dict()}
                points.append(store.stage("point", inputs, partial(point, budget)).record)
        return points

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
        start = found.subnet or plan.guess_in(found.space, self._curves, self._few)
        return {
            "exploration": found.to_dict(),
            "space": found.space.to_dict(),
            "start": start.to_dict(),
            "work": found.subnet_images,
        }
