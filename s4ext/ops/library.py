"""Loads the compiled operators, and says what they can do on this machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from s4ext.errors import BackendError, S4Error
from s4ext.ops.operands import tensors_among

PATH = Path(__file__).parent.parent / "_kernels.so"
OPERATORS = ("linear", "norm", "mlp", "attention", "attend", "depthwise", "elementwise", "merge")
MAX_HEAD_DIM = 128
MAX_SIZE = 1 << 24
DTYPES = {"cpu": (torch.bfloat16, torch.float32), "cuda": (torch.bfloat16, torch.float16)}

if not PATH.exists():
    raise ImportError(
        f"{PATH} is not built. In a clone, `pip install -e .` builds it in place; "
        "after `pip install .`, start Python outside the clone."
    )
torch.ops.load_library(str(PATH))


def _fake_out(*arguments: Any) -> None:
    """These operators return nothing. Beside one meta tensor, real outputs would stay unwritten."""
    devices = {str(tensor.device) for tensor in tensors_among(arguments)}
    if len(devices) > 1:
        raise S4Error(f"the tensors must be on one device, not on {' and '.join(sorted(devices))}")


for _name in OPERATORS:
    torch.library.register_fake(f"s4ext::{_name}_out", _fake_out)


def instruction_sets() -> list[str]:
    """The CPU code paths that this machine runs, fastest first."""
    return torch.ops.s4ext.instruction_sets().split()


def instruction_set() -> str:
    return torch.ops.s4ext.instruction_set()


@contextmanager
def using_instruction_set(name: str) -> Iterator[None]:
    """Run the whole process's CPU kernels on one code path, for checks and comparisons."""
    before = instruction_set()
    try:
        torch.ops.s4ext.select_instruction_set(name)
    except ValueError as error:
        raise BackendError(str(error)) from None
    try:
        yield
    finally:
        torch.ops.s4ext.select_instruction_set(before)


def why_unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    """The reason that the kernels cannot run on this device in this type, if there is one."""
    if device.type not in DTYPES:
        return f"there are no kernels for {device.type} devices"
    if dtype not in DTYPES[device.type]:
        types = " and ".join(map(str, DTYPES[device.type]))
        return f"the {device.type} kernels take {types}, not {dtype}"
    if device.type == "cuda":
        if not torch.ops.s4ext.built_with_cuda():
            return "s4ext was built without CUDA: put nvcc on PATH and reinstall it"
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"the CUDA kernels need compute capability 8.0, and {device} has {major}.{minor}"
    return None


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if has_bf16 else torch.float16
    has_bf16 = device.type == "cpu" and instruction_set() == "avx512_bf16"
    return torch.bfloat16 if has_bf16 else torch.float32


def build_info() -> dict[str, Any]:
    """What was compiled.

    Returns:
        "cuda": whether the CUDA kernels were. "instruction_set": the CPU code path in use.
        "instruction_sets": all that this machine runs, fastest first.
    """
    return {
        "cuda": torch.ops.s4ext.built_with_cuda(),
        "instruction_set": instruction_set(),
        "instruction_sets": instruction_sets(),
    }
