"""A clock for sides that share the cores, and each bring their own threads."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable

import torch

from s4ext.errors import S4Warning
from s4ext.evaluation.timing import seconds

_PAUSE_SECONDS, _MOST_PAUSES = 0.02, 25


def _is_idle() -> bool:
    before = time.process_time()
    time.sleep(_PAUSE_SECONDS)
    return time.process_time() - before < _PAUSE_SECONDS / 2


def seconds_alone(work: Callable[[], object], device: torch.device) -> float:
    """The clock starts once the threads of the side before have stopped spinning."""
    if not any(_is_idle() for _ in range(_MOST_PAUSES)):
        message = "idle threads keep spinning, which slows the other sides: unset OMP_WAIT_POLICY"
        warnings.warn(message, S4Warning, stacklevel=1)
    return seconds(work, device)
