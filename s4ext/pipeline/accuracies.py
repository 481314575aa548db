"""Accuracies as results hold them in JSON."""

from __future__ import annotations

import math
from typing import Any

from s4ext.evaluation import ClassAccuracy


def standard_error(accuracy: float, images: int) -> float:
    return math.sqrt(accuracy * (1 - accuracy) / images)


def split_figures(found: ClassAccuracy) -> dict[str, Any]:
    """What depends on the labels alone."""
    return {
        "images_by_class": found.images.tolist(),
        "baseline": found.baseline,
        "balanced_baseline": found.balanced_baseline,
    }


def subnet_figures(found: ClassAccuracy) -> list[dict[str, Any]]:
    images = int(found.images.sum())
    columns = found.accuracy, found.balanced_accuracy, found.balanced_standard_error, found.by_class
    return [
        {
            "accuracy": accuracy,
            "standard_error": standard_error(accuracy, images),
            "balanced_accuracy": balanced,
            "balanced_standard_error": error,
            "accuracy_by_class": [None if math.isnan(own) else own for own in by_class],
        }
        for accuracy, balanced, error, by_class in zip(*(c.tolist() for c in columns), strict=True)
    ]


def figures(found: ClassAccuracy) -> dict[str, Any]:
    """Of one network on one split."""
    (own,) = subnet_figures(found)
    return own | split_figures(found)
