"""Times calls on a machine that may be doing other things.

A shared core can run at half its speed for seconds on end, which no quantile of a short series
removes. So a small fixed task runs between the calls, and a call counts if that was quick.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_LEAST_ROUNDS, _ENOUGH_ROUNDS, _LEAST_QUIET = 7, 41, 4
_QUIET = 1.4
"""The most that the fixed task takes at a quiet moment, as a multiple of its best."""
_LEARNING_SECONDS, _WAITING_SECONDS = 6, 20
# Short work takes a few calls to settle in the caches.
_MOST_CALLS, _SETTLED_SECONDS = 4, 2e-3


class Times(NamedTuple):
    microseconds: NDArray[np.float64]
    """[calls, cold or warm]. Cold is a call after the others, and warm one after itself."""
    disturbed: float
    """The share of the calls that met too few quiet moments."""


@dataclass
class _Pace:
    """What this process has seen of the fixed task."""

    best: float = math.inf
    watched_seconds: float = 0

    def now(self) -> float:
        pace = min(_cold_and_warm(_fixed_task))
        self.best = min(self.best, pace)
        return pace


_PACE = _Pace()


def in_turns(
    calls: Sequence[Callable[[], object]],
    seconds: float,
    on_round: Callable[[float], object] = bool,
) -> Times:
    """The lower quartile of each call's quiet rounds. A round takes all calls in a new order.

    It takes about `seconds`, and more while it waits for quiet. `on_round` gets the share done.
    """
    if not calls:
        return Times(np.empty((0, 2)), 0)
    order, rng, rounds = list(range(len(calls))), random.Random(0), []
    with torch.inference_mode():
        for call in calls:
            call()
        start, spent, pace = perf_counter(), 0.0, _PACE.now()
        # For each call: the paces of its quietest rounds.
        quietest = np.full((_LEAST_QUIET, len(calls)), math.inf)
        while True:
            rng.shuffle(order)
            rounds.append(times := np.empty((len(calls), 3)))
            for index in order:
                cold, warm = _cold_and_warm(calls[index])
                before, pace = pace, _PACE.now()
                times[index] = max(before, pace), cold, warm
            quietest = np.sort(np.vstack([quietest, times[:, 0]]), axis=0)[:-1]
            disturbed, spent = quietest[-1] > _QUIET * _PACE.best, perf_counter() - start
            done = min(
                max(spent / seconds, len(rounds) / _ENOUGH_ROUNDS),
                len(rounds) / _LEAST_ROUNDS,
                (_PACE.watched_seconds + spent) / _LEARNING_SECONDS,
                spent / (seconds + _WAITING_SECONDS) if disturbed.any() else 1,
            )
            on_round(min(done, 1))
            if done >= 1:
                break
    _PACE.watched_seconds += spent
    limits = np.maximum(quietest[-1], _QUIET * _PACE.best)
    by_call = zip(np.array(rounds).swapaxes(0, 1), limits, strict=True)
    quiet = (own[own[:, 0] <= most, 1:] for own, most in by_call)
    quartiles = [np.quantile(own, 0.25, axis=0, method="lower") for own in quiet]
    return Times(1e6 * np.array(quartiles), float(disturbed.mean()))


def _fixed_task() -> object:
    return [str(number) for number in range(500)]


def _cold_and_warm(call: Callable[[], object]) -> tuple[float, float]:
    ends = [perf_counter()]
    while len(ends) < 3 or (len(ends) <= _MOST_CALLS and ends[-1] - ends[0] < _SETTLED_SECONDS):
        call()
        ends.append(perf_counter())
    cold, *warm = (end - start for start, end in pairwise(ends))
    return cold, min(warm)
