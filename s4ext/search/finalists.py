"""Ends a search that ran on a rough score, such as int8's, by scoring its best in full."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from s4ext.search.pareto import pareto_front
from s4ext.search.results import Candidate, SearchResult
from s4ext.search.scoring import Meter, Score
from s4ext.space import Subnet, Subnets

# The rough score may swap close rivals, so as many again as the parents get a full one.
_FINALISTS_A_PARENT = 2


def confirmed(
    rough: SearchResult,
    score: Score,
    parents: int,
    fronts: Collection[str],
    starts: Collection[Subnet],
) -> SearchResult:
    """The result with only full scores. Every candidate but the finalists counts as dropped.

    The finalists are the best, those that led after any generation, the `starts`, and those on the
    Pareto front of any cost in `fronts`.
    """
    ranked = sorted(rough.history, key=lambda each: each.rank)
    finalists = [*ranked[: _FINALISTS_A_PARENT * parents], *(g.best for g in rough.generations)]
    finalists += [each for each in ranked if each.subnet in starts]
    for cost in fronts:
        by_size = sorted(ranked, key=lambda each: (vars(each) | each.other_costs)[cost])
        finalists += pareto_front(by_size, lambda each: each.score)
    subnets, meter = list(dict.fromkeys(each.subnet for each in finalists)), Meter(score)
    scores = dict(zip(subnets, meter(subnets).tolist(), strict=True))

    generations, so_far = [], list[Candidate]()
    for each in rough.generations:
        scored = [replace(c, score=scores[c.subnet]) for c in each.scored if c.subnet in scores]
        left_out = [c.subnet for c in each.scored if c.subnet not in scores]
        so_far += scored
        best = min(so_far, key=lambda candidate: candidate.rank)
        dropped = _joined(each.dropped, left_out)
        generations.append(replace(each, best=best, scored=tuple(scored), dropped=dropped))
    if work := meter.take_work():
        last = generations[-1]
        generations[-1] = replace(last, subnet_images=(last.subnet_images or 0) + work)
    return SearchResult(tuple(generations), rough.exhaustive, screened=True)


def _joined(subnets: Subnets, more: list[Subnet]) -> Subnets:
    encoding, genes = subnets._encoding, subnets._genes
    rows = np.array(list(map(encoding.encode, more)), genes.dtype).reshape(-1, genes.shape[1])
    return Subnets(encoding, np.concatenate([genes, rows]))
