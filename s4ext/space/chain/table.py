"""What `Shape`, `SizeTable` and `FittingSubnets` of the C++ enumerator are to other layouts."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count as counting
from itertools import islice
from typing import Any

import numpy as np

from s4ext._space import MAX_SIZE
from s4ext.errors import BudgetError, S4Error
from s4ext.space.chain.cheapest import Pick, cheapest
from s4ext.space.chain.draws import CHUNK, Proposals, listed
from s4ext.space.chain.graph import Integers, Layer, Limited, Limits, Slots, edges_of
from s4ext.space.chain.shares import exact_share
from s4ext.space.encoding import Genes
from s4ext.space.steps import Outline

_ESTIMATE_DRAWS = 1 << 16
# Where fewer proposals are accepted, so few subnets may fit that a list of them is quicker.
_RARE, _MOST_LISTED = 1e-2, 1 << 18
_MOST_PROPOSALS_A_DRAW = 1 << 16
# The chunks of dead ends that a listing may meet: at first, and as a last resort.
_FEW_DETOURS, _MANY_DETOURS = 128, 8192


class Estimate(float):
    """A share that was measured on random draws, since the totals were too many to list."""


class Chain:
    """The subnets of one chained layout. Its `slots` are in running order."""

    def __init__(
        self, outline: Outline[Any], slots: Slots, size: Callable[[Any], tuple[int, ...]]
    ) -> None:
        self.layers = [
            Layer(
                np.array([[edge.target for edge in node] for node in layer], np.int64),
                np.array([[size(edge.steps) for edge in node] for node in layer], np.int64),
            )
            for layer in edges_of(outline, slots)
        ]
        if sum(int(layer.sizes.max(initial=0)) for layer in self.layers) > MAX_SIZE:
            raise S4Error("this space is too large to count: a subnet's size passes 2^61")

    def share(self, limits: Limits) -> float:
        if (graph := _limited(self, *limits)) is None:
            return 0.0
        if (share := exact_share(graph)) is not None:
            return share
        if not (proposals := Proposals(graph)).any_fits():
            return 0.0
        share = math.exp(proposals.log_weight) * proposals.acceptance(_ESTIMATE_DRAWS)
        # Some subnet fits and some does not, whatever the draws say.
        return Estimate(min(max(share, sys.float_info.min), 1 - 1 / _ESTIMATE_DRAWS))

    def cheapest(self, losses: Sequence[Sequence[float]], limits: Limits, count: int) -> list[Pick]:
        graph = _limited(self, *limits)
        return cheapest(graph, losses, count) if graph else []


@lru_cache(maxsize=64)
def _limited(chain: Chain, *limits: tuple[int, int]) -> Limited | None:
    return Limited.of(chain.layers, limits)


@dataclass(frozen=True)
class ChainTable:
    genes: int
    shapes: dict[tuple[int, ...], tuple[Chain, list[int]]]
    """By the network's genes: the chain, and the gene of each of its slots."""

    def count(self, subnets: Genes, cost: int) -> Integers:
        totals = np.zeros(len(subnets), np.int64)
        for start, (chain, genes) in self.shapes.items():
            rows = np.flatnonzero((subnets[:, : len(start)] == start).all(1))
            nodes, own = np.zeros((2, len(rows)), np.int64)
            for (targets, sizes), options in zip(chain.layers, subnets[rows].T[genes], strict=True):
                own += sizes[nodes, options, cost]
                nodes = targets[nodes, options]
            totals[rows] = own
        return totals

    def within(self, limits: Limits) -> FittingChains:
        graphs = {start: _limited(chain, *limits) for start, (chain, _) in self.shapes.items()}
        found = {start: Proposals(graph) for start, graph in graphs.items() if graph}
        return FittingChains(self, {start: own for start, own in found.items() if own.any_fits()})


@dataclass(frozen=True)
class FittingChains:
    _table: ChainTable
    _proposals: dict[tuple[int, ...], Proposals]
    """Of the shapes in which something fits."""

    def empty(self) -> bool:
        return not self._proposals

    def sample(self, count: int, seed: int) -> Genes:
        rng = np.random.default_rng(seed)
        if (few := self._few) is not None:
            shapes = (self._proposals[start].graph.paths for start in self._proposals)
            logs = [-math.log(paths) for paths in shapes]
            shares = _normalised(np.repeat(logs, list(map(len, few))))
            return np.concatenate(few)[rng.choice(len(shares), count, p=shares)]
        found, accepted = [self._no_rows], 0
        for rounds in counting(1):
            if accepted >= count:
                break
            found.append(self._accepted(rng))
            accepted += len(found[-1])
            if rounds * CHUNK > _MOST_PROPOSALS_A_DRAW * (accepted + 16):
                raise _too_narrow()
        return np.concatenate(found)[:count]

    def first(self, limit: int) -> Genes:
        if (found := self._listed(limit, _FEW_DETOURS)) is None:
            if len(rows := np.unique(self.sample(2 * limit, 0), axis=0)) >= limit:
                return rows[:limit]
            if (found := self._listed(limit, _MANY_DETOURS)) is None:
                raise _too_narrow()
        return np.concatenate([self._no_rows, *found])[:limit]

    @property
    def _no_rows(self) -> Genes:
        return np.zeros((0, self._table.genes), np.uint8)

    def _rows(self, start: tuple[int, ...], paths: Genes) -> Genes:
        rows = np.zeros((len(paths), self._table.genes), np.uint8)
        rows[:, : len(start)], rows[:, self._table.shapes[start][1]] = start, paths
        return rows

    def _accepted(self, rng: np.random.Generator) -> Genes:
        """Of one chunk of proposals."""
        shares = _normalised([own.log_weight for own in self._proposals.values()])
        shapes = rng.choice(len(shares), CHUNK, p=shares)
        rows, chances = np.zeros((CHUNK, self._table.genes), np.uint8), np.zeros(CHUNK)
        for shape, (start, proposals) in enumerate(self._proposals.items()):
            if len(places := np.flatnonzero(shapes == shape)):
                paths, chances[places] = proposals.drawn(len(places), rng)
                rows[places] = self._rows(start, paths)
        return rows[rng.random(CHUNK) < chances]

    @cached_property
    def _few(self) -> list[Genes] | None:
        """Each shape's subnets, if they are few and proposals seldom find one."""
        if len(self._accepted(np.random.default_rng(0))) >= _RARE * CHUNK:
            return None
        found = self._listed(_MOST_LISTED, _MANY_DETOURS)
        return found if found and sum(map(len, found)) < _MOST_LISTED else None

    def _listed(self, limit: int, detours: int) -> list[Genes] | None:
        """By shape, all subnets or at least `limit`. None if too many paths end in a dead end."""
        found: list[Genes] = []
        for start, proposals in self._proposals.items():
            chunks, own = listed(proposals.graph), []
            patience = len(proposals.graph.layers) * (2 * limit // CHUNK + 2) + detours
            for paths in islice(chunks, patience):
                own.append(self._rows(start, paths))
                if (limit := limit - len(paths)) <= 0:
                    return [*found, np.concatenate(own)]
            if next(chunks, None) is not None:
                return None
            found.append(np.concatenate(own))
        return found


def _normalised(logs: Any) -> Any:
    weights = np.exp(np.subtract(logs, np.max(logs)))
    return weights / weights.sum()


def _too_narrow() -> BudgetError:
    return BudgetError("the subnets that meet all limits are too rare to find: widen the limits")
