"""The most memory that tensors, the kernels' scratch included, take up during some work."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Over and above what was allocated before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    in_order = sorted(events, key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in in_order), default=0)
