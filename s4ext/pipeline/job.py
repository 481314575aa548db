"""The stages of a run, in order: explore, search, retrain, test."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from s4ext.config.schema import Config
from s4ext.data import Data
from s4ext.devices import dtype_name
from s4ext.evaluation import ClassAccuracy, Evaluator
from s4ext.evaluation.features import keeping_features
from s4ext.pipeline import files
from s4ext.pipeline.clock import Clock
from s4ext.pipeline.delivery import Validated, deliver_inherited, inherited_is_better, undo_delivery
from s4ext.pipeline.doubts import at_chance, noisy_direction
from s4ext.pipeline.folder import claimed
from s4ext.pipeline.journal import Journal, Record
from s4ext.pipeline.migration import format_1_header
from s4ext.pipeline.networks import Networks
from s4ext.pipeline.preflight import check_batches
from s4ext.pipeline.preparation import Setup, beyond_weights, set_up
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.result import Outcome, Winner
from s4ext.pipeline.saved import load_for_run
from s4ext.pipeline.scores import JournalledScorer
from s4ext.pipeline.scoring_stages import searched
from s4ext.ranks import ALONE, Ranks
from s4ext.search import Exploration, Iteration, explore
from s4ext.space import SearchSpace, Subnet
from s4ext.supernet import Model, Supernet


def run_job(config: Config, out: Path, progress: Progress, ranks: Ranks = ALONE) -> dict[str, Any]:
    """Do whatever `out` does not hold yet, and return the contents of its result.json.

    A model at chance is kept like any other, and the result's "failure" says so.
    """
    format_1 = ranks.from_first(partial(format_1_header, out))
    with ranks.together():
        setup, clock = set_up(config, ranks=ranks, format_1=format_1), Clock()
    with claimed(out, setup.resolved(), setup.device.type, ranks) as folder:
        with clock.stage("load_data"):
            with ranks.together():
                data = load_for_run(setup, progress, format_1)
                recipes = {"train": config.train, "retrain": config.retrain}
                check_batches(setup.space, setup.device, len(data.train), recipes, ranks)
                weights = setup.borrowed_weights()
            header = folder.begin(data, weights, dtype_name(setup.dtype))
            journal = Journal(out / files.JOURNAL, ranks)
        # Scores are compared with each other, so another machine keeps to the first one's type.
        setup = replace(setup, dtype=getattr(torch, header["dtype"]))
        if result := folder.stored_result():
            progress.reused("The whole run")
            return result
        networks = Networks(setup, data, out, journal, clock, progress)
        result = _Job(setup, data, out, networks, journal, clock, progress).run().to_dict()
        folder.store_result(result)
        return result


@dataclass
class _Fitted:
    """A trained supernet, ready to score."""

    supernet: Supernet
    val: JournalledScorer


def _validated(val: JournalledScorer, subnet: Subnet) -> Validated:
    found = val.by_class([subnet])
    scores = val([subnet]) if val.metric == "loss" else getattr(found, val.metric)
    return Validated(float(scores[0]), found)


class _Job:
    def __init__(
        self,
        setup: Setup,
        data: Data,
        folder: Path,
        networks: Networks,
        journal: Journal,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._setup, self._config, self._data, self._networks = setup, setup.config, data, networks
        self._journal, self._clock, self._progress = journal, clock, progress
        self._folder = folder
        self._fitted: _Fitted | None = None
        self._prepared_weights = ExitStack()
        self._warnings: dict[str, str] = {}

    def run(self) -> Outcome:
        with keeping_features(), self._prepared_weights:
            with self._clock.stage("explore"):
                exploration = self._explore()
            winner = self._winner(exploration.space) if exploration.fits else None
        assert self._fitted and self._fitted.val.latest
        return Outcome(
            budget=self._setup.budget,
            metric=self._config.search.metric,
            data=self._data,
            exploration=exploration,
            winner=winner,
            evaluator=self._fitted.val.latest,
            trainings=list(self._networks.records.values()),
            seconds=self._clock.seconds,
            warnings=list(self._warnings.values()),
        )

    def _explore(self) -> Exploration:
        done: list[Iteration] = []

        def fit(space: SearchSpace) -> JournalledScorer:
            scorer = self._fit(space).val
            self._progress.advance(f"Measure gradient {len(done) + 1}")
            return scorer

        def on_iteration(iteration: Iteration) -> None:
            done.append(iteration)
            number = len(done)
            fields = {"number": number, "iteration": iteration.to_dict()}
            self._journal.append("iteration", f"iteration {number}", fields)
            self._progress.explored(number, iteration)
            if survey := iteration.survey:
                self._doubt_supernet(survey.subnets[survey.scores.index(max(survey.scores))])
            self._warn(f"space {number}", noisy_direction(iteration, self._config.explore))

        return explore(
            self._setup.space,
            self._setup.budget,
            fit,
            seed=self._config.seed,
            rule_out=partial(beyond_weights, self._setup.pretrained),
            on_iteration=on_iteration,
            **self._config.explore.arguments(),
        )

    def _winner(self, space: SearchSpace) -> Winner:
        folder, journal, ranks = self._folder, self._journal, self._setup.ranks
        with self._clock.stage("search"):
            fitted = self._fit(space)
            search = self._search(fitted)
        subnet = Subnet.from_dict(search["best"]["subnet"])
        with self._clock.stage("test"):
            inherited = Validated(search["best"]["score"], self._doubt_supernet(subnet))
            on_test = self._scorer(fitted.val.evaluator, fitted.val.weights, "test")
            inherited_test_accuracy = float(on_test.accuracy([subnet])[0])
        self._prepared_weights.close()
        with self._clock.stage("retrain"):
            undo_delivery(folder, journal, ranks)
            model, weights = self._networks.final_model(subnet, fitted.supernet)
        with self._clock.stage("test"):
            self._progress.advance("Test the final model")
            retrained = _validated(self._as_exported(model, weights, "val"), subnet)
            if keeps_inherited := inherited_is_better(inherited, retrained):
                model = fitted.supernet.extract(subnet)
                weights = deliver_inherited(model, folder, journal, ranks)
            test = self._as_exported(model, weights, "test").by_class([subnet])
        return Winner(
            search | {"weights": fitted.val.weights["key"]},
            inherited,
            retrained,
            keeps_inherited,
            inherited_test_accuracy,
            test,
        )

    def _search(self, fitted: _Fitted) -> Record:
        """A search that has ended stands, since its winner may be days into its retraining."""
        key, digest = fitted.val.weights["key"], fitted.val.weights["sha256"]
        record = self._journal.get("search")
        if record and (record["weights"], record.get("sha256", digest)) == (key, digest):
            calls = self._journal.of_kind("scores")
            self._clock.add(sum(call["seconds"] for call in calls if call["stage"] == "search"))
            self._progress.reused("Search")
            return record["search"]
        space, budget = fitted.supernet.space, self._setup.budget
        search = searched(space, budget, fitted.val, self._config, self._progress).to_dict()
        fields = {"weights": key, "sha256": digest, "search": search}
        return self._journal.append("search", "search", fields)["search"]

    def _as_exported(self, model: Model, weights: Record, split: str) -> JournalledScorer:
        """As its users will run it, so that they get the same figure."""
        return self._scorer(Evaluator(model, torch.float32, "torch"), weights, split)

    def _doubt_supernet(self, best: Subnet) -> ClassAccuracy:
        assert self._fitted
        found = self._fitted.val.by_class([best])
        number = self._networks.number(self._fitted.supernet.space)
        self._warn(f"supernet {number}", at_chance(found))
        return found

    def _warn(self, subject: str, doubt: str | None) -> None:
        if doubt and subject not in self._warnings:
            self._warnings[subject] = message = f"{subject.capitalize()}: {doubt}"
            self._journal.append("warning", f"warning on {subject}", {"message": message})
            self._progress.warned(message)

    def _fit(self, space: SearchSpace) -> _Fitted:
        """The latest supernet if it is this space's. One is on the device at most."""
        if self._fitted and self._fitted.supernet.space == space:
            return self._fitted
        warm_from = None
        if self._fitted and self._config.explore.warm_start:
            warm_from = self._networks.folder_of(self._fitted.val.weights)
        self._prepared_weights.close()
        self._fitted = None
        with self._clock.stage("train_supernets"):
            supernet, weights = self._networks.supernet(space, warm_from)
        choices = self._agreed_choices(supernet)
        evaluator = Evaluator(supernet, self._setup.dtype, self._setup.backend, choices=choices)
        self._prepared_weights.enter_context(evaluator.frozen())
        self._fitted = _Fitted(supernet, self._scorer(evaluator, weights, "val"))
        return self._fitted

    def _agreed_choices(self, supernet: Supernet) -> dict[str, str] | None:
        """Under "auto" a run keeps to what it has chosen, and all ranks follow the first."""
        setup, earlier = self._setup, self._journal.latest("choices")
        if setup.backend != "auto" or setup.ranks.count == 1:
            return earlier
        with setup.ranks.together():
            evaluator = Evaluator(supernet, setup.dtype, "auto", choices=earlier)
            evaluator.correct(supernet.covering_subnets, self._data.val, [0])
        return setup.ranks.gathered(evaluator.choices)[0]

    def _scorer(self, evaluator: Evaluator, weights: Record, split: str) -> JournalledScorer:
        scorer = evaluator.scorer(getattr(self._data, split), self._config.search.metric)
        return JournalledScorer(
            evaluator, scorer, split, weights, self._journal, self._clock, self._setup.ranks
        )
