"""Takes launches through Triton's compiler and its real launcher, down to a stub of the driver."""

import contextlib
import ctypes
import re
import struct
from unittest import mock

import torch

from s4ext.ops.operands import Layer, Norm

DEVICE, STREAMS = 1, {0: 0xA0, 1: 0xA1}
FORMATS = {"u64": "Q", "u32": "I", "f32": "f"}


def stub_torch():
    """Two cards. The first is current, and every tensor is on the second."""
    current = [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    torch.Tensor.get_device = lambda tensor: DEVICE
    torch.cuda.device, torch.cuda.current_device = device, lambda: current[-1]
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda index: (9, 0) if index == DEVICE else (8, 0)
    torch._C._cuda_getCurrentRawStream = STREAMS.get


def main():
    stub_torch()
    import triton

    from s4ext.ops import triton_kernels
    from s4ext.ops.triton_operators import TritonOperators

    asked, received = [], []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(programs, threads, shared, stream, params):
        """Reads the parameters as the kernel's own PTX declares them."""
        variant, _, arguments = asked[-1]
        kernel = triton_kernels._compiled_for(variant, DEVICE)
        kinds = re.findall(r"^\s*\.param \.(\w+) .*_param_\d+", kernel.asm["ptx"], re.MULTILINE)
        values = [
            struct.unpack(code, ctypes.string_at(params[i], struct.calcsize(code)))[0]
            for i, code in enumerate(map(FORMATS.get, kinds[: len(arguments)]))
        ]
        fits = shared == kernel.metadata.shared and ".target sm_90a" in kernel.asm["ptx"]
        received.append((programs, threads, stream, fits, values))

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value

    def launch(variant, programs, *arguments):
        asked.append((variant, programs, arguments))
        triton_kernels.launch(variant, programs, *arguments)

    ops = TritonOperators()
    ops.launch = launch
    weight = torch.zeros(64, 64, dtype=torch.bfloat16)
    layer, norm = Layer(weight, weight[0]), Norm(weight[1], weight[2], 2**-10)
    with mock.patch.object(triton, "compile", wraps=triton.compile) as compiling:
        for rows, width, sizes in [(1, 8, [8]), (16, 64, [16, 48]), (333, 56, [8, 24, 32, 40, 56])]:
            x = weight.new_zeros(rows, width)
            inner = ops.linear(x, layer, sizes[-1], norm=norm, gelu=rows > 1)
            ops.partial_sums(inner, layer, sizes, width, x if rows > 1 else None)

    assert compiling.call_count == 3, "a new size compiled again"
    assert len(asked) == 10
    for (variant, programs, arguments), got in zip(asked, received, strict=True):
        values = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
        assert got == (programs, 32 * variant.tile.warps, STREAMS[DEVICE], True, values), got
    assert torch.cuda.current_device() == 0


if __name__ == "__main__":
    main()
