"""The paths of least loss within the limits.

A beam keeps the partial paths whose bounds on the loss are lowest. It widens until none that it
dropped could have beaten the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from s4ext._space import TooManyTotals
from s4ext.space.chain.graph import Floats, Integers, Limited
from s4ext.space.chain.prices import allowance, best_prices

Pick = tuple[float, list[int]]
"""A loss, and an option of each slot."""

_MAX_CHILDREN = 1 << 22
# Looking for more paths that beat another takes longer than keeping it.
_RIVALS = 32


def cheapest(graph: Limited, given: Sequence[Sequence[float]], count: int) -> list[Pick]:
    """The best `count`, or all that fit if there are fewer. A loss of inf forbids an option."""
    losses = [np.array(own, np.float64) for own in given]
    finite = [own[own < math.inf] for own in losses]
    if not all(map(len, finite)):
        return []
    spread, most = sum(map(np.ptp, finite)) or 1.0, graph.most[0][0]
    radii = 1e4 * spread / np.maximum(most, 1)
    prices = best_prices(graph, partial(_least, graph, losses), radii, 1e-5 * spread)
    magnitude = sum(abs(own).max() for own in finite) + abs(prices) @ most
    rounding = 1e-15 * magnitude * (len(losses) + 8)
    worst, width = sum(own.max() for own in finite), max(256, 4 * count)
    while True:
        picks, dropped = _beam(graph, losses, prices, worst + rounding, width, count)
        if len(picks) == count:
            worst = picks[-1][0]
        if dropped == math.inf or (len(picks) == count and worst <= dropped + rounding):
            return picks
        if (width := 8 * width) * max(graph.radices) > _MAX_CHILDREN:
            raise TooManyTotals


def _rests(graph: Limited, losses: list[Floats], prices: Floats) -> tuple[list[Floats], Floats]:
    """By layer and node, the least sum of loss and price that is left. And that path's totals."""
    rests, totals = [np.zeros(1)], np.zeros((1, len(prices)))
    for (targets, sizes), loss in zip(reversed(graph.layers), reversed(losses), strict=True):
        sums = loss + sizes @ prices + rests[-1][targets]
        best = np.arange(len(sums)), sums.argmin(1)
        rests.append(sums[best])
        totals = sizes[best] + totals[targets[best]]
    return rests[::-1], totals[0]


def _least(graph: Limited, losses: list[Floats], prices: Floats) -> tuple[float, Floats]:
    rests, totals = _rests(graph, losses, prices)
    return rests[0][0], totals


def _beam(
    graph: Limited, losses: list[Floats], prices: Floats, worst: float, width: int, count: int
) -> tuple[list[Pick], float]:
    """The best that it finds with a loss up to `worst`, and the lowest bound that it dropped."""
    priced, free = (_rests(graph, losses, own)[0] for own in (prices, 0 * prices))
    (nodes, totals), loss = graph.start(), np.zeros(1)
    dropped, trail = math.inf, []
    for filled, own in enumerate(losses, 1):
        parents, options, nodes, totals = graph.children(filled - 1, nodes, totals)
        loss = loss[parents] + own[options]
        # Totals that meet a limit whatever follows are all alike.
        safe = graph.high - graph.most[filled][nodes]
        totals = np.where(totals >= graph.low, np.maximum(totals, safe), totals)
        rest = totals @ prices + priced[filled][nodes] - allowance(graph, prices)
        bounds = loss + np.maximum(rest, free[filled][nodes])
        kept = np.flatnonzero(bounds <= worst)
        if len(kept) > width and count <= _RIVALS:
            kept = kept[_unbeaten(graph, nodes[kept], totals[kept], loss[kept], count)]
        if len(kept) > width:
            kept = kept[np.argsort(bounds[kept], kind="stable")]
            kept, dropped = kept[:width], min(dropped, bounds[kept[width]])
        nodes, totals, loss = nodes[kept], totals[kept], loss[kept]
        trail.append((parents[kept], options[kept]))
    ends = places = np.argsort(loss, kind="stable")[:count]
    columns = []
    for parents, options in reversed(trail):
        columns.append(options[places])
        places = parents[places]
    rows = np.transpose(columns[::-1]).tolist()
    return list(zip(loss[ends].tolist(), rows, strict=True)), dropped


def _unbeaten(
    graph: Limited, nodes: Integers, totals: Integers, loss: Floats, count: int
) -> NDArray[np.intp]:
    """Without paths that `count` others match in loss and in one cost, being alike in the rest."""
    alike, finest = totals.copy(), []
    if len(graph.high):
        k = graph.high.argmax()
        alike[:, k], finest = np.minimum(totals[:, k], graph.low[k]), [totals[:, k]]
    order = np.lexsort([loss, *finest, *alike.T, nodes])
    groups = np.diff(np.column_stack([nodes, alike])[order], axis=0, prepend=-1).any(1).cumsum()
    # Each group's ranks lie below all earlier ones, so one running minimum serves them all.
    ranks = np.unique(loss[order], return_inverse=True)[1] - groups * len(order)
    fronts = []
    for _ in range(count):
        is_front = np.diff(np.minimum.accumulate(ranks), prepend=1 << 62) < 0
        fronts.append(order[is_front])
        order, ranks = order[~is_front], ranks[~is_front]
    return np.concatenate(fronts)
