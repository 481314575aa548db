"""Reasons to distrust what a run has measured, each with what to change."""

from __future__ import annotations

import math
from collections.abc import Iterator

from s4ext.config.digits import percent
from s4ext.config.schema import ExploreConfig
from s4ext.evaluation import ClassAccuracy
from s4ext.pipeline.files import Record
from s4ext.search import Iteration
from s4ext.times import time_text

_ERRORS_FROM_ZERO = 2
_ERRORS_OF_CLEAR_ASCENT = 3
_LEAST_CONFIDENCE = 0.5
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


def failure(retrained: ClassAccuracy, inherited: ClassAccuracy | None = None) -> str | None:
    """Why there is no model worth using, going by the validation split."""
    if beats_chance(retrained) or (inherited and best_of_many_beats_chance(inherited)):
        return None
    other = ", and the inherited weights are not clearly above that guess either"
    return (
        "the final model is no better than chance, as far as the validation split shows. "
        f"Retrained, it scores {against_chance_text(retrained)}{other if inherited else ''}. Check "
        "that the labels fit the images, and that each class has enough. Then repeat the command "
        f"with more epochs or another lr, in {'both train and ' if inherited else ''}retrain"
    )


def at_chance(best: ClassAccuracy) -> str | None:
    """Unless a supernet's best subnet clearly beats guessing."""
    if best_of_many_beats_chance(best):
        return None
    return (
        f"its best subnet is not clearly above chance, with {against_chance_text(best)}, so its "
        "subnets may rank by luck: raise train.epochs, try another train.lr, check the labels, or "
        "add validation images"
    )


def noisy_direction(iteration: Iteration, config: ExploreConfig) -> str | None:
    """If other subnets and images would likely have led to another move, or another stop."""
    if iteration.stop_reason == "no_legal_neighbor":
        return None
    gains = [abs(gain) for gain in iteration.gradient.values()]
    margins = [_ERRORS_FROM_ZERO * iteration.standard_error[name] for name in iteration.gradient]
    if not any(gains) and not any(margins):
        return (
            "no choice changes the score, so there is no direction to follow: raise "
            "train.epochs if the accuracy is low, or space the choices further apart"
        )
    highest = max(gain + margin for gain, margin in zip(gains, margins, strict=True))
    if iteration.stop_reason == "below_threshold" and highest <= config.threshold:
        return None
    if all(gain <= margin for gain, margin in zip(gains, margins, strict=True)):
        sign = f"every gain is within {_ERRORS_FROM_ZERO} standard errors of 0"
    elif iteration.confidence < _LEAST_CONFIDENCE and not _clearly_ascends(iteration):
        sign = f"only {iteration.confidence:.0%} of bootstrap draws agree with it"
    else:
        return None
    decision = "direction" if iteration.direction else "decision to stop"
    return (
        f"the {decision} is mostly noise, since {sign}: add validation images, raise "
        f"explore.samples from {config.samples:,}, or space the choices further apart"
    )


def _clearly_ascends(iteration: Iteration) -> bool:
    """Then the draws that disagree only pick other moves that are about as good."""
    ascent = (iteration.cosine or 0) * math.hypot(*iteration.gradient.values())
    return ascent > _ERRORS_OF_CLEAR_ASCENT * math.hypot(*iteration.standard_error.values())


def too_slow(latency: Record) -> str | None:
    """`latency` is the record of `first_within`."""
    if latency["met"] is not False:
        return None
    measured, limit = (time_text(latency[name]) for name in ("measured", "limit"))
    return (
        f"the model takes {measured}, over the limit of {limit}, and no subnet that was timed did "
        "better. Repeat the command with a slightly lower limit, while nothing else runs"
    )
