"""The child process of `probe`: checks and times each contender on each shape of a job.

It logs whose kernels it is about to run, so that the parent knows whom to blame if it dies.
"""

from __future__ import annotations

import faulthandler
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from s4ext.evaluation.call_shapes import CallShape
from s4ext.evaluation.contenders import operators_of
from s4ext.evaluation.retry import is_out_of_memory
from s4ext.evaluation.timing import seconds
from s4ext.evaluation.trial import Trial
from s4ext.ops import library

_PATIENCE_SECONDS = 300
_ERROR_OUTPUT = 2
_TIMED_RUNS = 3
# In real use a GPU has work queued, which hides the time that a launch takes.
_QUEUED_SECONDS, _MOST_QUEUED = 0.003, 20


def _lacks_memory(error: Exception) -> bool:
    """In the words of PyTorch, Triton or cuBLAS."""
    named = "out of memory" in str(error) or "ALLOC_FAILED" in str(error)
    return named or is_out_of_memory(error) or isinstance(error, MemoryError)


class _Probe:
    def __init__(self, device: torch.device, dtype: torch.dtype, log: Path) -> None:
        self._device, self._dtype, self._path = device, dtype, log

    def _log(self, **record: Any) -> None:
        with self._path.open("a") as log:
            print(json.dumps(record), file=log)

    @contextmanager
    def _running(self, contender: str) -> Iterator[None]:
        self._log(running=contender)
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True, file=_ERROR_OUTPUT)
        try:
            yield
        except Exception as error:
            if _lacks_memory(error) or isinstance(error, OSError):
                self._log(running=None)
            raise
        # An illegal address shows only now, and ends the process.
        torch.zeros(1, device=self._device).item()
        self._log(running=None)

    def judge(self, shape: CallShape, batch: int, contenders: Sequence[str]) -> None:
        """At this batch or, if memory is short, at the largest half of it that fits."""
        while True:
            try:
                return self._judge(shape, batch, contenders)
            except Exception as error:
                if batch == 1 or not _lacks_memory(error):
                    raise
            batch //= 2

    def _judge(self, shape: CallShape, batch: int, contenders: Sequence[str]) -> None:
        trial, faults = Trial(shape, self._device, self._dtype), {}
        for name in contenders:
            if name != "torch":
                with self._running(name):
                    if fault := self._fault(trial, name, batch):
                        faults[name] = fault
        passed = [name for name in contenders if name not in faults]
        self._log(batch=batch, seconds=self._times(trial, passed, batch), faults=faults)

    def _fault(self, trial: Trial, contender: str, batch: int) -> str | None:
        # The batch decides which kernels a GPU launches, and later ones may be smaller.
        halvings = batch.bit_length() if self._device.type == "cuda" else 1
        for size in (batch >> times for times in range(halvings)):
            try:
                error, allowed = trial.check(operators_of(contender), size)
            # Triton's compiler and launcher raise errors of many types.
            except Exception as failure:
                if _lacks_memory(failure) or isinstance(failure, OSError):
                    raise
                return str(failure).strip().partition("\n")[0] or type(failure).__name__
            if not error <= allowed:
                return f"the error is {error:.3g}, and {allowed:.3g} is allowed"
        return None

    def _times(self, trial: Trial, contenders: Sequence[str], batch: int) -> dict[str, float]:
        """Taken in turns, so that a busy moment costs every contender alike."""
        works = {name: trial.work(operators_of(name), batch) for name in contenders}
        fastest = dict.fromkeys(contenders, math.inf)
        for _ in range(_TIMED_RUNS):
            for name, work in works.items():
                calls = min(1 + int(_QUEUED_SECONDS / fastest[name]), _MOST_QUEUED)
                with self._running(name):
                    fastest[name] = min(fastest[name], seconds(work, self._device, calls))
        return fastest


@torch.no_grad()
def main(job: dict[str, Any], log: Path) -> None:
    device = torch.device(job["device"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(job["threads"])
    probe = _Probe(device, getattr(torch, job["dtype"]), log)
    with library.using_instruction_set(job["instruction_set"]):
        for (operator, sizes, options), batch, contenders in job["trials"]:
            probe.judge(CallShape.of(operator, sizes, **dict(options)), batch, contenders)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(json.load(sys.stdin), Path(sys.argv[1]))
