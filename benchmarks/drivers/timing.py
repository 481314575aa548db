"""What a job costs: in multiply-adds, and on the clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from benchmarks.drivers.marks import Marks
from s4ext import Evaluator, Subnet, Supernet
from s4ext.data.source import TensorSource
from s4ext.evaluation.plan import StepTable

T = TypeVar("T")

_BATCH_SIZES = (64, 128, 256, 512, 1024, 2048)
_TUNING_IMAGES = 2048
_TUNING_ROUNDS = 3
# Rounding differs between back ends, and flips the odd image whose top two classes are level.
_MOST_FLIPPED = {torch.float32: 0.001, torch.bfloat16: 0.02}


@dataclass(frozen=True)
class Time:
    seconds: float
    cpu_seconds: float


def timed(job: Callable[[], T]) -> tuple[T, Time]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = job()
    return result, Time(time.perf_counter() - wall, time.process_time() - cpu)


def executed_macs(supernet: Supernet, replay: Marks, share: bool) -> int:
    """The multiply-adds that an evaluator runs to answer the replay's requests."""
    return sum(
        plan.macs * images
        for subnets, images in replay.requests
        for plan in StepTable(supernet, subnets).plans(share)
    )


class Baseline:
    """Scores one subnet at a time on every image, with no sharing, at its best batch size."""

    def __init__(
        self, supernet: Supernet, images: TensorSource, dtype: torch.dtype, backend: str
    ) -> None:
        self._supernet, self._images = supernet, images
        evaluators = {
            size: Evaluator(supernet, dtype, backend, batch_size=size, share=False)
            for size in _BATCH_SIZES
        }
        rounds = [
            [self._trial(each) for each in evaluators.values()] for _ in range(_TUNING_ROUNDS)
        ]
        self.batch_size = _BATCH_SIZES[np.min(rounds, axis=0).argmin()]
        self._evaluator = evaluators[self.batch_size]

    def scaled_time(self, replay: Marks, sample_size: int, seed: int) -> Time:
        """Times a random sample of the replay's subnets, and scales that by multiply-adds."""
        subnets = [subnet for own, _ in replay.requests for subnet in own]
        sample = [subnets[i] for i in np.random.default_rng(seed).permutation(len(subnets))]
        sample = sample[:sample_size]
        # Weights are prepared off the clock, since scaling would multiply that one-time cost.
        with self._evaluator.frozen():
            self._evaluator.correct(sample, self._images, [0])
            marks, taken = timed(lambda: self._evaluator.correct(sample, self._images))
        self._check(marks, replay.fresh().correct(sample, np.arange(len(self._images))))
        scale = self._macs(subnets) / self._macs(sample)
        return Time(taken.seconds * scale, taken.cpu_seconds * scale)

    def _trial(self, evaluator: Evaluator) -> float:
        indices = np.arange(len(self._images))[:_TUNING_IMAGES]
        job = partial(evaluator.correct, self._supernet.space.center, self._images, indices)
        return timed(job)[1].seconds

    def _macs(self, subnets: Sequence[Subnet]) -> int:
        return int(np.sum(self._supernet.family.count_macs(subnets)))

    def _check(self, marks: np.ndarray, stored: np.ndarray) -> None:
        flipped = np.mean(marks != stored)
        if flipped > _MOST_FLIPPED[self._evaluator.dtype]:
            raise RuntimeError(
                f"{self._evaluator.backend_name} and the cache disagree on {flipped:.2%} of marks"
            )
