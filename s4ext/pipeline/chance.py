"""Whether one network does better than guessing."""

from __future__ import annotations

import math
from collections.abc import Iterator

from s4ext.config.digits import percent
from s4ext.evaluation import ClassAccuracy

_ERRORS = 2.5
# One of hundreds of subnets passes 3 errors by luck.
_ERRORS_FOR_THE_BEST_OF_MANY = 4


def beats_chance(found: ClassAccuracy) -> bool:
    """For a network that was not picked on these images.

    A few images prove little, so it is also enough to make half the mistakes of guessing.
    """
    return any(
        _lead(score, chance, images) > _ERRORS or chance < (1 + chance) / 2 <= score
        for score, chance, images in _comparisons(found)
    )


def best_of_many_beats_chance(found: ClassAccuracy) -> bool:
    return any(_lead(*each) > _ERRORS_FOR_THE_BEST_OF_MANY for each in _comparisons(found))


def against_chance_text(found: ClassAccuracy) -> str:
    images = int(found.images.sum())
    return (
        f"{percent(found.accuracy[0], images)} on {images:,} validation images, where always "
        f"guessing the commonest class scores {percent(found.baseline, images)}"
    )


def _comparisons(found: ClassAccuracy) -> Iterator[tuple[float, float, float]]:
    """A score, that of guessing, and how many images of equal weight they are worth.

    With a rare class, a network that has learnt much may be no more accurate than guessing.
    """
    yield float(found.accuracy[0]), found.baseline, int(found.images.sum())
    present = found.images[found.images > 0]
    worth = len(present) ** 2 / float((1 / present).sum())
    yield float(found.balanced_accuracy[0]), found.balanced_baseline, worth


def _lead(score: float, chance: float, images: float) -> float:
    """In standard errors, on a scale where they are the same for shares near 0 or 1."""
    return 2 * math.sqrt(images) * (math.asin(math.sqrt(score)) - math.asin(math.sqrt(chance)))
