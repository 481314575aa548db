"""A GPU for machines that have none: host memory that answers to `cuda:0`, and the emulator.

It is switched on by the environment, so that child processes have it too. See docs/gpu-checks.md.
"""

import json
import os
import sys
from pathlib import Path

from tests import building, emulator

VARIABLE = "S4EXT_PRETEND_GPU"
IS_ON = VARIABLE in os.environ
_STARTUP = str(Path(__file__).parent / "startup")


def environment(log=None, bugs=None):
    """The variables that give a new Python process the pretend GPU.

    Its native calls are appended to `log`. `bugs` maps the start of kernels' names, such as "gemm",
    to one of `emulator.BUGS`.
    """
    paths = [_STARTUP, building.ROOT, os.environ.get("PYTHONPATH")]
    return {
        VARIABLE: json.dumps({"log": log and str(log), "bugs": bugs or {}}),
        emulator.BUILT_VARIABLE: str(emulator.built()),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
    }


def install():
    """Give this process the pretend GPU that its environment describes, for good."""
    from tests.pretend_gpu import clock, cuda_module, kernels, small_benchmarks, tensors
    from tests.pretend_gpu.startup.after_import import after_import

    if _STARTUP not in sys.path:
        sys.path.insert(0, _STARTUP)  # Some children get this path in place of PYTHONPATH.
    kernels.configure(**json.loads(os.environ[VARIABLE]))
    clock.install()
    cuda_module.install()
    tensors.install()
    after_import("s4ext.bench.suite", small_benchmarks.shrink)


def native_calls(log):
    """Each has its "process" id, its "operator", and how often it launched which "kernels"."""
    return list(map(json.loads, log.read_text().splitlines() if log.exists() else []))
