"""The stages of a run, in order: explore, search, retrain, test."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from s4ext.data import Data
from s4ext.devices import dtype_name
from s4ext.evaluation import Evaluator
from s4ext.evaluation.features import keeping_features
from s4ext.ranks import ALONE, Ranks
from s4ext.run import files
from s4ext.run.clock import Clock
from s4ext.run.config import Config
from s4ext.run.doubts import at_chance, noisy_direction
from s4ext.run.folder import claimed
from s4ext.run.journal import Journal, Record
from s4ext.run.networks import Networks
from s4ext.run.preflight import check_batches
from s4ext.run.preparation import Setup, beyond_weights, set_up
from s4ext.run.progress import Progress
from s4ext.run.result import Outcome, Winner
from s4ext.run.saved import load_for
from s4ext.run.scores import JournalledScorer
from s4ext.run.scoring_stages import searched
from s4ext.search import Exploration, Iteration, explore
from s4ext.space import SearchSpace
from s4ext.supernet import Supernet


def run_job(config: Config, out: Path, progress: Progress, ranks: Ranks = ALONE) -> dict[str, Any]:
    """Do whatever `out` does not hold yet, and return the contents of its result.json."""
    with ranks.together():
        setup, clock = set_up(config, ranks=ranks), Clock()
    with claimed(out, setup.resolved(), setup.device.type, ranks) as folder:
        with clock.stage("load_data"):
            with ranks.together():
                data = load_for(setup.space.family, setup.data, config.seed, progress)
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
        result = _Job(setup, data, networks, journal, clock, progress).run().to_dict()
        folder.store_result(result)
        return result


@dataclass
class _Fitted:
    """A trained supernet, ready to score."""

    supernet: Supernet
    val: JournalledScorer


class _Job:
    def __init__(
        self,
        setup: Setup,
        data: Data,
        networks: Networks,
        journal: Journal,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._setup, self._config, self._data, self._networks = setup, setup.config, data, networks
        self._journal, self._clock, self._progress = journal, clock, progress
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
            if (survey := iteration.survey) and survey.images:
                self._doubt_supernet(iteration.space, max(survey.scores), survey.images)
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
        with self._clock.stage("search"):
            fitted = self._fit(space)
            search = searched(space, self._setup.budget, fitted.val, self._config, self._progress)
            fields = {"weights": fitted.val.weights["key"], "search": search.to_dict()}
            self._journal.append("search", "search", fields)
            self._doubt_supernet(space, search.score, fitted.val.num_images)
        with self._clock.stage("test"):
            inherited = self._scorer(fitted.val.evaluator, fitted.val.weights, "test")
            inherited_accuracy = float(inherited([search.best])[0])
        self._prepared_weights.close()
        with self._clock.stage("retrain"):
            model, weights = self._networks.final_model(search.best, fitted.supernet)
        with self._clock.stage("test"):
            self._progress.advance("Test the final model")
            # As its users will run it, so that they get the same figure.
            as_exported = Evaluator(model, torch.float32, "torch")
            accuracy = float(self._scorer(as_exported, weights, "test")([search.best])[0])
        return Winner(search, fitted.val.weights["key"], inherited_accuracy, accuracy)

    def _doubt_supernet(self, space: SearchSpace, best: float, images: int) -> None:
        subject = f"supernet {self._networks.number(space)}"
        self._warn(subject, at_chance(best, images, self._data.val.labels))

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
        choices = self._journal.latest("choices") or self._agreed_choices(supernet)
        evaluator = Evaluator(supernet, self._setup.dtype, self._setup.backend, choices=choices)
        self._prepared_weights.enter_context(evaluator.frozen())
        self._fitted = _Fitted(supernet, self._scorer(evaluator, weights, "val"))
        return self._fitted

    def _agreed_choices(self, supernet: Supernet) -> dict[str, str] | None:
        """Under "auto", each rank checks and times the kernels. All use those that all chose."""
        setup = self._setup
        if setup.backend != "auto" or setup.ranks.count == 1:
            return None
        with setup.ranks.together():
            evaluator = Evaluator(supernet, setup.dtype, "auto")
            evaluator.correct(supernet.typical_subnet, self._data.val, [0])
        found = [choices or {} for choices in setup.ranks.gathered(evaluator.choices)]
        return {
            kind: "native" if all(each.get(kind) == "native" for each in found) else "torch"
            for kind in max(found, key=len)
        } or None

    def _scorer(self, evaluator: Evaluator, weights: Record, split: str) -> JournalledScorer:
        scorer = evaluator.scorer(getattr(self._data, split))
        return JournalledScorer(
            evaluator, scorer, split, weights, self._journal, self._clock, self._setup.ranks
        )
