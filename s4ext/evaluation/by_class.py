"""Accuracy by class, and the figures that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class ClassAccuracy:
    """How many images of each class each subnet got right. Classes are in the supernet's order.

    Attributes:
        correct: [subnets, classes]: the images that were classified correctly.
        images: [classes]: all images.
    """

    correct: NDArray[np.int64]
    images: NDArray[np.int64]

    @property
    def by_class(self) -> Floats:
        """[subnets, classes]: each class's recall, or NaN if it has no images."""
        return self.correct / np.where(self.images > 0, self.images, np.nan)

    @property
    def accuracy(self) -> Floats:
        return self.correct.sum(axis=1) / self.images.sum()

    @property
    def balanced_accuracy(self) -> Floats:
        """The mean of `by_class` over the classes that have images."""
        weights = class_weights(self.images)
        return weighted_sums(self.correct, weights) / weighted_sums(self.images[None], weights)

    @property
    def balanced_standard_error(self) -> Floats:
        present = self.images > 0
        images = self.images[present]
        # One more image, of average recall: a class's few images may all be right by luck.
        recall = (self.correct[:, present] + self.balanced_accuracy[:, None]) / (images + 1)
        return np.sqrt((recall * (1 - recall) / images).sum(axis=1)) / len(images)

    @property
    def baseline(self) -> float:
        """The accuracy of always guessing the commonest class."""
        return float(self.images.max() / self.images.sum())

    @property
    def balanced_baseline(self) -> float:
        """The balanced accuracy of any guess that ignores the image."""
        return 1 / int(np.count_nonzero(self.images))


def class_weights(images: NDArray[np.int64]) -> Floats:
    """What an image of each class weighs if all classes count equally. The mean image weighs 1."""
    return images.sum() / (np.count_nonzero(images) * np.maximum(images, 1))


def weighted_sums(values: NDArray[Any], weights: Floats) -> Floats:
    """Of each row. Columns of one weight are added first, so that equal counts tie exactly."""
    distinct = np.unique(weights)
    sums = [values[:, weights == weight].sum(axis=1, dtype=np.float64) for weight in distinct]
    return (np.stack(sums, axis=1) * distinct).sum(axis=1)
