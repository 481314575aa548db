"""What the drivers ask of a scoring function, and the checks on what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from s4ext.errors import S4Error
from s4ext.evaluation.scorer import Scorer
from s4ext.space import SearchSpace, Subnet
from s4ext.space.values import checked_integer, shown

Score = Callable[[Sequence[Subnet]], ArrayLike]
"""Gives one finite number for each subnet. Higher is better."""


@runtime_checkable
class ImageScorer(Protocol):
    """A `Score` that can tell which images were classified correctly.

    It is their share, unless it is a `Scorer` with another metric.
    """

    @property
    def num_images(self) -> int: ...

    def __call__(self, subnets: Sequence[Subnet], /) -> ArrayLike: ...

    def correct(
        self, subnets: Sequence[Subnet], indices: NDArray[np.int64], /
    ) -> NDArray[np.bool_]:
        """[subnets, indices]"""


def check_space(space: object) -> None:
    if not isinstance(space, SearchSpace):
        raise S4Error(f"expected a SearchSpace, not {shown(space)}")


def check_callable(name: str, function: object, optional: bool = False) -> None:
    if not callable(function) and not (optional and function is None):
        raise S4Error(f"{name} must be a function, not {shown(function)}")


def check_option(name: str, value: object, options: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise S4Error(f"{name} must be {' or '.join(map(repr, options))}, not {shown(value)}")


def num_images(scorer: ImageScorer) -> int:
    return checked_integer("the scorer's num_images", scorer.num_images, 1)


def scores(score: Score, subnets: Sequence[Subnet]) -> NDArray[np.float64]:
    returned = score(subnets)
    try:
        values = np.asarray(_as_list(returned), dtype=np.float64)
    except (TypeError, ValueError):
        raise S4Error(f"the score must return numbers, not {shown(returned)}") from None
    if values.shape != (len(subnets),):
        raise S4Error(
            f"the score must return one number for each of {len(subnets)} subnets, "
            f"but its result has shape {values.shape}"
        )
    if not np.isfinite(values).all():
        first = int(np.argmin(np.isfinite(values)))
        raise S4Error(f"the score of {subnets[first]} is {values[first]}: it must be finite")
    return values


def image_weights(scorer: ImageScorer) -> NDArray[np.float64]:
    """What each image counts for in the score. Their mean is 1."""
    return scorer.image_weights if isinstance(scorer, Scorer) else np.ones(num_images(scorer))


def image_scores(
    scorer: ImageScorer, subnets: Sequence[Subnet], indices: NDArray[np.int64]
) -> NDArray[Any]:
    """[subnets, indices]: bool for an accuracy, and floats for a loss."""
    if isinstance(scorer, Scorer):
        return scorer.image_scores(subnets, indices)
    marks = np.asarray(scorer.correct(subnets, indices))
    if marks.shape != (len(subnets), len(indices)) or marks.dtype != np.bool_:
        raise S4Error(
            f"correct() must return bool of shape {(len(subnets), len(indices))}, "
            f"not {marks.dtype} of shape {marks.shape}"
        )
    return marks


def _as_list(values: object) -> object:
    # A tensor converts this way from any device and type, with or without a gradient.
    return values.tolist() if hasattr(values, "tolist") else values
