"""Spreads and intervals over a few seeds or subnets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

_LEVEL = 0.95
_BOOTSTRAP_DRAWS = 2000


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The mean and the standard deviation."""
    if not values:
        return "-"
    mean = f"{np.mean(values):,.{digits}f}"
    return f"{mean} ± {np.std(values, ddof=1):,.{digits}f}" if len(values) > 1 else mean


def paired(differences: Sequence[float]) -> str:
    """The mean, with Student's interval."""
    if not differences:
        return "-"
    mean = float(np.mean(differences))
    if len(differences) == 1:
        return f"{mean:+.2f}"
    half = stats.t.ppf((1 + _LEVEL) / 2, len(differences) - 1) * stats.sem(differences)
    return f"{mean:+.2f} ({mean - half:+.2f} to {mean + half:+.2f})"


def taus(scores: ArrayLike, truth: ArrayLike) -> NDArray[np.float64]:
    """Kendall's tau-b of each row of `scores` against `truth`."""
    return np.array([stats.kendalltau(row, truth).statistic for row in np.asarray(scores)])


def resampled_taus(scores: ArrayLike, truth: ArrayLike) -> NDArray[np.float64]:
    """The mean of `taus` for bootstrap draws of the subnets. Every call draws the same ones."""
    scores, truth = np.asarray(scores), np.asarray(truth)
    draws = np.random.default_rng(0).integers(len(truth), size=(_BOOTSTRAP_DRAWS, len(truth)))
    return np.array([taus(scores[:, draw], truth[draw]).mean() for draw in draws])


def with_interval(estimate: float, draws: NDArray[np.float64], sign: str = "") -> str:
    low, high = np.nanquantile(draws, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2])
    return f"{estimate:{sign}.2f} ({low:{sign}.2f} to {high:{sign}.2f})"
