"""The exact chance that a uniform path fits, from the distinct totals of its two halves."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from s4ext.space.chain.graph import Floats, Integers, Limited

_MAX_TOTALS = 1 << 21
_MAX_PAIRS = 1 << 25
# Halves this long that still grow show that the whole would not fit, at little cost.
_TRIAL_TOTALS = 1 << 16
# Fewer keep each path's chance within a float's range.
_MAX_PATHS = 10**300


class _Sums(NamedTuple):
    totals: Integers
    """[sums, costs], distinct and ascending."""
    chances: Floats


def exact_share(graph: Limited) -> float | None:
    """None if the totals are too many to list."""
    if not len(graph.high):
        return 1.0
    if graph.paths > _MAX_PATHS:
        return None
    # By node: the sums of the layers before `first`, and those of the layers from `last` on.
    heads = tails = {0: _Sums(graph.start()[1], np.ones(1))}
    first, last = 0, len(graph.layers)
    cells, is_single = math.prod((graph.high + 1).tolist()), len(graph.high) == 1
    while first < last:
        ahead, behind = (sum(len(own.totals) for own in side.values()) for side in (heads, tails))
        # Several costs are paired one by one, so their tails stay short.
        is_front = ahead <= behind * (1 if is_single else 4096)
        index = first if is_front else last - 1
        options, nodes = graph.radices[index], len(graph.most[index + is_front])
        growing = ahead * behind * math.prod(graph.radices[first:last])
        is_long = (min(ahead, behind) if is_single else ahead) > _TRIAL_TOTALS
        if nodes * cells > _MAX_TOTALS and (
            (ahead if is_front else behind) * options > _MAX_TOTALS
            or (is_long and growing > _MAX_TOTALS**2)
        ):
            return None
        if is_front:
            heads, first = _grown(graph, index, heads, is_front), first + 1
        else:
            tails, last = _grown(graph, index, tails, is_front), last - 1
    pairs = [(heads[node], tails[node]) for node in heads if node in tails]
    if not is_single and sum(len(a.totals) * len(b.totals) for a, b in pairs) > _MAX_PAIRS:
        return None
    return min(math.fsum(_paired(graph, *pair) for pair in pairs), 1.0)


def _grown(graph: Limited, index: int, sums: dict[int, _Sums], is_front: bool) -> dict[int, _Sums]:
    """The sums on the other side of a layer."""
    targets, sizes = graph.layers[index]
    parts = defaultdict(list)
    for source, row in enumerate(targets.tolist()):
        for target, size in zip(row, sizes[source], strict=True):
            near, far = (source, target) if is_front else (target, source)
            if near in sums:
                parts[far].append((sums[near], size))
    grown = {}
    for node, own in parts.items():
        totals = np.concatenate([each.totals + size for each, size in own])
        chances = np.concatenate([each.chances for each, _ in own]) / targets.shape[1]
        if (fits := (totals <= graph.high).all(1)).any():
            grown[node] = _distinct(totals[fits], chances[fits])
    return grown


def _distinct(totals: Integers, chances: Floats) -> _Sums:
    if totals.shape[1] == 1 and totals.max() < 8 * len(totals):
        chances = np.bincount(totals[:, 0], chances).astype(np.float64)
        return _Sums(np.argwhere(chances), chances[chances > 0])
    order = np.lexsort(totals.T)
    starts = np.flatnonzero(np.diff(totals[order], axis=0, prepend=-1).any(1))
    return _Sums(totals[order[starts]], np.add.reduceat(chances[order], starts))


def _paired(graph: Limited, heads: _Sums, tails: _Sums) -> float:
    low, high = graph.low - heads.totals, graph.high - heads.totals
    if len(graph.high) > 1:
        fits = ((low[:, None] <= tails.totals) & (tails.totals <= high[:, None])).all(2)
        return float(np.einsum("i,ij,j", heads.chances, fits, tails.chances))
    first = np.searchsorted(tails.totals[:, 0], low[:, 0])
    last = np.searchsorted(tails.totals[:, 0], high[:, 0], side="right")
    before = np.append(0, tails.chances.cumsum())
    after = np.append(tails.chances[::-1].cumsum()[::-1], 0)
    # From the nearer end, so that a rare range is not lost in rounding.
    is_early = before[last] < after[first]
    within = np.where(is_early, before[last] - before[first], after[first] - after[last])
    return float(heads.chances @ within)
