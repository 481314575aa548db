"""Builds the native libraries that only tests use."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def build(source, name, *options):
    """Bring the CMake project in `source` up to date, and return its build folder."""
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "LD_PRELOAD": ""}
    options = [f"-DS4EXT_TORCH_DIR={Path(torch.__file__).parent}", *options]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in (
            ["cmake", "-S", source, "-B", folder, "-G", "Ninja", *options],
            ["cmake", "--build", folder, "--parallel", jobs],
        ):
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode != 0:
                raise RuntimeError(f"{name} did not build:\n{done.stdout}{done.stderr}")
    return folder
