"""Checks each kernel on this machine's hardware against float64 PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from s4ext.devices import dtype_name
from s4ext.ops import library
from s4ext.ops.kernels import Kernels
from s4ext.ops.operands import OFFSET_ENTRIES, Layer, Norm, RelativePositions, Windows
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import PYTORCH
from s4ext.ops.tolerance import allowed_error, largest_error

# Sizes that fill no tile, of weights that are larger still.
_GRID, _WIDTH, _FULL_WIDTH, _HEAD_DIM, _FULL_HIDDEN = 7, 216, 240, 64, 800
_HEADS, _HIDDEN = [2, 3], [648, 756]
_WINDOW, _SHIFT, _SMALL_HEAD_DIM, _FEW_KEYS = 4, 2, 36, 21
_FEW_IMAGES = 3
# A GPU takes other kernels once there is a tile of this many rows for each multiprocessor.
_LARGE_TILE_ROWS = 128


@dataclass(frozen=True)
class KernelCheck:
    target: str
    dtype: str
    operator: str
    error: float
    allowed: float
    failure: str | None = None
    """Why the kernel did not run."""

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def _calls(
    ops: Operators, device: torch.device, images: int, rounded_to: torch.dtype, dtype: torch.dtype
) -> dict[str, Callable[[], Tensor]]:
    """Every operator on the same seeded values, computing in `dtype`."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu") * scale
        return values.to(rounded_to).to(device, dtype)

    def layer(outputs: int, inputs: int) -> Layer:
        return Layer(ops.prepare(random(outputs, inputs, scale=inputs**-0.5)), random(outputs))

    x = random(images, _GRID**2 + 1, _WIDTH)
    norm = Norm(random(_FULL_WIDTH), random(_FULL_WIDTH), 1e-5)
    up, down = layer(_FULL_HIDDEN, _FULL_WIDTH), layer(_FULL_WIDTH, _FULL_HIDDEN)
    tables = [random(2, OFFSET_ENTRIES, _HEAD_DIM) for _ in range(2)]
    attention = partial(ops.attention, x, up, down, _HEADS, _HEAD_DIM, norm=norm, add_input=True)
    relative = RelativePositions(tables[0], tables[1], _GRID)
    maps = random(images, _GRID**2, _WIDTH)
    windows = Windows(random(_HEADS[-1], _WINDOW**2, _WINDOW**2), _SHIFT)
    in_windows = partial(ops.attention, maps, up, down, _HEADS, _SMALL_HEAD_DIM, windows=windows)
    keys, values = random(images, _FEW_KEYS, 2 * _WIDTH).chunk(2, -1)
    filters = Layer(random(9, _FULL_WIDTH), random(_FULL_WIDTH))
    return {
        "linear": lambda: ops.linear(x, up, _HIDDEN[-1], gelu=True),
        "norm": lambda: ops.norm(x, norm),
        "mlp": lambda: torch.stack(ops.mlp(x, up, down, _HIDDEN, norm=norm, add_input=True)),
        "attention": lambda: torch.stack(attention()),
        "relative attention": lambda: torch.stack(attention(relative=relative)),
        "window attention": lambda: torch.stack(in_windows(norm=norm, add_input=True)),
        "attend": lambda: ops.attend(x, keys, values, _SMALL_HEAD_DIM),
        "depthwise": lambda: ops.depthwise(maps, filters, maps, gelu=True),
    }


def _check(target: str, device: torch.device, images: int) -> Iterator[KernelCheck]:
    for dtype in library.DTYPES[device.type]:
        calls = partial(_calls, device=device, images=images, rounded_to=dtype)
        in_float64, in_pytorch = calls(PYTORCH, dtype=torch.float64), calls(PYTORCH, dtype=dtype)
        for operator, native in calls(Kernels(), dtype=dtype).items():
            exact = in_float64[operator]()
            allowed = allowed_error(in_pytorch[operator](), exact, dtype)
            names = target, dtype_name(dtype), operator
            try:
                check = KernelCheck(*names, largest_error(native(), exact), allowed)
            except RuntimeError as failure:
                check = KernelCheck(*names, math.nan, allowed, str(failure))
            yield check


def check_kernels() -> list[KernelCheck]:
    """Every CPU code path that this machine runs, and every GPU that the build supports."""
    checks: list[KernelCheck] = []
    for name in library.instruction_sets():
        with library.using_instruction_set(name):
            checks += _check(f"cpu {name}", torch.device("cpu"), _FEW_IMAGES)
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        if library.why_unsupported(device, torch.bfloat16) is None:
            card = torch.cuda.get_device_properties(device)
            many = math.ceil(_LARGE_TILE_ROWS * card.multi_processor_count / _GRID**2)
            for images in (_FEW_IMAGES, many):
                checks += _check(f"{device} {card.name}, {images} images", device, images)
    return checks
