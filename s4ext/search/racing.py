"""Scores a generation on growing slices of the images, and stops early for those that trail.

Only candidates that may become parents, or lie on the Pareto front, need a full score. Two things
find them cheaply:

- Good subnets agree on most images, and those images tell them apart least. So the images on which
  the best finishers so far disagree tend to come first.
- After each slice a paired test stops the candidates that should finish outside the places, and
  behind one that is no larger.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext.evaluation.by_class import weighted_sums
from s4ext.search.scoring import Meter
from s4ext.search.uncertainty import Floats
from s4ext.space import Subnets

_MAX_HALVINGS = 4
_MIN_IMAGES = 64
# A divergence differs a little on every image, so that far fewer tell two subnets apart.
_MIN_IMAGES_OF_DIVERGENCE = 16
_PANEL_SIZE = 24
_ERRORS_FROM_A_PLACE = 2
# Subnets that a divergence cannot tell apart are about as good, so trying more of them pays better.
_SMOOTH_ERRORS_FROM_A_PLACE = 0.5
# Losing one parent of many costs little, but a gap in the front is a wrong result.
_ERRORS_FROM_THE_FRONT = 3

Sizes = NDArray[np.int64]
"""[candidates, measures]. Each measure has a front of its own. There may be none."""


class Race:
    """Looks for the best `places` of all candidates that it has seen, and for their front.

    Inside, a score is a weighted total over the images.
    """

    def __init__(self, meter: Meter, places: int, rng: np.random.Generator) -> None:
        self._meter, self._places, images = meter, places, len(meter.images)
        self._weights, self._shuffled = meter.weights, rng.permutation(images)
        self._is_smooth = meter.metric == "divergence"
        # To a divergence, poor finishers would only add noise.
        self._panel_size = places if self._is_smooth else max(_PANEL_SIZE, places)
        least = _MIN_IMAGES_OF_DIVERGENCE if self._is_smooth else _MIN_IMAGES
        shorter = (images >> halvings for halvings in range(_MAX_HALVINGS, 0, -1))
        self._stops = [*(stop for stop in shorter if stop >= least), images]
        # The best finishers' scores on each image, best first.
        self._panel: NDArray[Any] = np.zeros((0, images), dtype=np.bool_)
        self._totals: list[Floats] = []
        self._sizes: list[Sizes] = []

    def run(self, subnets: Subnets, sizes: Sizes) -> Floats:
        """Each score on all images, or NaN for a candidate that was dropped."""
        # A test needs a score to beat, so the places are filled first.
        unopposed = max(self._places - len(self._panel), 0)
        totals = np.zeros(len(subnets))
        if first := subnets[:unopposed]:
            values = self._meter.image_scores(first, self._meter.images)
            totals[:unopposed] = self._finish(values, sizes[:unopposed])
        if rest := subnets[unopposed:]:
            totals[unopposed:] = self._heat(rest, sizes[unopposed:])
        return totals / weighted_sums(np.ones((1, len(self._weights))), self._weights)

    def _heat(self, subnets: Subnets, sizes: Sizes) -> Floats:
        """A stopped candidate runs on if the rivals that stopped it fall short of forecast."""
        forecast = _Forecast(self._panel, self._weights, self._shuffled)
        values = np.zeros((len(subnets), len(self._weights)), dtype=self._panel.dtype)
        images = np.zeros(len(subnets), dtype=np.int64)
        totals, errors = np.zeros(len(subnets)), np.zeros(len(subnets))
        running = np.ones(len(subnets), dtype=np.bool_)
        while running.any():
            start = int(images[running].min())
            stop = next(stop for stop in self._stops if stop > start)
            rows = np.flatnonzero(running & (images == start))
            indices = np.sort(forecast.order[start:stop])
            values[np.ix_(rows, indices)] = self._meter.image_scores(subnets[rows], indices)
            images[rows] = stop
            totals[rows], errors[rows] = forecast.after(values[rows], stop, self._is_smooth)
            finished = images == len(self._weights)
            running = ~finished & (
                self._may_place(totals, errors) | self._may_reach_front(totals, errors, sizes)
            )
        self._finish(values[finished], sizes[finished])
        return np.where(finished, totals, np.nan)

    def _finish(self, values: NDArray[Any], sizes: Sizes) -> Floats:
        self._totals.append(weighted_sums(values, self._weights))
        self._sizes.append(sizes)
        panel = np.concatenate([self._panel, values])
        ranking = np.argsort(-weighted_sums(panel, self._weights), kind="stable")
        self._panel = panel[ranking[: self._panel_size]]
        return self._totals[-1]

    def _may_place(self, totals: Floats, errors: Floats) -> NDArray[np.bool_]:
        """Whether each candidate's best case reaches the last place, given its rivals' worst."""
        margins = (
            _SMOOTH_ERRORS_FROM_A_PLACE if self._is_smooth else _ERRORS_FROM_A_PLACE
        ) * errors
        assured = np.concatenate([*self._totals, totals - margins])
        return totals + margins >= np.partition(assured, -self._places)[-self._places]

    def _may_reach_front(self, totals: Floats, errors: Floats, sizes: Sizes) -> NDArray[np.bool_]:
        """Whether its best case reaches the worst case of every rival that is no larger."""
        margins = _ERRORS_FROM_THE_FRONT * errors
        assured = np.concatenate([*self._totals, totals - margins])
        reaches = np.zeros(len(totals), dtype=np.bool_)
        for own, everyones in zip(sizes.T, np.concatenate([*self._sizes, sizes]).T, strict=True):
            by_size = np.argsort(everyones)
            no_larger = np.searchsorted(everyones[by_size], own, side="right") - 1
            reaches |= totals + margins >= np.maximum.accumulate(assured[by_size])[no_larger]
        return reaches


class _Forecast:
    """Pairs a candidate, image by image, with the panel's average.

    The images come in a random order that favours contested ones (priority sampling). Taking only
    those would misjudge a small subnet, which errs on other images than the panel does.
    """

    def __init__(self, panel: NDArray[Any], weights: Floats, shuffled: NDArray[np.int64]) -> None:
        self._average, self._weights = panel.mean(axis=0, dtype=np.float64), weights
        self._spreads = weights * np.sqrt(_disagreement(panel) if panel.dtype == np.bool_ else 1)
        self._priorities = self._spreads * len(weights) / (np.argsort(shuffled) + 1)
        self.order = np.argsort(-self._priorities, kind="stable")

    def after(self, values: NDArray[Any], images: int, is_smooth: bool) -> tuple[Floats, Floats]:
        """Each total and its standard error, from the first `images` of the order."""
        if images == len(self.order):
            return weighted_sums(values, self._weights), np.zeros(len(values))
        seen = self.order[:images]
        chances = np.minimum(self._spreads[seen] / self._priorities[self.order[images]], 1)
        # An image stands for those like it that were not drawn.
        counts = self._weights[seen] / chances
        differences, noise = values[:, seen] - self._average[seen], counts**2 * (1 - chances)
        totals = (self._average * self._weights).sum() + (differences * counts).sum(axis=1)
        # One more difference than was seen: agreeing so far does not prove agreeing everywhere.
        squares = np.square(differences)
        unseen = squares.mean(axis=1) if is_smooth else 1
        return totals, np.sqrt((squares * noise).sum(axis=1) + unseen * noise.max())


def _disagreement(panel: NDArray[np.bool_]) -> Floats:
    """For each image, the variance of whether a new candidate gets it right."""
    size, right = len(panel), panel.sum(axis=0)
    minority = np.minimum(right, size - right)
    # A newcomer breaks as many unanimous votes as each member does alone (Good-Turing).
    unanimous = minority == 0
    broken = ((minority == 1).sum() / size + 1) / (unanimous.sum() + 1)
    return np.where(unanimous, broken, right * (size - right) / size**2)
