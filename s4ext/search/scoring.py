"""What the search asks of a scoring function, and the checks on what it returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from s4ext.errors import BudgetError, S4Error
from s4ext.evaluation.by_class import weighted_sums
from s4ext.evaluation.scorer import Scorer
from s4ext.space import Budget, SearchSpace, Subnet
from s4ext.space.values import checked_integer, shown

Score = Callable[[Sequence[Subnet]], ArrayLike]
"""Gives one finite number for each subnet. Higher is better."""


@runtime_checkable
class ImageScorer(Protocol):
    """A `Score` that can tell which images were classified correctly.

    The score is their share, unless this is a `Scorer` with another metric.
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


def check_start(start: object, space: SearchSpace, budget: Budget) -> None:
    if not isinstance(start, Subnet) or start not in space:
        raise S4Error(f"start must be a subnet of the space, not {shown(start)}")
    if not budget.allows(space.family, [start]).all():
        raise BudgetError(f"the start subnet does not fit {budget}: {start}")


def check_callable(name: str, function: object, optional: bool = False) -> None:
    if not callable(function) and not (optional and function is None):
        raise S4Error(f"{name} must be a function, not {shown(function)}")


def check_option(name: str, value: object, options: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise S4Error(f"{name} must be {' or '.join(map(repr, options))}, not {shown(value)}")


def checked_scores(returned: object, subnets: Sequence[Subnet]) -> NDArray[np.float64]:
    try:
        # A tensor converts this way from any device and type, with or without a gradient.
        values = np.asarray(getattr(returned, "tolist", lambda: returned)(), dtype=np.float64)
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


class Meter:
    """Any `Score`, with its results checked and its work counted.

    A plain function cannot score chosen images, so it is treated as having one.
    """

    def __init__(self, score: Any, name: str = "score") -> None:
        check_callable(name, score)
        self._score, self.by_image = score, isinstance(score, ImageScorer)
        self.metric = score.metric if isinstance(score, Scorer) else None
        self._total = 1
        if self.by_image:
            self._total = checked_integer("the scorer's num_images", score.num_images, 1)
        self.images: NDArray[np.int64] = np.arange(self._total)
        """Those that a call runs on."""
        self.weights = score.image_weights if self.metric else np.ones(self._total)
        """What each of the scorer's images counts for. Their mean is 1."""
        self._work: list[int] = []

    @classmethod
    def of(cls, score: Score) -> Meter:
        return score if isinstance(score, Meter) else cls(score)

    def limited_to(self, images: NDArray[np.int64]) -> Meter:
        """Its work counts as this one's."""
        limited = copy.copy(self)
        limited.images = np.sort(images)
        return limited

    def take_work(self) -> int | None:
        """The subnet-images since this was last called. None for a plain function."""
        work, self._work[:] = sum(self._work), []
        return work if self.by_image else None

    def __call__(self, subnets: Sequence[Subnet]) -> NDArray[np.float64]:
        if len(self.images) < self._total:
            weights = self.weights[self.images]
            return weighted_sums(self.image_scores(subnets, self.images), weights) / weights.sum()
        self._work.append(len(subnets) * self._total)
        return checked_scores(self._score(subnets), subnets)

    def image_scores(self, subnets: Sequence[Subnet], indices: NDArray[np.int64]) -> NDArray[Any]:
        """[subnets, indices]: bool for an accuracy, and else floats."""
        if not self.by_image:
            return self(subnets)[:, None]
        self._work.append(len(subnets) * len(indices))
        if self.metric:
            return np.asarray(self._score.image_scores(subnets, indices))
        correct = np.asarray(self._score.correct(subnets, indices))
        if correct.shape != (len(subnets), len(indices)) or correct.dtype != np.bool_:
            raise S4Error(
                f"correct() must return bool of shape {(len(subnets), len(indices))}, "
                f"not {correct.dtype} of shape {correct.shape}"
            )
        return correct
