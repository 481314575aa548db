"""Scores a generation on growing slices of the images, and stops early for those that trail.

Only candidates that may become parents need a full score. Two things find them cheaply:

- Good subnets agree on most images, and those images tell them apart least. So the images on which
  the best finishers so far disagree come first.
- After each slice a paired test drops the candidates that should finish outside the places.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from s4ext.search import scoring
from s4ext.search.scoring import ImageScorer
from s4ext.search.uncertainty import Floats
from s4ext.space import Subnets

_MAX_HALVINGS = 4
_MIN_IMAGES = 64
_STANDARD_ERRORS = 2
_PANEL_SIZE = 24


@dataclass(frozen=True)
class Outcome:
    scores: Floats
    """The accuracy on all images, or NaN for a candidate that was dropped."""
    images: NDArray[np.int64]
    """How many images each candidate ran on."""


class Race:
    """Looks for the candidates that belong among the best `places` of all that it has seen."""

    def __init__(self, scorer: ImageScorer, places: int, rng: np.random.Generator) -> None:
        self._scorer = scorer
        self._places = places
        images = scoring.num_images(scorer)
        self._shuffled = rng.permutation(images)
        shorter = (images >> halvings for halvings in range(_MAX_HALVINGS, 0, -1))
        self._stops = [*(stop for stop in shorter if stop >= _MIN_IMAGES), images]
        # The best finishers' marks, best first.
        self._panel = np.zeros((0, images), dtype=np.bool_)

    def run(self, subnets: Subnets) -> Outcome:
        # A test needs a score to beat, so the places are filled first.
        unopposed = max(self._places - len(self._panel), 0)
        images = len(self._shuffled)
        heats = (
            self._heat(subnets[:unopposed], [images]),
            self._heat(subnets[unopposed:], self._stops),
        )
        return Outcome(
            np.concatenate([heat.scores for heat in heats]),
            np.concatenate([heat.images for heat in heats]),
        )

    def _heat(self, subnets: Subnets, stops: list[int]) -> Outcome:
        order = self._contested_first()
        marks = np.zeros((len(subnets), len(order)), dtype=np.bool_)
        images = np.zeros(len(subnets), dtype=np.int64)
        running = np.arange(len(subnets))
        for start, stop in pairwise([0, *stops]):
            if start and len(running):
                running = running[self._may_place(marks[running], order[:start])]
            if not len(running):
                break
            indices = np.sort(order[start:stop])
            marks[np.ix_(running, indices)] = scoring.correct(
                self._scorer, subnets[running], indices
            )
            images[running] = stop

        panel = np.concatenate([self._panel, marks[running]])
        ranking = np.argsort(-panel.sum(axis=1), kind="stable")
        self._panel = panel[ranking[: max(_PANEL_SIZE, self._places)]]
        return Outcome(np.where(images == len(order), marks.mean(axis=1), np.nan), images)

    def _contested_first(self) -> NDArray[np.int64]:
        right = self._panel.sum(axis=0)[self._shuffled]
        return self._shuffled[np.argsort(-right * (len(self._panel) - right), kind="stable")]

    def _may_place(self, marks: NDArray[np.bool_], seen: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Whether each candidate's best case reaches the last place, given its rivals' worst."""
        total, error = self._forecast(marks, seen)
        margin = _STANDARD_ERRORS * error
        assured = np.concatenate([self._panel.sum(axis=1), total - margin])
        return total + margin >= np.sort(assured)[-self._places]

    def _forecast(self, marks: NDArray[np.bool_], seen: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """How many images each candidate should get right in all, and the standard error of that.
        Candidates are paired, image by image, with the panel's average."""
        average = self._panel.mean(axis=0)
        differences = marks[:, seen] - average[seen]
        # The slice is measured by its share of the disagreement, not of the images.
        disagreement = self._disagreement()
        share = disagreement[seen].sum() / disagreement.sum()
        # One more difference than was seen: agreeing so far does not prove agreeing everywhere.
        variance = (np.square(differences).sum(axis=1) + 1) * (1 - share) / share**2
        return average.sum() + differences.sum(axis=1) / share, np.sqrt(variance)

    def _disagreement(self) -> Floats:
        """For each image, the variance of a new candidate's mark."""
        size = len(self._panel)
        right = self._panel.sum(axis=0)
        minority = np.minimum(right, size - right)
        # A newcomer breaks as many unanimous votes as each member does alone (Good-Turing).
        unanimous = minority == 0
        broken = ((minority == 1).sum() / size + 1) / (unanimous.sum() + 1)
        return np.where(unanimous, broken, right * (size - right) / size**2)
