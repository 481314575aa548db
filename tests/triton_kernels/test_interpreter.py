import os
import re
import subprocess
import sys

from tests.building import ROOT
from tests.triton_kernels.conftest import needs_triton


@needs_triton
def test_results_are_right_in_the_interpreter():
    """In a process of its own, since Triton reads the variable once, as it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/triton_kernels/test_results.py"]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) > 100, run.stdout
