"""The exact share of a space's subnets that fit a budget, without the table that sampling needs.

Blocks with the same options add up to few distinct sizes, whose distribution is the same at every
depth and in neighbouring spaces. What is left is to pair two such distributions.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from s4ext.space.budget import Budget, limits_of
from s4ext.space.encoding import Encoding
from s4ext.space.layout import Layout
from s4ext.space.sizes import MEASURES, block_sizes, check_size, fitting_of, fixed_sizes
from s4ext.space.values import Number

_MEASURED = [MEASURES.index("params"), MEASURES.index("macs")]
_MOST_TOTALS = 1 << 21
_MOST_MULTIPLES = 1 << 17


class _Totals(NamedTuple):
    sizes: NDArray[np.int64]
    """[totals, 2]"""
    chances: NDArray[np.float64]


class _Decisions(NamedTuple):
    """Of one dimension at one width and depth."""

    least: list[int]
    most: list[int]
    extras: list[tuple[bytes, int]]
    """What each choice adds to the least, as int64 [choices, 2], and in how many decisions."""


class _NeedsTable(Exception):
    """The sizes are too many or too irregular to pair."""


_NOTHING = _Totals(np.zeros((1, 2), dtype=np.int64), np.ones(1))


def share_of(encoding: Encoding, budget: Budget) -> float:
    widths, depths, *others = encoding.choices
    alike = tuple(others), encoding.per_block, budget
    try:
        shares = [_share(encoding.family, *shape, *alike) for shape in product(widths, depths)]
    except _NeedsTable:
        return fitting_of(encoding, budget).share()
    return max(math.fsum(shares) / len(shares), sys.float_info.min) if any(shares) else 0.0


@lru_cache(maxsize=1 << 14)
def _share(
    family: Layout[Any],
    embed_dim: int,
    depth: int,
    others: tuple[tuple[Number, ...], ...],
    per_block: bool,
    budget: Budget,
) -> float:
    """At one width and depth. It is 0 only if nothing fits."""
    parts = [
        _decisions(family, embed_dim, depth, name, values, per_block)
        for name, values in zip(family.dimensions[2:], others, strict=True)
    ]
    fixed = fixed_sizes(family, embed_dim, depth)[_MEASURED].tolist()
    least_params, least_macs = map(sum, zip(fixed, *(part.least for part in parts), strict=True))
    most_params, most_macs = map(sum, zip(fixed, *(part.most for part in parts), strict=True))
    check_size(max(most_params, most_macs))
    low, params, macs = limits_of(budget)
    if least_params > params or least_macs > macs or most_params < low:
        return 0.0
    binds = most_params > params or least_params < low, most_macs > macs
    if not any(binds):
        return 1.0
    sums = [_sum_of(options, count, *binds) for part in parts for options, count in part.extras]
    halves = _halves(sums, all(binds))
    return _paired(*halves, low - least_params, params - least_params, macs - least_macs)


@lru_cache(maxsize=1 << 12)
def _decisions(
    family: Layout[Any],
    embed_dim: int,
    depth: int,
    dimension: str,
    values: tuple[Number, ...],
    per_block: bool,
) -> _Decisions:
    sizes = block_sizes(family, embed_dim, depth, dimension, values)[..., _MEASURED]
    sizes = sizes if per_block else sizes.sum(axis=0, keepdims=True)
    least = sizes.min(axis=1, keepdims=True)
    extras = Counter(row.tobytes() for row in sizes - least)
    most = sizes.max(axis=1).sum(axis=0)
    return _Decisions(least.sum(axis=(0, 1)).tolist(), most.tolist(), list(extras.items()))


def _sum_of(options: bytes, count: int, params: bool, macs: bool) -> _Totals:
    """Of so many like decisions, in the measures that bind. The totals ascend."""
    sizes = np.frombuffer(options, np.int64).reshape(-1, 2) * [params, macs]
    if count == 1:
        return _merged(_Totals(sizes, np.full(len(sizes), 1 / len(sizes))))
    # An option adds so many heads or channels, and both measures grow in step with those.
    unit = np.gcd.reduce(sizes)
    multiples = (sizes // np.maximum(unit, 1)).max(axis=1)
    if (np.outer(multiples, unit) != sizes).any() or multiples.max() * count > _MOST_MULTIPLES:
        raise _NeedsTable
    chances = _chances_of_sums(tuple(multiples.tolist()), count)
    reached = np.flatnonzero(chances)
    return _Totals(np.outer(reached, unit), chances[reached])


@lru_cache(maxsize=256)
def _chances_of_sums(multiples: tuple[int, ...], count: int) -> NDArray[np.float64]:
    """At index n, the chance that so many draws add up to n. It is 0 only if they cannot."""
    fewer = _chances_of_sums(multiples, count - 1) if count > 1 else np.ones(1)
    chances = np.zeros(len(fewer) + max(multiples))
    for multiple in multiples:
        chances[multiple : multiple + len(fewer)] += fewer
    return np.where(chances > 0, np.maximum(chances / len(multiples), math.ulp(0)), 0)


def _added(one: _Totals, other: _Totals) -> _Totals:
    if len(one.chances) * len(other.chances) > _MOST_TOTALS:
        raise _NeedsTable
    sizes = (one.sizes[:, None] + other.sizes).reshape(-1, 2)
    return _Totals(sizes, np.outer(one.chances, other.chances).ravel())


def _merged(totals: _Totals) -> _Totals:
    order = np.lexsort(totals.sizes.T[::-1])
    sizes = totals.sizes[order]
    starts = np.flatnonzero(np.diff(sizes, axis=0, prepend=-1).any(axis=1))
    return _Totals(sizes[starts], np.add.reduceat(totals.chances[order], starts))


def _halves(sums: list[_Totals], both_bind: bool) -> tuple[_Totals, _Totals]:
    """The second ascends in both measures, which a mix of unlike decisions need not."""
    second, *rest = sorted(sums, key=lambda totals: -len(totals.chances))
    first = _NOTHING
    for totals in rest:
        if both_bind or len(first.chances) <= len(second.chances):
            first = _added(first, totals)
        else:
            second = _merged(_added(second, totals))
    if (np.diff(second.sizes, axis=0) < 0).any():
        raise _NeedsTable
    return first, second


def _paired(first: _Totals, second: _Totals, low: int, params: int, macs: int) -> float:
    """The chance that the sum of the two lies within the limits."""
    starts = np.searchsorted(second.sizes[:, 0], low - first.sizes[:, 0], side="left")
    stops = np.minimum(
        np.searchsorted(second.sizes[:, 0], params - first.sizes[:, 0], side="right"),
        np.searchsorted(second.sizes[:, 1], macs - first.sizes[:, 1], side="right"),
    )
    if not (fits := starts < stops).any():
        return 0.0
    starts, stops = starts[fits], stops[fits]
    below = np.concatenate([[0], second.chances.cumsum()])
    above = np.concatenate([second.chances[::-1].cumsum()[::-1], [0]])
    # From the nearer end, or a rare range would be lost in rounding.
    chances = np.where(
        below[starts] < 0.5, below[stops] - below[starts], above[starts] - above[stops]
    )
    return min(max(float((first.chances[fits] * chances).sum()), sys.float_info.min), 1.0)
