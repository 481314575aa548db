"""The emulator and the kernels could share a wrong idea of fragments. CuTe is a third opinion."""

import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import emulator

CUTLASS = find_spec("cutlass_library")


@pytest.mark.skipif(CUTLASS is None, reason="needs `pip install --no-deps nvidia-cutlass`")
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="CuTe needs nvcc's headers")
def test_fragment_layouts_are_those_of_cute(tmp_path):
    folders = [Path(CUTLASS.origin).parent / "source" / "include", Path(emulator.__file__).parent]
    source, program = Path(__file__).with_name("cute_layouts.cpp"), tmp_path / "layouts"
    includes = [f"-I{folder}" for folder in folders]
    subprocess.run(["nvcc", "-std=c++17", "-w", *includes, source, "-o", program], check=True)
    compared, wrong = map(int, subprocess.check_output([program]).split())
    assert (compared, wrong) == (32 * (2 * (8 + 4 + 4) + (16 + 8 + 4) + 2 * 8), 0)
