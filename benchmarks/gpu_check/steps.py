"""Runs commands under time limits, each with a log and an outcome of its own."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import ROOT

Results = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    seconds: float
    """Its limit, so that a step that hangs leaves time for the others."""
    environment: dict[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """It runs only if these earlier steps passed."""

    def run(self, out: Path, deadline: float) -> dict[str, Any]:
        start, log = time.monotonic(), out / f"{self.name}.log"
        prints_json = "--json" in self.command
        output = log.with_suffix(".json") if prints_json else log
        log.write_text("")
        with log.open("a") as errors, output.open("w" if prints_json else "a") as printed:
            try:
                process = subprocess.Popen(
                    self.command,
                    cwd=ROOT,
                    env=os.environ | self.environment,
                    stdout=printed,
                    stderr=errors,
                    process_group=0,
                )
                status = process.wait(min(self.seconds, deadline - start))
                outcome = "passed" if status == 0 else "failed"
            except FileNotFoundError:
                outcome = f"{self.command[0]} is not installed"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                outcome = "timed out"
        result: dict[str, Any] = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
        if prints_json and outcome == "passed":
            try:
                result["figures"] = json.loads(output.read_text())
            except ValueError:
                result["outcome"] = "printed no JSON"
        print(f"{self.name}: {result['outcome']} after {result['seconds']} s", flush=True)
        return result


def run_stages(stages: list[list[Step]], out: Path, seconds: float) -> Iterator[Results]:
    """The steps of one stage run side by side. Yields all steps' results after each stage."""
    deadline = time.monotonic() + seconds
    results: Results = {step.name: {"outcome": "not run"} for stage in stages for step in stage}

    def is_ready(step: Step) -> bool:
        has_passed = (results[name]["outcome"] == "passed" for name in step.needs)
        return all(has_passed) and time.monotonic() < deadline

    for stage in stages:
        ready = list(filter(is_ready, stage))
        with ThreadPoolExecutor(len(stage)) as pool:
            results.update(pool.map(lambda step: (step.name, step.run(out, deadline)), ready))
        yield results
