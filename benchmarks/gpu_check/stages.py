"""The check's steps, with the most valuable first. Whatever is timed has a stage to itself."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.steps import Step

PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
S4EXT = [sys.executable, "-m", "s4ext"]
ON_CARD = ["--device", "cuda", "--json"]
TESTED = (
    *("bench", "cuda", "evaluation", "families", "ops"),
    *("pipeline", "pretend_gpu", "training", "triton_kernels"),
)
_SCORED_SUBNETS = 30


def _sanitizer(tool: str) -> Step:
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=s4ext"]
    # Only the first file's calls are large enough to take the fused kernels.
    tests = ["tests/cuda/test_kernels.py", "tests/ops", "-k", "bfloat16 and not 64_bit"]
    command = ["compute-sanitizer", *options, *PYTEST, *tests]
    # PyTorch's allocator would hide an overrun inside one of its blocks.
    return Step(tool, command, 150, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def _tests() -> Step:
    workers = ["--numprocesses", "auto", "--maxprocesses", "6"] if find_spec("xdist") else []
    command = [*PYTEST, *workers, *(f"tests/{name}" for name in TESTED)]
    return Step("tests", command, 150, {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"})


def _bench(name: str, backend: str, *rows: str, dtype: str = "auto") -> list[Step]:
    options = ["--backend", backend, "--dtype", dtype, *ON_CARD]
    return [Step(f"bench-{name}", [*S4EXT, "bench", *rows, *options], 180)]


def _scores(name: str, job: Path, device: str, settings: str) -> Step:
    options = ["--random", str(_SCORED_SUBNETS), f"--set=evaluate={{{settings}}}", "--json"]
    command = [*S4EXT, "evaluate", str(job), "--device", device, *options]
    return Step(f"scores-{name}", command, 120, needs=("job",))


def _after_the_build(config: str, job: Path) -> list[list[Step]]:
    run = [*S4EXT, "run", config, "--out", str(job), "--set=evaluate.backend=native", *ON_CARD]
    has_triton = find_spec("triton") is not None
    return [
        [
            Step("job", run, 180, needs=("wheels",)),
            Step("doctor", [*S4EXT, "doctor", "--json"], 150),
        ],
        [
            _scores("cpu", job, "cpu", "backend: torch, dtype: fp32"),
            _scores("native", job, "cuda", "backend: native"),
            _scores("int8", job, "cuda", "backend: native, dtype: int8"),
        ],
        _bench("eager", "auto", "small-random"),
        _bench("compiled", "auto", "small-random-compiled"),
        _bench("graphed", "auto", "small-random-graphed"),
        [Step("shapes", [*S4EXT, "bench", "--shapes", *ON_CARD], 120)],
        [
            _tests(),
            _scores("auto", job, "cuda", "backend: auto"),
            *map(_sanitizer, ("memcheck", "racecheck", "synccheck")),
        ],
        _bench("native", "native", "small-random"),
        _bench("int8", "native", "small-random", dtype="int8"),
        *([_bench("triton", "triton", "small-random")] if has_triton else []),
        _bench("torch", "torch", "small-random"),
        _bench("auto", "auto", "small-one", "cifar-random"),
        [Step("host-time", [sys.executable, "-m", "benchmarks.host_time", *ON_CARD], 90)],
        _bench("rest", "native", "small-one", "small-uniform", "small-relative", "operators"),
    ]


def stages(architecture: str, config: str, scratch: Path) -> list[list[Step]]:
    """`scratch` is empty, so the job and `auto` reuse nothing from an earlier check."""
    building = {
        "S4EXT_CUDA": "1",
        "CUDAARCHS": architecture,
        "S4EXT_BUILD_DIR": os.environ.get("S4EXT_BUILD_DIR", str(ROOT / "build" / "gpu_check")),
    }
    packages = scratch / "packages"
    first = [
        Step("build", [sys.executable, "setup.py", "build_ext", "--inplace"], 240, building),
        Step("wheels", [sys.executable, "-m", "benchmarks.gpu_check.wheels", str(packages)], 60),
    ]
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(packages)])
    shared = {"PYTHONPATH": os.pathsep.join(paths), "S4EXT_DATA_CACHE": str(scratch / "cache")}

    def on_this_build(step: Step) -> Step:
        return replace(step, environment=shared | step.environment, needs=("build", *step.needs))

    later = _after_the_build(config, scratch / "job")
    return [first, *(list(map(on_this_build, stage)) for stage in later)]


def chosen(planned: list[list[Step]], names: list[str]) -> list[list[Step]]:
    """The first stage, the named steps, and those that they need."""
    steps = {step.name: step for stage in planned for step in stage}
    if unknown := [name for name in names if name not in steps]:
        sys.exit(f"there is no step {unknown[0]!r}. The steps are {', '.join(steps)}")
    wanted = {*names, *(step.name for step in planned[0])}
    wanted.update(need for name in names for need in steps[name].needs)
    return [kept for stage in planned if (kept := [step for step in stage if step.name in wanted])]
