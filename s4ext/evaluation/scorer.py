"""An evaluator on fixed data, as the score that `explore` and `evolve` take."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Sized
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from s4ext.data.samples import check_not_empty
from s4ext.errors import S4Error
from s4ext.evaluation.by_class import ClassAccuracy, Floats, class_weights
from s4ext.space import Subnet
from s4ext.space.values import shown

METRICS = ("accuracy", "balanced_accuracy", "loss")
"""Those that read labels. "divergence" reads a reference instead."""

Quantity = Literal["correct", "losses", "divergences"]

_MOST_VALUES_AT_ONCE = 1 << 26


class Scorer(ABC):
    """Scores subnets by one metric, on all images or image by image.

    A higher score is better, so that of "loss" or "divergence" is minus that figure. A score is the
    mean of `image_scores` under `image_weights`. A subclass gives `labels` and `measure`.
    """

    def __init__(self, metric: str, num_images: int, num_classes: int) -> None:
        known = (*METRICS, "divergence")
        if not isinstance(metric, str) or metric not in known:
            raise S4Error(f"metric must be {' or '.join(map(repr, known))}, not {shown(metric)}")
        self.metric, self.num_images, self.num_classes = metric, num_images, num_classes

    @property
    @abstractmethod
    def labels(self) -> NDArray[np.int64]: ...

    @abstractmethod
    def measure(self, quantity: Quantity, subnets: Sequence[Subnet], indices: Any) -> NDArray[Any]:
        """[subnets, indices]: what the `Evaluator` method of that name gives."""

    def correct(self, subnets: Sequence[Subnet], indices: Any) -> NDArray[np.bool_]:
        return self.measure("correct", subnets, indices)

    def accuracy(self, subnets: Sequence[Subnet]) -> Floats:
        return self._mean("correct", subnets)

    def loss(self, subnets: Sequence[Subnet]) -> Floats:
        return self._mean("losses", subnets)

    def divergence(self, subnets: Sequence[Subnet]) -> Floats:
        return self._mean("divergences", subnets)

    def __call__(self, subnets: Sequence[Subnet]) -> Floats:
        if self.metric == "balanced_accuracy":
            return self.by_class(subnets).balanced_accuracy
        if self.metric == "accuracy":
            return self.accuracy(subnets)
        return -(self.loss if self.metric == "loss" else self.divergence)(subnets)

    def image_scores(self, subnets: Sequence[Subnet], indices: Any) -> NDArray[Any]:
        """[subnets, indices]: bool for an accuracy, and else floats."""
        if self.metric in ("accuracy", "balanced_accuracy"):
            return self.correct(subnets, indices)
        return -self.measure("losses" if self.metric == "loss" else "divergences", subnets, indices)

    @property
    def image_weights(self) -> Floats:
        """Their mean is 1."""
        if self.metric == "balanced_accuracy":
            return class_weights(np.bincount(self.labels))[self.labels]
        return np.ones(self.num_images)

    def by_class(self, subnets: Sequence[Subnet]) -> ClassAccuracy:
        counts = np.zeros((len(subnets), self.num_classes), dtype=np.int64)
        for indices in self._parts(subnets):
            labels = self.labels[indices]
            for own, is_right in zip(counts, self.correct(subnets, indices), strict=True):
                own += np.bincount(labels[is_right], minlength=self.num_classes)
        return ClassAccuracy(counts, np.bincount(self.labels, minlength=self.num_classes))

    def _mean(self, quantity: Quantity, subnets: Sequence[Subnet]) -> Floats:
        parts = (self.measure(quantity, subnets, indices) for indices in self._parts(subnets))
        sums: Floats = np.sum([part.sum(axis=1, dtype=np.float64) for part in parts], axis=0)
        return sums / self.num_images

    def _parts(self, subnets: Sequence[Subnet]) -> Iterator[NDArray[np.int64]]:
        """Dividing the images, unlike the subnets, bounds memory and loses no shared work."""
        check_not_empty(self.num_images)
        rows = len(subnets) if isinstance(subnets, Sized) else 1
        size = max(_MOST_VALUES_AT_ONCE // max(rows, 1), 1)
        for start in range(0, self.num_images, size):
            yield np.arange(start, min(start + size, self.num_images))
