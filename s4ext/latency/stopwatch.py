"""Times exported models, on a machine that may be doing other things."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray

from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.latency.pieces import exported_family
from s4ext.latency.runtimes import RUNTIMES, Call, Runtime
from s4ext.latency.target import Target
from s4ext.seeding import seeded
from s4ext.space import Subnet
from s4ext.space.values import shown
from s4ext.supernet import Model

_LEAST_ROUNDS, _MOST_ROUNDS = 9, 41
_SECONDS_A_MODEL = 2
# Short work takes a few calls to settle in the caches.
_MOST_CALLS, _SETTLED_SECONDS = 4, 2e-3


def measure(family: Family, subnets: Sequence[Subnet], target: Target | None = None) -> list[int]:
    """Export subnets with fresh weights, and time them in turns, so that noise meets all alike.

    Args:
        family: such as `space.family` or `model.family`.
        subnets: all are in memory at once.
        target: by default PyTorch on the CPU, with one image.

    Returns:
        The microseconds of a call of each: the lower quartile of many.

    Raises:
        S4Error: if this machine cannot run the target, or the family cannot build a subnet.

    Example:
        >>> measure(model.family, [model.subnet], Target("onnxruntime", threads=2))
    """
    with running(target) as (_, runtime):
        return latencies([loaded(runtime, family, subnet) for subnet in subnets])


@contextmanager
def running(target: Target | None) -> Iterator[tuple[Target, Runtime]]:
    """Sets the target's threads. The caller's threads and random numbers are left as they were."""
    if not isinstance(target, Target | None):
        raise S4Error(f"expected a Target, such as Target('onnxruntime'), not {shown(target)}")
    target, before = (target or Target()).resolved(), torch.get_num_threads()
    torch.set_num_threads(target.threads or before)
    try:
        with seeded(0), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            yield target, RUNTIMES[target.runtime](target)
    finally:
        torch.set_num_threads(before)


def loaded(runtime: Runtime, family: Family, subnet: Subnet) -> Call:
    return runtime.model(Model(exported_family(family, subnet), subnet))


def latencies(calls: Sequence[Call]) -> list[int]:
    times = typical(in_turns(calls, _SECONDS_A_MODEL * len(calls)))
    return [max(round(warm), 1) for _, warm in times]


def typical(times: NDArray[np.float64]) -> NDArray[np.float64]:
    """Over the rounds. Other work only ever adds time, and the least would be a lucky one."""
    return np.quantile(times, 0.25, axis=0)


def in_turns(
    calls: Sequence[Call], seconds: float, on_round: Callable[[float], object] = bool
) -> NDArray[np.float64]:
    """[rounds, calls, cold or warm] in microseconds. `on_round` gets the share that is done.

    A round takes all calls in a new order. Cold is a call after the others, and warm after itself.
    """
    order, rng, rounds = list(range(len(calls))), random.Random(0), []
    with torch.inference_mode():
        for call in calls:
            call()
        start, done = perf_counter(), 0.0
        while done < 1:
            rng.shuffle(order)
            rounds.append(times := np.empty((len(calls), 2)))
            for index in order:
                times[index] = _cold_and_warm(calls[index])
            spent = (perf_counter() - start) / seconds if calls else 1
            done = min(max(spent, len(rounds) / _MOST_ROUNDS), len(rounds) / _LEAST_ROUNDS, 1)
            on_round(done)
    return 1e6 * np.array(rounds)


def _cold_and_warm(call: Call) -> tuple[float, float]:
    ends = [perf_counter()]
    while len(ends) < 3 or (len(ends) <= _MOST_CALLS and ends[-1] - ends[0] < _SETTLED_SECONDS):
        call()
        ends.append(perf_counter())
    return ends[1] - ends[0], ends[-1] - ends[-2]
