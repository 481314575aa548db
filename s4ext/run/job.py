"""The stages of a run, in order: explore, search, retrain, test."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from s4ext.data import Data, load_data
from s4ext.data.statistics import data_digest
from s4ext.evaluation import Evaluator
from s4ext.run.clock import Clock
from s4ext.run.config import Config
from s4ext.run.folder import claimed
from s4ext.run.journal import Journal
from s4ext.run.networks import Networks
from s4ext.run.preparation import Setup, set_up
from s4ext.run.progress import Progress
from s4ext.run.result import Outcome
from s4ext.run.scores import JournalledScorer
from s4ext.search import Exploration, Iteration, SearchResult, evolve, explore
from s4ext.space import SearchSpace
from s4ext.supernet import Supernet


def run_job(config: Config, out: Path, progress: Progress) -> dict[str, Any]:
    """Do whatever `out` does not hold yet, and return the contents of its result.json."""
    setup, clock = set_up(config), Clock()
    with claimed(out, setup.resolved(), setup.device.type) as folder:
        with clock.stage("load_data"):
            data = load_data(
                setup.data,
                image_size=setup.space.family.image_size,
                channels=setup.space.family.in_chans,
                seed=config.seed,
                on_progress=partial(progress.advance, "Decode images"),
            )
            journal = folder.open_journal(data_digest(data))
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
        self._supernets = 0
        self._prepared_weights = ExitStack()

    def run(self) -> Outcome:
        with self._prepared_weights:
            with self._clock.stage("explore"):
                exploration = self._explore()
            with self._clock.stage("search"):
                fitted = self._fit(exploration.space)
                search = self._search(exploration.space, fitted.val)
            with self._clock.stage("test"):
                inherited = self._scorer(fitted.val.evaluator, "test")
                inherited_accuracy = float(inherited([search.best])[0])
        with self._clock.stage("retrain"):
            model = self._networks.final_model(search.best, fitted.supernet)
        with self._clock.stage("test"):
            self._progress.advance("Test the final model")
            # As its users will run it, so that they get the same figure.
            as_exported = Evaluator(model, torch.float32, "torch")
            accuracy = float(self._scorer(as_exported, "test")([search.best])[0])
        assert inherited.latest
        return Outcome(
            budget=self._setup.budget,
            data=self._data,
            exploration=exploration,
            search=search,
            inherited_test_accuracy=inherited_accuracy,
            test_accuracy=accuracy,
            evaluator=inherited.latest,
            trainings=self._networks.records,
            seconds=self._clock.seconds,
        )

    def _explore(self) -> Exploration:
        def fit(space: SearchSpace) -> JournalledScorer:
            scorer = self._fit(space).val
            self._progress.advance(f"Measure gradient {self._supernets}")
            return scorer

        def on_iteration(iteration: Iteration) -> None:
            self._progress.explored(self._supernets, iteration)

        setup, settings = self._setup, self._config.explore.model_dump()
        seed = self._config.seed
        return explore(
            setup.space, setup.budget, fit, seed=seed, on_iteration=on_iteration, **settings
        )

    def _search(self, space: SearchSpace, score: JournalledScorer) -> SearchResult:
        settings = self._config.search
        advance = partial(self._progress.advance, "Search", total=settings.generations)
        advance(0)
        return evolve(
            space,
            self._setup.budget,
            score,
            seed=self._config.seed,
            on_generation=lambda generation: advance(generation.index + 1),
            **settings.model_dump(),
        )

    def _fit(self, space: SearchSpace) -> _Fitted:
        """The latest supernet if it is this space's, or else the next. One is in memory at most."""
        if self._fitted and self._fitted.supernet.space == space:
            return self._fitted
        self._prepared_weights.close()
        self._fitted = None
        self._supernets += 1
        with self._clock.stage("train_supernets"):
            supernet = self._networks.supernet(self._supernets, space)
        choices = self._journal.latest("choices")
        evaluator = Evaluator(supernet, self._setup.dtype, self._setup.backend, choices=choices)
        self._prepared_weights.enter_context(evaluator.frozen())
        self._fitted = _Fitted(supernet, self._scorer(evaluator, "val"))
        return self._fitted

    def _scorer(self, evaluator: Evaluator, split: str) -> JournalledScorer:
        """For the network that was trained or loaded last."""
        scorer = evaluator.scorer(getattr(self._data, split))
        weights = self._networks.records[-1]
        return JournalledScorer(evaluator, scorer, split, weights, self._journal, self._clock)
