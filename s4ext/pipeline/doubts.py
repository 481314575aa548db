"""Reasons to distrust what a run has measured, each with what to change."""

from __future__ import annotations

import math

from s4ext.config.schema import ExploreConfig
from s4ext.evaluation import ClassAccuracy
from s4ext.pipeline.chance import against_chance_text, best_of_many_beats_chance
from s4ext.search import Iteration

_ERRORS_FROM_ZERO = 2
_ERRORS_OF_CLEAR_ASCENT = 3
_LEAST_CONFIDENCE = 0.5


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
