"""Finds an engine's fastest settings: streams and batch together, and then each of the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from s4ext.bench.peers.engine import Engine, Settings
from s4ext.bench.peers.task import Loaded, Task
from s4ext.bench.peers.timing import seconds_alone

# Short turns see past a busy moment. Only settings that stay close to the best get them all.
_SHARE_OF_IMAGES, _TURNS, _TURNS_FOR_ALL, _CLOSE = 1 / 4, 5, 2, 0.8


@dataclass
class Trial:
    engine: str
    dtype: str
    settings: Settings
    rate: float | None = None
    """Images a second on the central subnet: its best turn against its last rivals."""
    failure: str | None = None


def reason_of(error: Exception) -> str:
    """On one line. Each engine raises exceptions of its own."""
    return " ".join(str(error).split()) or type(error).__name__


class _Search:
    def __init__(self, task: Task, engine: Engine, dtype: str) -> None:
        self._task, self._engine, self._dtype = task, engine, dtype
        self.trials: list[Trial] = []
        self.best: tuple[Trial, Loaded] | None = None

    def challenge(self, candidates: Sequence[Settings]) -> None:
        """The new ones take turns with the best so far, since the machine's speed drifts."""
        task, entrants = self._task, [self.best] if self.best else []
        center, images = task.workload.space.center, math.ceil(task.sizes.images * _SHARE_OF_IMAGES)
        for settings in candidates:
            if any(trial.settings == settings for trial in self.trials):
                continue
            self.trials.append(trial := Trial(self._engine.name, self._dtype, settings))
            try:
                loaded = task.load(self._engine, center, self._dtype, settings, images)
                entrants.append((trial, loaded))
            except Exception as error:
                trial.failure = reason_of(error)
        for turn in range(_TURNS):
            if turn >= _TURNS_FOR_ALL:
                best = max(trial.rate or 0 for trial, _ in entrants)
                entrants = [each for each in entrants if (each[0].rate or 0) >= _CLOSE * best]
            if len(entrants) < 2:
                break
            for trial, loaded in entrants:
                rate = loaded.images / seconds_alone(loaded.work, task.device)
                trial.rate = max(trial.rate or 0, rate) if turn else rate
        self.best = max(entrants, key=lambda entrant: entrant[0].rate or 0, default=None)


def best_settings(task: Task, engine: Engine, dtype: str) -> tuple[Settings | None, list[Trial]]:
    """The settings are None if every trial failed."""
    choices, search = engine.choices(dtype), _Search(task, engine, dtype)
    all_streams = dict.fromkeys(choices.pop("streams", [1]))
    start = {name: values[0] for name, values in choices.items()}
    for streams in all_streams:
        batches = {max(at_once // streams, 1) for at_once in task.sizes.batches}
        if task.device.type == "cpu" and streams == engine.threads:
            batches.add(1)
        search.challenge([{"batch": size, "streams": streams} | start for size in sorted(batches)])
    for name, values in choices.items():
        so_far = search.best[0] if search.best else search.trials[0]
        search.challenge([so_far.settings | {name: value} for value in values])
    return search.best[0].settings if search.best else None, search.trials
