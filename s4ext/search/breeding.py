"""Proposes subnets that fit the budget and have not been proposed before."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from s4ext.space import Budget, SearchSpace, Subnet, Subnets
from s4ext.space.encoding import Genes

_REDRAW_NETWORK = 0.4
_REDRAW_BLOCK = 0.2

# For each subnet that is asked for.
_CHILD_TRIES = 20
_SAMPLE_TRIES = 200


class Breeder:
    """Every method may return fewer subnets than asked for, so that none can spin."""

    def __init__(
        self,
        space: SearchSpace,
        budget: Budget,
        accept: Callable[[Subnet], object] | None,
        rng: np.random.Generator,
    ) -> None:
        self._space, self._encoding, self._budget = space, space._encoding, budget
        declared = space.family.declared
        shrinks = [declared[gene.dimension].shrinks for gene in self._encoding.genes]
        self._growth = np.where(shrinks, -1, 1)
        self._accept = accept
        self._rng = rng
        self._tried: set[bytes] = set()

    @property
    def tried(self) -> int:
        return len(self._tried)

    def everything(self, limit: int) -> Genes | None:
        """All new subnets that fit and are accepted, unless more than `limit` fit."""
        genes = self._space._fitting(self._budget).first(limit + 1)
        return None if len(genes) > limit else self._take(genes, limit)

    def given(self, subnets: Sequence[Subnet]) -> Genes:
        return self._take(map(self._encoding.encode, subnets), len(subnets))

    def samples(self, wanted: int) -> Genes:
        draws = (
            self._space._fitting(self._budget).sample(wanted, int(self._rng.integers(2**63)))
            for _ in range(_SAMPLE_TRIES)
        )
        return self._take(chain(chain.from_iterable(draws), self._listed(wanted)), wanted)

    def children(self, parents: Genes, wanted: int, trades: bool) -> Genes:
        """Half mutations and half crossovers. Fresh samples make up for any that are missing."""
        tries = _CHILD_TRIES * wanted
        mutations = self._that_fit((self._trade if trades else self._mutate)(parents, tries))
        mutants = self._take(mutations, wanted - wanted // 2)
        hybrids = self._take(self._that_fit(self._cross(parents, tries)), wanted // 2)
        if trades:
            # Close parents have few crossovers, and a random subnet would be far behind them.
            more = self._take(mutations, wanted - len(mutants) - len(hybrids))
            mutants = np.concatenate([mutants, more])
        fresh = self.samples(wanted - len(mutants) - len(hybrids))
        return np.concatenate([mutants, hybrids, fresh])

    def _mutate(self, parents: Genes, tries: int) -> Genes:
        genes = parents[self._rng.integers(len(parents), size=tries)]
        chance = np.full(genes.shape[1], _REDRAW_BLOCK)
        chance[self._encoding.network] = _REDRAW_NETWORK
        # Blocks that the parent lacks are drawn too, in case the child is deeper.
        redraw = (self._rng.random(genes.shape) < chance) | ~self._encoding.used(genes)
        return np.where(redraw, self._encoding.random(tries, self._rng), genes)

    def _trade(self, parents: Genes, tries: int) -> Genes:
        """One decision grows or shrinks by a choice. Others then pay for it, or take the room."""
        genes = parents[self._rng.integers(len(parents), size=tries)]
        first, *rest = self._rng.random((genes.shape[1], tries)).argsort(axis=0)
        genes = self._moved(genes, first, self._rng.choice([-1, 1], tries))
        for gene in rest:
            is_over = ~self._fits(genes)
            smaller, larger = self._moved(genes, gene, -1), self._moved(genes, gene, 1)
            grows = ~is_over & self._fits(larger)
            genes = np.where(is_over[:, None], smaller, np.where(grows[:, None], larger, genes))
        return genes

    def _moved(
        self, genes: Genes, columns: NDArray[np.intp], step: int | NDArray[np.int64]
    ) -> Genes:
        moved, cells = genes.copy(), (np.arange(len(genes)), columns)
        highest = np.array(self._encoding.radices)[columns] - 1
        moved[cells] = np.clip(genes[cells] + step * self._growth[columns], 0, highest)
        return moved

    def _cross(self, parents: Genes, tries: int) -> Genes:
        one = self._rng.integers(len(parents), size=tries)
        other = (one + self._rng.integers(1, max(len(parents), 2), size=tries)) % len(parents)
        has = self._encoding.used(parents)
        coin = self._rng.random((tries, parents.shape[1])) < 0.5
        # A block that only one parent has comes from that parent.
        return np.where(has[one] & (coin | ~has[other]), parents[one], parents[other])

    def _fits(self, genes: Genes) -> NDArray[np.bool_]:
        return self._budget.allows(self._space.family, Subnets(self._encoding, genes))

    def _that_fit(self, genes: Genes) -> Genes:
        return self._encoding.canonical(genes[self._fits(genes)])

    def _listed(self, wanted: int) -> Iterator[Genes]:
        """The last resort, where the untried subnets are too unlikely to be drawn."""
        yield from self._space._fitting(self._budget).first(self.tried + wanted)

    def _take(self, rows: Iterable[Genes], wanted: int) -> Genes:
        # Lazily, since `accept` may be slow: it may time the subnet.
        taken = list(islice(filter(self._admit, rows), wanted))
        return np.array(taken, dtype=np.uint8).reshape(-1, len(self._encoding.radices))

    def _admit(self, row: Genes) -> bool:
        key = row.tobytes()
        if key in self._tried:
            return False
        self._tried.add(key)
        return self._accept is None or bool(self._accept(self._encoding.decode(row.tolist())))
