"""Every place where the kernels can run here: CPU code paths, the CUDA emulator, and a GPU."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

from s4ext.ops import library
from s4ext.ops.kernels import Kernels


class PoisonedKernels(Kernels):
    """Starts outputs as NaN, so that an element that is never written shows."""

    def new_output(self, x, shape, dtype):
        return super().new_output(x, shape, dtype).fill_(torch.nan)


@dataclass(frozen=True)
class Target:
    kind: str
    dtype: torch.dtype
    kernels: Kernels

    @property
    def device(self):
        return torch.device("cuda" if self.kind == "gpu" else "cpu")

    def embed(self, tensor, margin=8, offset=0):
        """A copy as the leading slice of a larger tensor of NaN, `offset` elements into memory."""
        shape = [size + margin for size in tensor.shape]
        memory = torch.full((offset + torch.Size(shape).numel(),), torch.nan, dtype=self.dtype)
        full = memory.to(self.device)[offset:].view(shape)
        full[tuple(map(slice, tensor.shape))] = tensor.to(full)
        return full

    def put(self, tensor):
        return tensor.to(self.device, self.dtype)


def _params(kind, dtypes, marks=()):
    return [
        pytest.param((kind, dtype), id=f"{kind}-{str(dtype).removeprefix('torch.')}", marks=marks)
        for dtype in dtypes
    ]


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# AVX-VNNI has the float kernels of AVX2.
FLOAT_SETS = [name for name in library.instruction_sets() if name != "avx_vnni"]
CPU = [p for name in FLOAT_SETS for p in _params(name, library.DTYPES["cpu"])]
if library.instruction_sets()[0] == "avx512":
    CPU += _params("software_bf16_dot", [torch.bfloat16])
EMULATOR = _params("emulator", library.DTYPES["cuda"])
GPU = _params("gpu", library.DTYPES["cuda"], needs_gpu)
ALL = CPU + EMULATOR + GPU
INT8 = [p for name in library.instruction_sets() for p in _params(name, library.DTYPES["cpu"])]
INT8 += EMULATOR[:1] + GPU  # tests/cuda has the emulator's other type


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def open_target(kind, dtype):
    if kind == "emulator":
        from tests import emulator

        yield Target(kind, dtype, PoisonedKernels(emulator.load()))
    elif kind == "software_bf16_dot":
        from tests import bf16_dot

        yield Target(kind, dtype, PoisonedKernels(bf16_dot.load()))
    elif kind == "gpu":
        yield Target(kind, dtype, PoisonedKernels())
    else:
        with library.using_instruction_set(kind):
            yield Target(kind, dtype, PoisonedKernels())
