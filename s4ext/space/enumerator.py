"""Asks the enumerator in C++ about the subnets of a space that meet a budget."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from numbers import Real
from typing import Any

import numpy as np

from s4ext import _space
from s4ext.errors import BudgetError, S4Error
from s4ext.space.budget import Budget
from s4ext.space.chain.table import Estimate, FittingChains
from s4ext.space.costs import Shape, shapes_of, table_of
from s4ext.space.encoding import Encoding, Genes
from s4ext.space.values import MAX_BLOCKS, shown

Loss = Callable[[str, Any, Any], float]
"""Takes a dimension, the position of a block or stage (None for the network), and a value."""


def share_of(encoding: Encoding, budget: Budget) -> float:
    shapes = shapes_of(encoding, budget.costs).values()
    with within_table_limit(budget):
        shares = [_share(shape, budget) for shape, _ in shapes]
    share = max(math.fsum(shares) / len(shares), sys.float_info.min) if any(shares) else 0.0
    return Estimate(share) if any(isinstance(own, Estimate) for own in shares) else share


@lru_cache(maxsize=1 << 12)
def _share(shape: Shape, budget: Budget) -> float:
    """Neighbouring spaces have most shapes in common."""
    return shape.share(list(budget.limits.values()))


@dataclass(frozen=True)
class Fitting:
    """The subnets that meet a budget, as rows of their encoding."""

    _encoding: Encoding
    _packed: _space.FittingSubnets | FittingChains

    def empty(self) -> bool:
        return self._packed.empty()

    def sample(self, count: int, seed: int) -> Genes:
        return self._encoding.unpacked(self._packed.sample(count, seed))

    def first(self, limit: int) -> Genes:
        return self._encoding.unpacked(self._packed.first(limit))


@lru_cache(maxsize=4)
def fitting_of(encoding: Encoding, budget: Budget) -> Fitting:
    with within_table_limit(budget):
        table = table_of(encoding, budget.costs)
        return Fitting(encoding, table.within(list(budget.limits.values())))


def cheapest_of(encoding: Encoding, loss: Loss, budget: Budget, count: int) -> Genes:
    @cache
    def losses(gene: int, position: int | None) -> list[float]:
        name, choices = encoding.genes[gene].dimension, encoding.genes[gene].choices
        return [_checked_loss(loss, name, position, value) for value in choices]

    found = []
    for start, (shape, genes) in shapes_of(encoding, budget.costs).items():
        if (fixed := sum(losses(gene, None)[i] for gene, i in enumerate(start))) == math.inf:
            continue
        sums: dict[int, Any] = dict.fromkeys(range(len(encoding.genes)), 0.0)
        for reads in encoding.shapes[start][1].values():
            for position, gene in enumerate(reads):
                sums[gene] += np.array(losses(gene, position))
        for first, group in encoding.tied.items():
            sums[first] = np.ravel(reduce(np.add.outer, [sums[gene] for gene in group]))
        with within_table_limit(budget):
            picks = shape.cheapest(
                [sums[gene] for gene in genes], list(budget.limits.values()), count
            )
        found += [(fixed + own, start, genes, options) for own, options in picks]
    found.sort(key=lambda pick: pick[0])
    rows = np.zeros((len(found[:count]), len(encoding.genes)), dtype=np.uint8)
    for row, (_, start, genes, options) in zip(rows, found, strict=False):
        row[encoding.network + genes] = *start, *options
    return encoding.unpacked(rows)


def _checked_loss(loss: Loss, *arguments: Any) -> float:
    given: Any = loss(*arguments)
    # Arrays and tensors of one element.
    value = given.item() if getattr(given, "ndim", 1) == 0 else given
    size = abs(float(value)) if isinstance(value, Real) else math.nan
    # One gene can stand for every block, whose losses then add up.
    if not (size <= _space.MAX_LOSS / MAX_BLOCKS or value == math.inf):
        raise S4Error(f"loss{arguments} must be a number, or inf to forbid it, not {shown(given)}")
    return float(value)


@contextmanager
def within_table_limit(budget: Budget) -> Iterator[None]:
    try:
        yield
    except _space.TooManyTotals:
        raise BudgetError(
            f"this space has too many different sizes near {budget} for an exact table. Use fewer "
            "choices, evenly spaced ones, fewer limits, or coarser units of cost"
        ) from None
