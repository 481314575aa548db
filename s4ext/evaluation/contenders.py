"""The sets of operators that can score, and where each can run."""

from __future__ import annotations

import torch

from s4ext.evaluation.call_shapes import CallShape
from s4ext.ops import library, triton_operators
from s4ext.ops.blas import BLAS
from s4ext.ops.kernels import Kernels
from s4ext.ops.operators import Operators

CONTENDERS = ("native", "triton", "torch")
_ON_TRITON = ("linear", "mlp", "attention")


def operators_of(contender: str) -> Operators:
    if contender == "torch":
        return BLAS
    return Kernels() if contender == "native" else triton_operators.TritonOperators()


def why_unsupported(contender: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.int8:
        if contender != "native":
            return f"only the native kernels compute in int8, and not {contender}"
        dtype = library.fastest_dtype(device)
    if contender == "torch":
        return None
    return (library if contender == "native" else triton_operators).why_unsupported(device, dtype)


def contenders_on(device: torch.device, dtype: torch.dtype) -> list[str]:
    return [name for name in CONTENDERS if not why_unsupported(name, device, dtype)]


def competes(contender: str, shape: CallShape) -> bool:
    """Triton leaves the operators with no matrix multiplication to PyTorch."""
    if shape.is_int8:
        return contender == "native"
    return contender != "triton" or shape.operator in _ON_TRITON
