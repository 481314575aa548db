"""One seed of each driver, beside its baseline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch

from benchmarks.drivers.marks import Marks
from benchmarks.drivers.timing import Baseline, executed_macs, timed
from s4ext import Budget, Evaluator, Supernet
from s4ext.data.source import TensorSource
from s4ext.search import Score, accuracy_gradient, evolve

T = TypeVar("T")
Figures = dict[str, Any]

_SAMPLES = 100
_BUDGET = Budget(params="150k")


class Comparison:
    """With `timed_subnets` of 0 nothing runs: both sides are replayed, and there are no times."""

    def __init__(
        self,
        supernet: Supernet,
        images: TensorSource,
        dtype: torch.dtype,
        marks: Marks,
        timed_subnets: int,
    ) -> None:
        self._supernet, self._images, self._dtype = supernet, images, dtype
        self._marks, self._timed_subnets = marks, timed_subnets
        backends = ("native", "torch") if timed_subnets else ()
        self.baselines = {name: Baseline(supernet, images, dtype, name) for name in backends}

    def gradient(self, seed: int) -> Figures:
        job = partial(accuracy_gradient, self._supernet.space, samples=_SAMPLES, seed=seed)
        ours, our_cost = self._ours(job)
        papers, papers_cost = self._baseline(partial(job, estimator="paper"), ["torch"], seed)
        return {
            "seed": seed,
            "ours": ours.to_dict() | our_cost,
            "baseline": papers.to_dict() | papers_cost,
        }

    def search(self, seed: int) -> Figures:
        job = partial(evolve, self._supernet.space, _BUDGET, seed=seed)
        raced, our_cost = self._ours(job)
        full, full_cost = self._baseline(partial(job, racing=False), ["native", "torch"], seed)
        return {
            "seed": seed,
            "ours": {"winner": raced.winner.to_dict()} | our_cost,
            "baseline": {"winner": full.winner.to_dict()} | full_cost,
        }

    def _ours(self, job: Callable[[Score], T]) -> tuple[T, Figures]:
        replay = self._marks.fresh()
        result, times = job(replay), {}
        if self._timed_subnets:
            result, taken = timed(lambda: job(self._new_scorer()))
            times["native"] = asdict(taken)
        return result, {"macs": executed_macs(self._supernet, replay, share=True), "time": times}

    def _new_scorer(self) -> Score:
        return Evaluator(self._supernet, self._dtype, backend="native").scorer(self._images)

    def _baseline(
        self, job: Callable[[Score], T], backends: list[str], seed: int
    ) -> tuple[T, Figures]:
        replay = self._marks.fresh()
        result = job(replay)
        times = {
            name: asdict(baseline.scaled_time(replay, self._timed_subnets, seed))
            for name, baseline in self.baselines.items()
            if name in backends
        }
        return result, {
            "subnets": sum(len(subnets) for subnets, _ in replay.requests),
            "macs": executed_macs(self._supernet, replay, share=False),
            "time": times,
        }
