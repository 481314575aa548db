"""The stages of `s4ext run`: supernets, the exploration, the search and the final model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from s4ext.config.schema import Config
from s4ext.data import Data
from s4ext.evaluation import ClassAccuracy
from s4ext.evaluation.features import keeping_features
from s4ext.families import Family
from s4ext.pipeline import files, latency, warnings
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import Folder
from s4ext.pipeline.preparation import Setup, backend_for, beyond_weights, check_legal
from s4ext.pipeline.scores import (
    StoredScorer,
    agreed_evaluator,
    figures,
    scoring_inputs,
    standard_error,
)
from s4ext.pipeline.store import Artefact
from s4ext.pipeline.training import FINAL_MODEL, Builder, Training, model_scorer
from s4ext.search import Iteration, explore
from s4ext.search.records import listed_choices
from s4ext.space import Budget, SearchSpace, Subnet
from s4ext.space.steps import resolved
from s4ext.space.values import MAX_BLOCKS
from s4ext.supernet import Model, Supernet


@dataclass(frozen=True)
class Inputs:
    """What decides each stage's result, and so what a changed setting makes a run do again.

    Networks are named by the digests of their files.
    """

    config: Config
    space: SearchSpace
    budget: Budget
    header: Record
    """Has the digests of the "data" and of any pretrained "weights", the "device" and "dtype"."""

    def supernet(self, space: SearchSpace, number: int, previous: str | None) -> Training:
        config, family = self.config, space.family
        start = previous if config.explore.warm_start else None
        recipe = config.warm_train if start else config.train
        return Training(self.header, family, space.to_dict(), recipe, config.seed, number, start)

    def scoring(self, supernet: str, split: str) -> Record:
        backend = backend_for(self.config.evaluate, torch.device(self.header["device"]))
        return scoring_inputs(self.header, supernet, split, backend, self.header["dtype"])

    def exploration(self, first_supernet: str) -> Record:
        config = self.config
        return self.scoring(first_supernet, "val") | {
            "seed": config.seed,
            "metric": config.search.metric,
            "budget": self.budget.identity() | {"rule": self.budget.rule},
            "explore": config.explore.model_dump(),
            "train": config.train.to_dict(),
        }

    def model(self, subnet: Subnet, supernet: str | None) -> Training:
        recipe, family = self.config.retrain, self.space.family
        start, seed = None if recipe.finetune is False else supernet, self.config.seed
        return Training(self.header, family, subnet.to_dict(), recipe, seed, FINAL_MODEL, start)

    def inherited(self, subnet: Subnet, supernet: str) -> Record:
        return {"subnet": subnet.to_dict(), "supernet": supernet}


@dataclass(frozen=True)
class Validated:
    """One set of the winner's weights on the validation split."""

    score: float
    found: ClassAccuracy

    def beats(self, other: Validated) -> bool:
        """With a rare class, always guessing the commonest can outscore weights that learnt."""
        own, others = ((warnings.beats_chance(each.found), each.score) for each in (self, other))
        return own > others


def path_of(start: SearchSpace, iterations: Sequence[Record]) -> list[SearchSpace]:
    path = [start]
    for direction in filter(None, (iteration["direction"] for iteration in iterations)):
        path.append(path[-1].shifted(tuple(direction.values())))
    return path


def blocks_by_stage(family: Family, subnet: Subnet) -> list[int] | None:
    """None for a family of one stage."""
    counts = Counter(number // MAX_BLOCKS for number in resolved(family, subnet)[0].blocks)
    return list(counts.values()) if len(counts) > 1 else None


def _with_latency(setup: Setup, store: Folder) -> Setup:
    config, space = setup.config, setup.space
    if not config.budget.timed:
        return setup
    table = setup.latency_table
    table = table or latency.stored_table(store, config.target, space, config.explore.moves)
    budget = config.budget.with_table(table, space)
    with store.ranks.together():
        check_legal(space, budget)
    return replace(setup, budget=budget)


class Stages(ExitStack):
    """For one config and seed, inside a `with`. Each method reuses whatever the store holds."""

    def __init__(self, setup: Setup, data: Data, store: Folder) -> None:
        super().__init__()
        setup = _with_latency(setup, store)
        self.setup, self.data, self.store, self._config = setup, data, store, setup.config
        self._inputs = Inputs(setup.config, setup.space, setup.budget, store.header)
        self._builder = Builder(setup, data, store)
        self._names: dict[SearchSpace, str] = {}
        self._previous: Artefact | None = None
        self._loaded: StoredScorer | None = None
        self._prepared_weights = self.enter_context(ExitStack())
        self.trainings: dict[str, Artefact] = {}
        """By their files in a run's folder."""
        self.warnings: dict[str, str] = {}
        self.scored_by: Record = {}
        """The "backend" and "dtype" of the inherited scores."""

    def __enter__(self) -> Self:
        self.enter_context(keeping_features())
        return self

    def supernet(self, space: SearchSpace) -> Artefact:
        """Each space is trained once. A warm start is from the supernet asked for before it."""
        if space not in self._names:
            self._unload()
            number, previous = len(self._names) + 1, self._previous
            training = self._inputs.supernet(space, number, previous.sha256 if previous else None)

            def build() -> Supernet:
                supernet = self._builder.supernet(space)
                if previous and training.start:
                    before = self.store.load(Supernet, previous)
                    if before.family == supernet.family:
                        supernet.copy_overlap_from(before)
                    else:
                        self.store.progress.say(
                            f"Supernet {number} gets no warm start: an earlier release put the "
                            "channels of the one before it in another order"
                        )
                return supernet

            name, task = files.NTH_SUPERNET.format(number), f"Train supernet {number}"
            with self.store.clock.stage("train_supernets"):
                made = training.run(self.store, build, self.data, self.setup.device, name, task)
                self.store.publish(made, name)
            self._names[space], self.trainings[name] = name, made
        self._previous = self.trainings[self._names[space]]
        return self._previous

    def scorer(self, space: SearchSpace, split: str = "val") -> StoredScorer:
        """The inherited scores in a space. One supernet is on the device at most."""
        made, name, store = self.supernet(space), self._names[space], self.store
        if self._loaded and self._loaded.name == name:
            if split == "val":
                return self._loaded
            evaluator = self._loaded.evaluator
        else:
            self._unload()
            supernet = store.load(Supernet, made).to(self.setup.device)
            dtype = getattr(torch, store.header["dtype"])
            evaluator = agreed_evaluator(store, supernet, self.setup.backend, dtype, self.data.val)
            self._prepared_weights.enter_context(evaluator.frozen())
        scorer = evaluator.scorer(getattr(self.data, split), self._config.search.metric)
        stored = StoredScorer(
            store, evaluator, scorer, self._inputs.scoring(made.sha256, split), name
        )
        if split == "val":
            self._loaded = stored
        return stored

    def exploration(self) -> tuple[Record, SearchSpace]:
        """An `Exploration` as JSON, and the space to search."""
        start, store = self.setup.space, self.store
        inputs = self._inputs.exploration(self.supernet(start).sha256)
        with store.clock.stage("explore"):
            task = "Explore" if self._config.explore.method != "fixed" else None
            stored = store.stage("exploration", inputs, self._explore, task).record
        record, self.scored_by = stored["exploration"], stored["scored_by"]
        path = path_of(start, record["iterations"])
        for number, iteration in enumerate(record["iterations"], 1):
            self.supernet(path[number - 1])
            self._log_iteration(number, iteration, path[min(number, len(path) - 1)])
        for subject, message in stored["warnings"].items():
            self._warn(subject, message)
        store.log("exploration", "exploration", {"exploration": record})
        return record, path[-1 - record["backtracks"]]

    def search(self, space: SearchSpace) -> Record:
        """A `SearchResult` as JSON."""
        with self.store.clock.stage("search"):
            scorer = self.scorer(space)
            search = scorer.search(space, self.setup.budget, self._config)
        self.store.log("search", "search", {"weights": scorer.name, "search": search})
        return search

    def model(self, subnet: Subnet, space: SearchSpace) -> Artefact:
        """A subnet trained on its own, by default from the weights that it inherits."""
        start = None if self._config.retrain.finetune is False else self.supernet(space)

        def build() -> Model:
            if start:
                return self.store.load(Supernet, start).extract(subnet)
            return self._builder.model(subnet)

        self._unload()
        training = self._inputs.model(subnet, start.sha256 if start else None)
        task = "Fine-tune the winner" if self._config.retrain.finetune else "Retrain the winner"
        with self.store.clock.stage("retrain"):
            made = training.run(self.store, build, self.data, self.setup.device, files.MODEL, task)
        self.trainings[files.MODEL] = made
        return made

    def tested(self, model: Artefact, split: str) -> StoredScorer:
        store, metric = self.store, self._config.search.metric
        loaded = store.load(Model, model).to(self.setup.device)
        return model_scorer(store, store.header, loaded, model.sha256, self.data, split, metric)

    def winner(self, space: SearchSpace) -> Record:
        """Searches a space, and delivers the better of its winner's two sets of weights.

        Returns result.json's "best", "failure" and "search", and under a time limit "latency".
        """
        store, search = self.store, dict(self.search(space))
        candidate, timed = search.pop("best"), {}
        if limit := self._config.budget.timed:
            ranked, whole = latency.ranked_subnets(search), self.setup.space.largest
            subnet, timed["latency"] = latency.timed_winner(
                store, self.setup.budget, limit, space.family, whole, ranked
            )
            candidate = latency.candidate_of(search, subnet)
            if reason := warnings.too_slow(timed["latency"]):
                self._warn("latency", reason)
        subnet, supernet = Subnet.from_dict(candidate["subnet"]), self.supernet(space)
        best = {name: own for name, own in candidate.items() if name not in ("score", "generation")}
        best |= {"stages": blocks_by_stage(space.family, subnet), "standard_error": {}}

        def measured(name: str, found: ClassAccuracy) -> None:
            best[name] = accuracy = float(found.accuracy[0])
            best["standard_error"][name] = standard_error(accuracy, int(found.images.sum()))
            store.log("best", f"best, with its {name}", {"best": best})

        with store.clock.stage("test"):
            inherited = Validated(candidate["score"], self._check_supernet(space, subnet))
            measured("inherited_accuracy", inherited.found)
            measured("inherited_test_accuracy", self.scorer(space, "test").by_class([subnet]))
            model = retrained_model = self.model(subnet, space)
            store.progress.advance("Test the final model")
            val = self.tested(model, "val")
            retrained = Validated(float(val([subnet])[0]), val.by_class([subnet]))
            if inherited.beats(retrained):
                model = store.network(
                    "inherited",
                    self._inputs.inherited(subnet, supernet.sha256),
                    lambda: store.load(Supernet, supernet).extract(subnet),
                )
                store.log("delivery", "delivery", {"sha256": model.sha256})
                store.publish(retrained_model, files.RETRAINED)
            store.publish(model, files.MODEL)
            test = self.tested(model, "test").by_class([subnet])
        best["weights"] = "retrained" if model is retrained_model else "inherited"
        best["test"] = figures(test)
        best["validation"] = {
            name: {"score": own.score, **figures(own.found)}
            for name, own in {"inherited": inherited, "retrained": retrained}.items()
        }
        measured("test_accuracy", test)
        return timed | {
            "best": best,
            "failure": warnings.failure(retrained.found, inherited.found),
            "search": search | {"weights": self._names[space]},
        }

    def _explore(self, _: object) -> Record:
        setup, progress, done = self.setup, self.store.progress, list[Iteration]()

        def fit(space: SearchSpace) -> StoredScorer:
            scorer = self.scorer(space)
            progress.advance(f"Measure gradient {len(done) + 1}")
            return scorer

        def on_iteration(iteration: Iteration) -> None:
            done.append(iteration)
            number, space, record = len(done), iteration.space, iteration.to_dict()
            self._log_iteration(number, record, path_of(space, [record])[-1])
            progress.explored(number, record)
            self.scored_by = self.scorer(space).scored_by
            if survey := iteration.survey:
                self._check_supernet(space, survey.subnets[survey.scores.index(max(survey.scores))])
            if reason := warnings.noisy_direction(iteration, self._config.explore):
                self._warn(f"space {number}", f"Space {number}: {reason}")

        exploration = explore(
            setup.space,
            setup.budget,
            fit,
            seed=self._config.seed,
            rule_out=partial(beyond_weights, setup.pretrained),
            on_iteration=on_iteration,
            **self._config.explore.arguments(),
        ).to_dict()
        return {"exploration": exploration, "warnings": self.warnings, "scored_by": self.scored_by}

    def _log_iteration(self, number: int, iteration: Record, reached: SearchSpace) -> None:
        fields = {"number": number, "iteration": iteration, "reached": listed_choices(reached)}
        self.store.log("iteration", f"iteration {number}", fields)

    def _check_supernet(self, space: SearchSpace, best: Subnet) -> ClassAccuracy:
        scorer, number = self.scorer(space), list(self._names).index(space) + 1
        found, self.scored_by = scorer.by_class([best]), scorer.scored_by
        if reason := warnings.at_chance(found):
            self._warn(f"supernet {number}", f"Supernet {number}: {reason}")
        return found

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self.warnings:
            self.warnings[subject] = message
            self.store.log("warning", f"warning on {subject}", {"message": message})
            self.store.progress.warned(message)

    def _unload(self) -> None:
        self._prepared_weights.close()
        self._loaded = None
