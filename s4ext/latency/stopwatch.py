"""Times whole exported models on a target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.latency.pieces import exported_family
from s4ext.latency.rounds import in_turns
from s4ext.latency.runtimes import RUNTIMES, Call, Runtime
from s4ext.latency.target import Target
from s4ext.seeding import seeded
from s4ext.space import Subnet
from s4ext.space.values import shown
from s4ext.supernet import Model

# On a shared core, seven rounds leave a time uncertain by 5%, which can decide on a winner.
_SECONDS_A_MODEL, _LEAST_SECONDS = 1, 10


def measure(family: Family, subnets: Sequence[Subnet], target: Target | None = None) -> list[int]:
    """Export subnets with fresh weights, and time them in turns, so that noise meets all alike.

    Args:
        family: such as `space.family` or `model.family`.
        subnets: all are in memory at once.
        target: by default PyTorch on the CPU, with one image.

    Returns:
        The microseconds of a call of each: the lower quartile, while the machine is quiet.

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
    times = in_turns(calls, max(_SECONDS_A_MODEL * len(calls), _LEAST_SECONDS)).microseconds
    return [max(round(warm), 1) for _, warm in times]
