"""The `avx512_bf16` kernels for a CPU that has AVX-512 but not its bf16 instructions."""

import functools
from pathlib import Path

import torch

from tests.building import build


@functools.cache
def load():
    """Build on first use, register the operators and return their namespace."""
    torch.ops.load_library(build(Path(__file__).parent, "bf16_dot") / "bf16_dot.so")
    return "s4ext_bf16_dot"
