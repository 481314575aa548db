"""Reads what nvcc made of the kernels from the built library."""

import functools
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from s4ext.ops import library
from tests.emulator import short_name


@dataclass(frozen=True)
class Resources:
    registers: int
    stack_bytes: int
    static_shared_bytes: int
    local_bytes: int


def find_cuobjdump():
    """The toolkit's, or else the one in Triton's wheel."""
    triton = find_spec("triton")
    folder = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    return shutil.which("cuobjdump") or (folder and shutil.which("cuobjdump", path=folder))


def why_unreadable():
    if not library.build_info()["cuda"]:
        return "s4ext was built without CUDA"
    return None if find_cuobjdump() else "needs cuobjdump, from the CUDA toolkit or from triton"


def _dump(option):
    tool = find_cuobjdump()
    path = os.pathsep.join([str(Path(tool).parent), os.environ["PATH"]])  # for nvdisasm
    command = [tool, option, library.PATH]
    return subprocess.check_output(command, text=True, env={**os.environ, "PATH": path})


@functools.cache
def _name(symbol):
    return short_name(subprocess.check_output(["c++filt", symbol], text=True).strip())


def _by_kernel(option, heading):
    """Yield each (architecture, kernel), and the text under the kernel's heading."""
    for section in re.split(r"^arch = ", _dump(option), flags=re.MULTILINE)[1:]:
        preamble, *parts = re.split(heading + r"(\w+)", section)
        for symbol, text in zip(parts[::2], parts[1::2], strict=True):
            yield (preamble.split()[0], _name(symbol)), text


def resources():
    pattern = r"REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)"
    return {
        key: Resources(*map(int, re.search(pattern, text).groups()))
        for key, text in _by_kernel("--dump-resource-usage", "Function ")
    }


def instructions():
    """How often each opcode, with its modifiers, appears in each kernel."""
    opcode = re.compile(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)")
    return {
        key: Counter(opcode.findall(text)) for key, text in _by_kernel("--dump-sass", "Function : ")
    }


def launch_bounds():
    """The most threads that each kernel allows in a block."""
    return {
        kernel: int(re.search(r"\.maxntid (\d+)", text)[1])
        for (_, kernel), text in _by_kernel("--dump-ptx", r"\.entry ")
    }
