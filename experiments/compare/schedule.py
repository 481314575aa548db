"""Runs trials, and shares them with other processes that were given the same folder."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from filelock import Timeout

from experiments.compare.stages import Stages
from experiments.compare.store import Work
from experiments.compare.tables import Results
from experiments.compare.trials import Trial
from s4ext.evaluation.features import keeping_features
from s4ext.pipeline.journal import Record
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import load_for


class Schedule:
    def __init__(self, root: Path, progress: Progress, seeds: int = 1) -> None:
        self._root, self._progress = root, progress
        # Each seed holds out its own images, and trials take the seeds in turn.
        self._load = lru_cache(seeds)(load_for)

    def help_with(self, study: str, trials: Sequence[tuple[str, Trial]]) -> None:
        """Do the trials that no other process is at.

        Arms share supernets, so one arm of every start goes first: then nobody waits for another.
        """
        arms = [trial.arm for _, trial in trials]
        for number in sorted(range(len(trials)), key=lambda number: arms.index(arms[number])):
            start, trial = trials[number]
            if trial.only_reuses:
                continue
            claim = Work(self._root, "claims", {"study": study, "start": start, "number": number})
            with suppress(Timeout), claim.held(wait=False):
                self._progress.advance(
                    f"{study}: {start}, {trial.arm}, seed {trial.setup.config.seed}"
                )
                self._measure(trial)

    def results(self, trials: Sequence[tuple[str, Trial]]) -> Results:
        """Waits for what others are still at, and does whatever they have left."""
        results: Results = {}
        for start, trial in trials:
            results.setdefault(start, {}).setdefault(trial.arm, []).append(self._measure(trial))
        return results

    def _measure(self, trial: Trial) -> Record:
        setup = trial.setup
        data = self._load(setup.space.family, setup.data, setup.config.seed, self._progress)
        with keeping_features():
            return trial.measure(Stages(setup, data, self._root, self._progress))
