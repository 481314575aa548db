"""Everything that needs a GPU, within a time limit and with no network.

Writes a log for each step, and gpu_check.json with each step's outcome and the measured figures.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FORMAT = 1
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
S4EXT = [sys.executable, "-m", "s4ext"]


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    seconds: float
    """Its limit, so that a step that hangs leaves time for the others."""
    environment: dict[str, str] = field(default_factory=dict)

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
            result["figures"] = json.loads(output.read_text())
        print(f"{self.name}: {outcome} after {result['seconds']} s", flush=True)
        return result


def _sanitizer(tool: str) -> Step:
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=s4ext"]
    # Only the first file's calls are large enough to take the fused kernels.
    tests = ["tests/cuda/test_kernels.py", "tests/ops", "-k", "bfloat16 and not 64_bit"]
    command = ["compute-sanitizer", *options, *PYTEST, *tests]
    # PyTorch's allocator would hide an overrun inside one of its blocks.
    return Step(tool, command, 150, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def _benchmark(name: str, *arguments: str) -> Step:
    return Step(f"bench-{name}", [*S4EXT, "bench", *arguments, "--device", "cuda", "--json"], 180)


def _stages(architecture: str) -> list[list[Step]]:
    """The steps of one stage run side by side. Whatever is timed has a stage to itself."""
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    folders = ["ops", "evaluation", "cuda", "training", *(["run"] if find_spec("pydantic") else [])]
    return [
        [Step("build", build, 240, {"S4EXT_CUDA": "1", "CUDAARCHS": architecture})],
        [
            Step("doctor", [*S4EXT, "doctor", "--json"], 150),
            Step("tests", [*PYTEST, *(f"tests/{name}" for name in folders)], 150),
            *map(_sanitizer, ("memcheck", "racecheck", "synccheck")),
        ],
        [_benchmark("native", "evaluator", "operators")],
        [_benchmark("auto", "small-one", "small-random", "cifar-random", "--backend", "auto")],
        [_benchmark("compiled", "small-random-compiled")],
    ]


def run_stages(stages: list[list[Step]], out: Path, seconds: float, gpu: str) -> bool:
    """Whether every step passed. If the first stage fails, nothing else runs."""
    deadline = time.monotonic() + seconds
    results = {step.name: {"outcome": "not run"} for stage in stages for step in stage}
    out.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        with ThreadPoolExecutor(len(stage)) as pool:
            done = pool.map(lambda step: (step.name, step.run(out, deadline)), stage)
            results.update(done)
        report = {"format": FORMAT, "gpu": gpu, "steps": results}
        (out / "gpu_check.json").write_text(json.dumps(report, indent=1))
        if time.monotonic() > deadline or results[stages[0][0].name]["outcome"] != "passed":
            break
    return all(result["outcome"] == "passed" for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=ROOT / "runs" / "gpu_check")
    parser.add_argument("--seconds", type=float, default=570, help="for all steps together")
    arguments = parser.parse_args()

    import torch

    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so there is nothing to check")
    architecture = "{}{}-real".format(*torch.cuda.get_device_capability())
    stages, gpu = _stages(architecture), torch.cuda.get_device_name()
    passed = run_stages(stages, arguments.out, arguments.seconds, gpu)
    print(f"{arguments.out / 'gpu_check.json'}: {'passed' if passed else 'FAILED'}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
