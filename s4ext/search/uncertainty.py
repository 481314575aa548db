"""The mean of a table of subnets by images, with the noise of having drawn both at random."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BOOTSTRAP_DRAWS = 1000
_BOOTSTRAP_UNITS = 256


@dataclass(frozen=True)
class Margins:
    """What the estimate needs of one table of values [subnets, images] for each dimension."""

    by_subnet: Floats
    """[subnets, dimensions]: means over images."""
    by_image: Floats
    """[images, dimensions]: means over subnets."""
    mean_square: Floats
    """[dimensions]"""

    def variances(self) -> Floats:
        """[3, dimensions]: the variance of the table's mean as its subnets show it, as its images
        show it, and the part that both of those include: noise in single cells."""
        subnets, images = len(self.by_subnet), len(self.by_image)
        across, down = self.by_subnet.var(axis=0), self.by_image.var(axis=0)
        if images == 1:
            return np.stack([across / (subnets - 1), 0 * down, 0 * down])
        cells = self.mean_square - self.by_subnet.mean(axis=0) ** 2 - across - down
        freedom = np.array([subnets - 1, images - 1, (subnets - 1) * (images - 1)])
        return np.stack([across, down, cells]) / freedom[:, None]


def estimate(tables: Sequence[Margins], rng: np.random.Generator) -> tuple[Floats, Floats, Floats]:
    """The mean, its standard error, and bootstrap draws of it, from tables that share no subnet or
    image. Every image weighs the same."""
    images = np.array([len(table.by_image) for table in tables])
    weights = images / images.sum()
    mean = weights @ np.stack([table.by_subnet.mean(axis=0) for table in tables])
    # Values that cancel exactly must give 0, not a rounding error with a sign.
    size = np.sqrt(weights @ np.stack([table.mean_square for table in tables]))
    mean[np.abs(mean) <= 1e-12 * size] = 0

    across, down, cells = np.tensordot(weights**2, [table.variances() for table in tables], 1)
    error = np.sqrt(np.maximum(across + down - cells, np.maximum(across, down)))

    deviations = _resampled([table.by_subnet for table in tables], weights, rng)
    deviations += _resampled([table.by_image for table in tables], weights, rng)
    # Resampling both margins counts the cells' noise twice. Scaling takes that out.
    spread = deviations.std(axis=0)
    return mean, error, mean + deviations * error / np.where(spread > 0, spread, np.inf)


def _resampled(margins: Sequence[Floats], weights: Floats, rng: np.random.Generator) -> Floats:
    """[draws, dimensions]: how far the mean moves when these rows are drawn with replacement."""
    parts = np.concatenate(
        [w * (m - m.mean(axis=0)) / len(m) for m, w in zip(margins, weights, strict=True)]
    )
    # Random groups of rows stand in for the rows, so that the cost does not grow with the images.
    units = np.zeros((min(len(parts), _BOOTSTRAP_UNITS), parts.shape[1]))
    np.add.at(units, rng.permutation(len(parts)) % len(units), parts)
    picks = rng.integers(len(units), size=(len(units), _BOOTSTRAP_DRAWS))
    moves: Floats = np.take(units, picks, axis=0).sum(axis=0)
    return moves
