"""Makes a GPU add up in one order, so that a seed repeats."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """The settings are the whole process's, so they are put back on leaving.

    In this mode PyTorch passes over cuDNN's attention, runs the backward passes of flash and
    memory-efficient attention in a fixed order, and takes only repeatable convolutions. It does
    none of that for attention if it is only told to warn. cuBLAS needs no setting since torch 2.10.
    """
    if device.type != "cuda":
        yield
        return
    cudnn, memory = torch.backends.cudnn, torch.utils.deterministic
    mode, benchmark = torch.get_deterministic_debug_mode(), cudnn.benchmark
    fills = memory.fill_uninitialized_memory  # type: ignore[attr-defined]
    try:
        torch.set_deterministic_debug_mode("error")
        # Timing would pick among convolutions that round differently.
        cudnn.benchmark = False
        # The mode would also write NaN to every new tensor, which only costs time.
        memory.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark = benchmark
        memory.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
