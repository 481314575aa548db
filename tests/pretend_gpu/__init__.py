"""A GPU for machines that have none: host memory that answers to `cuda:0`, and the emulator.

It is switched on by the environment, so that child processes have it too. See docs/gpu-checks.md.
"""

import json
import os
from collections import Counter
from pathlib import Path

from tests import building, emulator

VARIABLE = "S4EXT_PRETEND_GPU"
IS_ON = VARIABLE in os.environ


def environment(log=None, bugs=None):
    """The variables that give a new Python process the pretend GPU.

    Its launches are appended to `log`. `bugs` maps the start of kernels' names, such as "gemm",
    to one of `emulator.BUGS`.
    """
    paths = [Path(__file__).parent / "startup", building.ROOT, os.environ.get("PYTHONPATH")]
    return {
        VARIABLE: json.dumps({"log": log and str(log), "bugs": bugs or {}}),
        emulator.BUILT_VARIABLE: str(emulator.built()),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
    }


def install():
    """Give this process the pretend GPU that its environment describes, for good."""
    from tests.pretend_gpu import cuda_module, kernels, tensors

    kernels.configure(**json.loads(os.environ[VARIABLE]))
    cuda_module.install()
    tensors.install()


def launches(log, process=None):
    """How often each kernel was launched, by the process with that id or by any."""
    records = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    own = (record["kernels"] for record in records if process in (None, record["process"]))
    return sum(map(Counter, own), Counter())
