"""Runs the tests that need a GPU on the pretend one, in parts that can run side by side."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests import building, pretend_gpu

# Collecting the other files would take as long as these tests do.
FILES = [
    path
    for path in sorted(building.ROOT.glob("tests/**/test_*.py"))
    if re.search(r"needs_gpu|needs a GPU|\bGPU\[|\btarget\b", path.read_text())
]
PARTS = {
    "evaluation": [path for path in FILES if path.parent.name == "evaluation"],
    "the rest": [path for path in FILES if path.parent.name != "evaluation"],
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on this machine's own GPU")
@pytest.mark.parametrize("part", PARTS)
def test_the_gpu_tests_pass(part, tmp_path):
    options = ["-q", "-m", "gpu", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", "-rfEs"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *PARTS[part]],
        cwd=building.ROOT,
        env=os.environ | pretend_gpu.environment() | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout) and "needs a GPU" not in done.stdout
