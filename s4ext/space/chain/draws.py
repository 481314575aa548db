"""Exact draws among the paths that fit, with no table of totals.

Paths are proposed with a chance that falls exponentially with their price, so that they land near
the limits however rare that is. One that fits is accepted with a chance that rises in the same way.
The two cancel, which leaves the uniform draw conditioned on fitting.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from s4ext.space.chain.cheapest import cheapest
from s4ext.space.chain.graph import Floats, Limited
from s4ext.space.chain.prices import allowance, best_prices
from s4ext.space.encoding import Genes

CHUNK = 4096


class Proposals:
    """The share that fits is `exp(log_weight)` times the mean chance of acceptance."""

    def __init__(self, graph: Limited) -> None:
        self.graph = graph
        room = np.minimum(graph.high, graph.most[0][0] - graph.low) + 1
        prices = best_prices(graph, lambda own: self._tilted(own)[:2], 1e3 / room, 0.02)
        # To a few digits, so that no platform's rounding changes a seed's draws.
        self._prices = np.array([float(f"{price:.4g}") for price in prices])
        least, _, self._thresholds = self._tilted(self._prices)
        self.log_weight = allowance(graph, self._prices) - least

    def _tilted(self, prices: Floats) -> tuple[float, Floats, list[Floats]]:
        """-log of the mean of exp(-price), the mean totals, and each edge's cumulative chance."""
        logs, totals, thresholds = np.zeros(1), np.zeros((1, len(prices))), []
        for targets, sizes in reversed(self.graph.layers):
            own = logs[targets] - sizes @ prices
            top = own.max(1, keepdims=True)
            weights = np.exp(own - top)
            running = weights.cumsum(1)
            whole = running[:, -1:]
            logs = (top + np.log(whole / targets.shape[1]))[:, 0]
            totals = np.einsum("no,nok->nk", weights / whole, sizes + totals[targets])
            thresholds.append((running / whole).T[:-1])
        return -logs[0], totals[0], thresholds[::-1]

    def drawn(self, count: int, rng: np.random.Generator) -> tuple[Genes, Floats]:
        """Paths, and the chance with which to accept each."""
        graph = self.graph
        paths = np.zeros((len(graph.layers), count), np.uint8)
        nodes, totals = (own.repeat(count, 0) for own in graph.start())
        for options, layer, thresholds in zip(paths, graph.layers, self._thresholds, strict=True):
            uniform = rng.random(count)
            for threshold in thresholds:
                options += uniform >= threshold.take(nodes)
            edges = nodes * layer.targets.shape[1] + options
            totals += layer.sizes.reshape(layer.targets.size, -1).take(edges, 0)
            nodes = layer.targets.take(edges)
        fits = ((graph.low <= totals) & (totals <= graph.high)).all(1)
        logs = totals @ self._prices - allowance(graph, self._prices)
        return paths.T, np.exp(np.where(fits, logs, -math.inf))

    def acceptance(self, count: int) -> float:
        """The mean chance of so many proposals, which are the same at each call."""
        return float(self.drawn(count, np.random.default_rng(0))[1].mean())

    def any_fits(self) -> bool:
        graph = self.graph
        if (len(graph.low) <= 1 and not graph.low.any()) or self.acceptance(CHUNK):
            return True
        return bool(cheapest(graph, [[0.0] * options for options in graph.radices], 1))


def listed(graph: Limited) -> Iterator[Genes]:
    """Every path that fits, once. Each chunk of work gives an array, which is often empty."""
    stack = [(np.zeros((1, 0), np.uint8), *graph.start())]
    while stack:
        paths, nodes, totals = stack.pop()
        parents, options, nodes, totals = graph.children(paths.shape[1], nodes, totals)
        paths = np.column_stack([paths[parents], options.astype(np.uint8)])
        if paths.shape[1] == len(graph.layers):
            yield paths
            continue
        if chunks := math.ceil(len(paths) / CHUNK):
            parts = (np.array_split(own, chunks)[::-1] for own in (paths, nodes, totals))
            stack += zip(*parts, strict=True)
        yield np.zeros((0, len(graph.layers)), np.uint8)
