"""Prices for the costs, which turn limits into a bound. They decide speed, and never a result."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from s4ext.space.chain.graph import Floats, Limited


def allowance(graph: Limited, prices: Floats) -> float:
    """No path that fits has a higher price. A negative price holds a cost up."""
    return float(prices @ np.where(prices > 0, graph.high, graph.low))


def best_prices(
    graph: Limited,
    least: Callable[[Floats], tuple[float, Floats]],
    radii: Floats,
    tolerance: float,
) -> Floats:
    """Those within `radii` at which `least` is furthest above the allowance.

    `least` is concave, and gives its slope too. This is the ellipsoid method, as in `cheapest.cpp`,
    which for one cost is bisection.
    """
    n = len(radii)
    prices, axes = np.zeros(n), np.diag(radii)
    best, chosen = -math.inf, prices
    growth = n / math.sqrt(n * n - 1) if n > 1 else 1
    squeeze = n / (n + 1) / growth - 1
    for _ in range(100 * n * n):
        value, totals = least(prices)
        if (bound := value - allowance(graph, prices)) > best:
            best, chosen = bound, prices
        limits = [graph.high, graph.low, np.clip(totals, graph.low, graph.high)]
        slope = (totals - np.select([prices > 0, prices < 0, prices == 0], limits)) @ axes
        if not (length := math.hypot(*slope)) > tolerance + best - bound:
            break
        step = axes @ slope / length
        prices = prices + step / (n + 1)
        axes = growth * (axes + squeeze * np.outer(step, slope / length))
    return chosen
