"""An evaluator on fixed data, as the score that the drivers take."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from s4ext.evaluation import metrics
from s4ext.evaluation.selection import Selection
from s4ext.space import Subnet


class Scorer:
    """Top-1 accuracy on fixed data, which can also score chosen images one by one."""

    def __init__(
        self,
        measure: Callable[[Sequence[Subnet], Selection, metrics.Metric], NDArray],
        select: Callable[[ArrayLike | None], Selection],
        num_images: int,
    ) -> None:
        self._measure, self._select = measure, select
        self.num_images = num_images

    def __call__(self, subnets: Sequence[Subnet]) -> NDArray[np.float64]:
        return self._measure(subnets, self._select(None), metrics.hits(1, summed=True))

    def correct(self, subnets: Sequence[Subnet], indices: ArrayLike) -> NDArray[np.bool_]:
        return self._measure(subnets, self._select(indices), metrics.hits(1, summed=False))

    def losses(self, subnets: Sequence[Subnet], indices: ArrayLike) -> NDArray[np.float32]:
        return self._measure(subnets, self._select(indices), metrics.LOSSES)
