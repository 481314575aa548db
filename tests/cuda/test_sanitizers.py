"""The kernels and their launchers under ASan and UBSan, in a process of their own."""

import os
import subprocess
import sys

from tests import emulator
from tests.building import ROOT

SEPARATOR = "Faults from here on are planted."
PLANTED = {"global overrun": "heap-buffer-overflow", "signed overflow": "signed integer overflow"}


def runtimes(library):
    """ASan must load first, and needs the C++ runtime in place to follow exceptions."""
    lines = (
        line.split() for line in subprocess.check_output(["ldd", library], text=True).splitlines()
    )
    paths = {line[0].split(".")[0]: line[2] for line in lines if "=>" in line}
    return f"{paths['libasan']} {paths['libstdc++']}"


def test_the_sanitizers_pass_the_kernels_and_catch_planted_faults():
    environment = {
        **os.environ,
        emulator.SANITIZE_VARIABLE: "1",
        "LD_PRELOAD": runtimes(emulator.build(sanitize=True)),
        # Fibers switch stacks behind ASan's back.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "tests.cuda.sanitized_run", SEPARATOR, *PLANTED]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    real, planted = done.stderr.split(SEPARATOR)
    for sign in ("AddressSanitizer", "runtime error"):
        assert sign not in real
    for report in PLANTED.values():
        assert report in planted
