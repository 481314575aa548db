"""Which steps to time, and the times of the steps between them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from s4ext.latency.kinds import WORK, Described

Array = NDArray[np.float64]

# Of a kind's longest time. It is added to all, so that a time near 0 does not decide the fit.
_PEDESTAL = 0.05
_TINY = 1e-24


class Interpolation:
    """The times of one kind of step, which are exact where they were measured.

    A time is a sum over the step's work, times the error of that sum at the timed steps nearby.
    The second part follows what a count misses, such as caches and the division among threads.
    """

    def __init__(self, sizes: ArrayLike, times: ArrayLike) -> None:
        from scipy.optimize import nnls  # Late, since every command imports this file.

        sizes, times = np.asarray(sizes, float), np.asarray(times, float)
        self.least, self.most = sizes.min(0), sizes.max(0)
        self._scale = np.maximum(self.most, 1)
        self._places, self._pedestal = np.sqrt(sizes / self._scale), _PEDESTAL * times.max() + _TINY
        raised = times + self._pedestal
        work = np.c_[np.ones(len(sizes)), (sizes / self._scale)[:, -len(WORK) :]]
        rates = nnls(work * (raised.max() / raised)[:, None], np.ones(len(sizes)), maxiter=1000)[0]
        self._fixed, self._rates = rates[0], rates[1:]
        self._errors = raised / (work @ rates)

    def __call__(self, sizes: ArrayLike) -> float:
        scaled = np.asarray(sizes, float) / self._scale
        weights = 1 / (np.square(self._places - np.sqrt(scaled)).sum(1) ** 2 + _TINY)
        summed = self._fixed + scaled[-len(WORK) :] @ self._rates
        return max(float(summed * (weights @ self._errors) / weights.sum()) - self._pedestal, 0)


def worth_timing(steps: Sequence[Described], count: int) -> list[Described]:
    """Each kind's least and most of every size and then, up to `count`, those far from the rest.

    Gaps in the kinds that do most of the work count for more.
    """
    kinds: dict[str, list[Described]] = {}
    for step in steps:
        kinds.setdefault(step.kind, []).append(step)
    chosen: list[Described] = []
    places: dict[str, Array] = {}
    gaps: dict[str, Array] = {}

    def choose(kind: str, index: int) -> None:
        if gaps[kind][index] > 0:
            chosen.append(kinds[kind][index])
            distances = np.linalg.norm(places[kind] - places[kind][index], axis=1)
            gaps[kind] = np.minimum(gaps[kind], distances)

    for kind, own in kinds.items():
        own.sort(key=lambda step: step.sizes[-len(WORK) :])
        sizes = np.array([step.sizes for step in own], float)
        work = sizes[:, -len(WORK) :].sum(1).max()
        places[kind] = np.sqrt(sizes / np.maximum(sizes.max(0), 1)) * work ** (1 / 4)
        gaps[kind] = np.full(len(own), np.inf)
        # Among ties these are the first and the last, which often hold several extremes at once.
        for index in (*sizes.argmin(0), *(len(own) - 1 - sizes[::-1].argmax(0))):
            choose(kind, index)
    while len(chosen) < count:
        kind = max(gaps, key=lambda kind: gaps[kind].max())
        if not gaps[kind].any():
            break
        choose(kind, int(gaps[kind].argmax()))
    return chosen
