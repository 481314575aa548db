"""Checks each kernel on this machine's hardware against float64 PyTorch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from s4ext.devices import dtype_name
from s4ext.evaluation.call_shapes import CallShape
from s4ext.evaluation.contenders import competes, contenders_on, operators_of
from s4ext.evaluation.trial import Trial
from s4ext.ops import library

# Sizes that fill no tile.
_GRID, _WIDTH = 7, 216
_TOKENS, _MAP = (_GRID**2 + 1, _WIDTH), (_GRID**2, _WIDTH)
_FUSED = {"bias": True, "norm": True, "add_input": True}
_SHAPES = {
    "linear": CallShape.of("linear", _TOKENS, outputs=756, bias=True, gelu=True, residual=True),
    "norm": CallShape.of("norm", _TOKENS),
    "mean": CallShape.of("norm", _TOKENS, mean_only=True),
    "bias": CallShape.of("add_bias", _TOKENS),
    "mlp": CallShape.of("mlp", _TOKENS, hidden=756, **_FUSED),
    "gated mlp": CallShape.of(
        "mlp", _TOKENS, hidden=100, refit=True, gated=True, silu=True, **_FUSED
    ),
    "attention": CallShape.of("attention", _TOKENS, heads=3, head_dim=64, **_FUSED),
    "qk-norm attention": CallShape.of(
        "attention", _TOKENS, heads=3, head_dim=36, refit=True, qk_norm=True, **_FUSED
    ),
    "relative attention": CallShape.of(
        "attention", _TOKENS, heads=3, head_dim=64, grid_rows=_GRID, **_FUSED
    ),
    "window attention": CallShape.of(
        "attention", _MAP, heads=3, head_dim=36, window=4, shift=2, **_FUSED
    ),
    "thin attention": CallShape.of(
        "attention", _TOKENS, heads=3, head_dim=64, key_dim=24, **_FUSED
    ),
    "merged attention": CallShape.of(
        "attention", _TOKENS, heads=3, head_dim=64, token_sizes=True, mean_keys=True, **_FUSED
    ),
    "merge": CallShape.of("merge", _TOKENS, head_dim=36, prefix=1, count=7, token_sizes=True),
    "merged mean": CallShape.of("norm", _TOKENS, token_sizes=True),
    "attend": CallShape.of("attend", _TOKENS, keys=21, head_dim=36),
    "depthwise": CallShape.of("depthwise", _MAP, gelu=True),
    "int8 linear": CallShape.of("linear", _TOKENS, outputs=756, bias=True, int8=True),
    "int8 mlp": CallShape.of("mlp", _TOKENS, hidden=756, int8=True, **_FUSED),
    "int8 attention": CallShape.of("attention", _TOKENS, heads=3, head_dim=64, int8=True, **_FUSED),
}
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


def _check(target: str, contender: str, device: torch.device, images: int) -> Iterator[KernelCheck]:
    for dtype in library.DTYPES[device.type]:
        if contender not in contenders_on(device, dtype):
            continue
        for name, shape in _SHAPES.items():
            if not competes(contender, shape):
                continue
            error, allowed, failure = math.nan, math.nan, None
            try:
                error, allowed = Trial(shape, device, dtype).check(operators_of(contender), images)
            # Triton raises errors of many types, and after an illegal address even PyTorch fails.
            except Exception as raised:
                failure = str(raised).strip().partition("\n")[0]
            yield KernelCheck(target, dtype_name(dtype), name, error, allowed, failure)


def check_kernels() -> list[KernelCheck]:
    """Every CPU code path that this machine runs, and the CUDA and Triton kernels on every GPU."""
    checks: list[KernelCheck] = []
    for name in library.instruction_sets():
        with library.using_instruction_set(name):
            checks += _check(f"cpu {name}", "native", torch.device("cpu"), _FEW_IMAGES)
    for index in range(torch.cuda.device_count()):
        device, card = torch.device("cuda", index), torch.cuda.get_device_properties(index)
        many = math.ceil(_LARGE_TILE_ROWS * card.multi_processor_count / _GRID**2)
        for contender, suffix in (("native", ""), ("triton", ", Triton")):
            for images in dict.fromkeys((_FEW_IMAGES, many)):
                target = f"{device} {card.name}, {images} images{suffix}"
                checks += _check(target, contender, device, images)
    return checks
