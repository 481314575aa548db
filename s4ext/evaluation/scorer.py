"""An evaluator on fixed data, as the score that the drivers take."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from s4ext.errors import S4Error
from s4ext.evaluation import metrics
from s4ext.evaluation.by_class import ClassAccuracy, Floats, class_weights
from s4ext.evaluation.selection import Selection
from s4ext.space import Subnet
from s4ext.space.values import shown

METRICS = ("accuracy", "balanced_accuracy", "loss")

_MOST_MARKS_AT_ONCE = 1 << 26
_LABELS_AT_ONCE = 256


def check_metric(metric: object) -> None:
    if not isinstance(metric, str) or metric not in METRICS:
        raise S4Error(f"metric must be {' or '.join(map(repr, METRICS))}, not {shown(metric)}")


class MetricScorer(ABC):
    """Scores subnets by one of `METRICS`, on all images or image by image.

    A higher score is better, so that of "loss" is minus the cross-entropy. A score is the mean of
    `image_scores` under `image_weights`.
    """

    def __init__(self, metric: str, num_images: int, num_classes: int) -> None:
        check_metric(metric)
        self.metric, self.num_images, self.num_classes = metric, num_images, num_classes

    @property
    @abstractmethod
    def labels(self) -> NDArray[np.int64]: ...

    @abstractmethod
    def correct(self, subnets: Sequence[Subnet], indices: Any) -> NDArray[np.bool_]:
        """[subnets, indices]: whether the top class is the label."""

    @abstractmethod
    def losses(self, subnets: Sequence[Subnet], indices: Any) -> NDArray[np.float32]:
        """[subnets, indices]: the cross-entropy."""

    @abstractmethod
    def accuracy(self, subnets: Sequence[Subnet]) -> Floats: ...

    @abstractmethod
    def loss(self, subnets: Sequence[Subnet]) -> Floats: ...

    def __call__(self, subnets: Sequence[Subnet]) -> Floats:
        if self.metric == "balanced_accuracy":
            return self.by_class(subnets).balanced_accuracy
        return -self.loss(subnets) if self.metric == "loss" else self.accuracy(subnets)

    def image_scores(self, subnets: Sequence[Subnet], indices: Any) -> NDArray[Any]:
        if self.metric == "loss":
            return -self.losses(subnets, indices)
        return self.correct(subnets, indices)

    @property
    def image_weights(self) -> Floats:
        """Their mean is 1."""
        if self.metric == "balanced_accuracy":
            return class_weights(np.bincount(self.labels))[self.labels]
        return np.ones(self.num_images)

    def by_class(self, subnets: Sequence[Subnet]) -> ClassAccuracy:
        if not self.num_images:
            raise S4Error("the data holds 0 images")
        counts = np.zeros((len(subnets), self.num_classes), dtype=np.int64)
        # Dividing the images, unlike the subnets, loses no shared work.
        size = max(_MOST_MARKS_AT_ONCE // max(len(subnets), 1), 1)
        for indices in np.split(np.arange(self.num_images), range(size, self.num_images, size)):
            marks, labels = self.correct(subnets, indices), self.labels[indices]
            for own, row in zip(counts, marks, strict=True):
                own += np.bincount(labels[row], minlength=self.num_classes)
        return ClassAccuracy(counts, np.bincount(self.labels, minlength=self.num_classes))


class Scorer(MetricScorer):
    """What `Evaluator.scorer` returns."""

    def __init__(
        self,
        measure: Callable[[Sequence[Subnet], Selection, metrics.Metric], NDArray],
        select: Callable[[ArrayLike | None], Selection],
        metric: str,
        num_images: int,
        num_classes: int,
    ) -> None:
        super().__init__(metric, num_images, num_classes)
        self._measure, self._select = measure, select

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        source, labels = self._select(None).source, np.zeros(self.num_images, dtype=np.int64)
        for start in range(0, self.num_images, _LABELS_AT_ONCE):
            span = slice(start, min(start + _LABELS_AT_ONCE, self.num_images))
            labels[span] = source.read(span)[1].cpu().numpy()
        return labels

    def correct(self, subnets: Sequence[Subnet], indices: ArrayLike) -> NDArray[np.bool_]:
        return self._measure(subnets, self._select(indices), metrics.hits(1, summed=False))

    def losses(self, subnets: Sequence[Subnet], indices: ArrayLike) -> NDArray[np.float32]:
        return self._measure(subnets, self._select(indices), metrics.LOSSES)

    def accuracy(self, subnets: Sequence[Subnet]) -> Floats:
        return self._measure(subnets, self._select(None), metrics.hits(1, summed=True))

    def loss(self, subnets: Sequence[Subnet]) -> Floats:
        return self._measure(subnets, self._select(None), metrics.LOSS)
