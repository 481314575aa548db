import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
from numpy.lib import NumpyVersion

from tests.building import ROOT
from tests.triton_kernels.conftest import needs_triton


@needs_triton
@pytest.mark.parametrize(("file", "at_least"), [("test_results.py", 100), ("test_subnets.py", 5)])
def test_results_are_right_in_the_interpreter(file, at_least):
    """In a process of its own, since Triton reads the variable once, as it is imported."""
    if version("triton").startswith("3.6.") and NumpyVersion(version("numpy")) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter runs no loop beside NumPy 2.4")
    options = ["-xq", "--tb=short", f"tests/triton_kernels/{file}"]
    command, environment = [sys.executable, "-m", "pytest", *options], {"TRITON_INTERPRET": "1"}
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) passed", run.stdout)[1]) >= at_least, run.stdout
