"""Checks and times the contenders in a child process.

A kernel's illegal address spoils its process's CUDA context for good. Here it costs only the child.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from s4ext.devices import dtype_name
from s4ext.evaluation.call_shapes import CallShape
from s4ext.evaluation.contenders import competes, contenders_on
from s4ext.ops import library

# The exit statuses that a kernel can cause. Any other signal came from outside.
_CRASHES = (1, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE, -signal.SIGABRT)


@dataclass(frozen=True)
class Verdict:
    batch: int
    """The first dimension of the input that was timed. No larger one was checked."""
    seconds: dict[str, float]
    """For one call, of each contender that passed its check."""
    faults: dict[str, str]
    """What was wrong with each of the others."""


class ProbeError(Exception):
    """The child ended early, and no contender is to blame."""


def probe(
    batches: Mapping[CallShape, int], device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[CallShape, Verdict]]:
    """A contender that ends the child is out for that operator, and a new child does the rest."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    contenders, left = contenders_on(device, dtype), list(batches)
    crashes: dict[object, dict[str, str]] = {_kernels(shape): {} for shape in left}

    def entrants(shape: CallShape) -> list[str]:
        return [c for c in contenders if competes(c, shape) and c not in crashes[_kernels(shape)]]

    while left:
        job = {
            "device": str(device),
            "dtype": dtype_name(dtype),
            "threads": torch.get_num_threads(),
            "instruction_set": library.instruction_set(),
            "trials": [(shape, batches[shape], entrants(shape)) for shape in left],
        }
        records, status, errors = run_child(job)
        for record in records:
            if "seconds" in record:
                shape = left.pop(0)
                faults = crashes[_kernels(shape)] | record["faults"]
                yield shape, Verdict(record["batch"], record["seconds"], faults)
        if left:
            culprit = records[-1].get("running") if records else None
            if culprit in (None, "torch") or status not in _CRASHES:
                raise ProbeError(_cause(status, errors))
            crashes[_kernels(left[0])][culprit] = _cause(status, errors)


def _kernels(shape: CallShape) -> object:
    """Equal for the shapes that one crash rules out."""
    return shape.operator, shape.is_int8


def run_child(job: dict[str, Any]) -> tuple[list[dict[str, Any]], int, str]:
    """Its log's records, its exit status and its error output."""
    with tempfile.NamedTemporaryFile("r") as log:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "s4ext.evaluation.probe_child", log.name],
            input=json.dumps(job),
            # It must import the very modules that this process has.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            capture_output=True,
            text=True,
            errors="replace",
        )
        lines = Path(log.name).read_text().splitlines()
    return list(map(json.loads, lines)), done.returncode, done.stderr


def _cause(status: int, errors: str) -> str:
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    if "Timeout (" in errors:
        return "it did not finish"
    raised = re.findall(r"^[\w.]+Error: (.+)", errors, re.MULTILINE)
    return raised[-1] if raised else f"exit status {status}"
