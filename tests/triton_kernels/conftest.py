import math
import os
from importlib.util import find_spec

import pytest
import torch

from s4ext.ops.operands import align_rows
from s4ext.ops.triton_operators import TritonOperators, why_unsupported
from tests.targets import Target, needs_gpu

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_compiler = pytest.mark.skipif(
    find_spec("triton") is None or INTERPRETED, reason="needs Triton's compiler"
)
MARGIN = 1024


def assert_as_promised(variant, arguments):
    """The interpreter forgives what the compiler is told, and a card does not."""
    from s4ext.ops.triton_kernels import argument_types

    types = argument_types(variant).items()
    for (name, (kind, divisor)), argument in zip(types, arguments, strict=True):
        if kind.startswith("*"):
            assert argument.data_ptr() % divisor == 0, name
        elif kind == "i32":
            assert type(argument) is int and 0 <= argument < 2**31, name
            assert argument % divisor == 0, name
        else:
            assert type(argument) is float, name


class WatchedOperators(TritonOperators):
    """Starts outputs as NaN, and checks and notes each launch. `run=False` stops at that."""

    def __init__(self, run=True):
        super().__init__()
        self.variants, self.margins, launch = [], [], self.launch

        def watched(variant, programs, *arguments):
            assert_as_promised(variant, arguments)
            assert 0 < programs < 2**31
            self.variants.append(variant)
            if run:
                launch(variant, programs, *arguments)
                assert all(margin.isnan().all() for margin in self.margins), "a stray write"

        self.launch = watched

    def prepare(self, weight):
        return align_rows(weight)

    def new_output(self, x, shape, dtype):
        if x.is_meta:
            return super().new_output(x, shape, dtype)
        size = math.prod(shape)
        memory = x.new_full((size + MARGIN,), torch.nan, dtype=dtype)
        self.margins.append(memory[size:])
        return memory[:size].view(shape)


def _targets():
    if INTERPRETED:
        return [pytest.param(("interpreter", d), id=d) for d in ("float16", "float32")]
    return [
        pytest.param(("gpu", d), id=f"gpu-{d}", marks=needs_gpu) for d in ("bfloat16", "float16")
    ]


@pytest.fixture(params=_targets())
def target(request):
    """The interpreter in a process that was started for it, and else a card."""
    kind, dtype = request.param[0], getattr(torch, request.param[1])
    if reason := why_unsupported(torch.device("cuda" if kind == "gpu" else "cpu"), dtype):
        pytest.skip(reason)
    return Target(kind, dtype, WatchedOperators())
