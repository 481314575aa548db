"""Scores a generation on growing slices of the images, and stops early for those that trail.

Only candidates that may become parents need a full score. Two things find them cheaply:

- Good subnets agree on most images, and those images tell them apart least. So the images on which
  the best finishers so far disagree come first.
- After each slice a paired test places each candidate against the score that it must beat. Close
  candidates stay undecided almost to the last image, so only the better half of the field goes on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from s4ext.search import scoring
from s4ext.search.scoring import ImageScorer
from s4ext.search.uncertainty import Floats
from s4ext.space import Subnets

_MAX_HALVINGS = 4
_MIN_IMAGES = 64
_STANDARD_ERRORS = 1.64  # 95%, one-sided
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
        order = self._contested_first()
        marks = np.zeros((len(subnets), len(order)), dtype=np.bool_)
        images = np.zeros(len(subnets), dtype=np.int64)
        running = np.arange(len(subnets))
        quota = len(subnets)
        for start, stop in zip([0, *self._stops], self._stops, strict=False):
            if start:
                quota = math.ceil(quota / 2)
                running = running[self._going_on(marks[running], order[:start], quota)]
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

    def _going_on(
        self, marks: NDArray[np.bool_], seen: NDArray[np.int64], quota: int
    ) -> NDArray[np.int64]:
        """The rows of `marks` that get the next slice."""
        marks = marks[:, seen]
        ranking = np.argsort(-marks.sum(axis=1), kind="stable")
        open_places = self._places - len(self._panel)
        if open_places > 0:
            return np.sort(ranking[: max(quota, open_places)])

        lead, error = self._lead(marks, seen)
        rank = np.argsort(ranking)
        clearly_in = (lead > _STANDARD_ERRORS * error) & (rank < self._places)
        clearly_out = lead < -_STANDARD_ERRORS * error
        return np.flatnonzero(clearly_in | (~clearly_out & (rank < quota)))

    def _lead(self, marks: NDArray[np.bool_], seen: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """By how many images each candidate should finish ahead of the last place, and the standard
        error of that. Candidates are paired, image by image, with the panel's average."""
        average = self._panel.mean(axis=0)
        differences = marks - average[seen]
        # The slice is measured by its share of the disagreement, not of the images.
        disagreement = self._disagreement()
        share = disagreement[seen].sum() / disagreement.sum()
        total = average.sum() + differences.sum(axis=1) / share
        # One more difference than was seen: agreeing so far does not prove agreeing everywhere.
        variance = (np.square(differences).sum(axis=1) + 1) * (1 - share) / share**2
        return total - self._panel[self._places - 1].sum(), np.sqrt(variance)

    def _disagreement(self) -> Floats:
        """For each image, the variance of a new candidate's mark."""
        size = len(self._panel)
        right = self._panel.sum(axis=0)
        minority = np.minimum(right, size - right)
        # A newcomer breaks as many unanimous votes as each member does alone (Good-Turing).
        unanimous = minority == 0
        broken = ((minority == 1).sum() / size + 1) / (unanimous.sum() + 1)
        return np.where(unanimous, broken, right * (size - right) / size**2)
