"""The operators with their matrix multiplications in Triton. Importing this imports no Triton."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.ops.blas import BlasOperators
from s4ext.ops.operands import ROW_MULTIPLE, Layer, Norm
from s4ext.ops.triton_variants import FOLD, Variant, gemm_variant, tile_count, widest_vector

_SIBLINGS_PER_LAUNCH = 4
# A row's number, and an offset within a tile of 128 rows, each take 32 bits.
_MAX_ROWS = 2**31 - 128
_MAX_STRIDE = 2**24


def why_unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    """The reason why `TritonOperators` cannot run there, if there is one."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        if dtype in (torch.float16, torch.float32):
            return None
        return f"Triton's interpreter is right in float16 and float32 only, not in {dtype}"
    if device.type != "cuda" or torch.version.hip:
        return "the Triton kernels need an NVIDIA GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the Triton kernels take bfloat16 or float16, not {dtype}"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the Triton kernels need compute capability 8.0, and this card has {major}.{minor}"
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launcher, and found neither gcc nor clang"
    return None


class TritonOperators(BlasOperators):
    """Implements `Operators` wherever `why_unsupported` gives no reason."""

    def __init__(self) -> None:
        from s4ext.ops.triton_kernels import launch

        self.launch = launch

    def new_output(self, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return x.new_empty(shape, dtype=dtype)

    def linear(
        self,
        x: Tensor,
        layer: Layer,
        out_features: int,
        *,
        norm: Norm | None = None,
        gelu: bool = False,
        residual: Tensor | None = None,
        out_fp32: bool = False,
    ) -> Tensor:
        shape = (*x.shape[:-1], out_features)
        x = x.flatten(0, -2)
        rows, inputs = x.shape
        x = _matrix(x, "the input", x, rows, inputs)
        weight, bias, has_bias = _layer(layer, x, out_features, inputs)
        out = self.new_output(x, shape, torch.float32 if out_fp32 else x.dtype)
        if not rows:
            return out
        if residual is None:
            residual, residual_rows = x, 0
        else:
            residual = _matrix(residual, "the residual", x, 1, out_features)
            residual_rows = residual.shape[0]
            if rows % residual_rows:
                raise S4Error(f"the residual's {residual_rows} rows do not repeat over {rows}")
        # The kernel takes every pointer. One that it will not read is any aligned tensor.
        terms = out
        if norm is not None:
            weight, terms = self._fold(x, weight, bias, has_bias, out_features, norm)
        strides = x.stride(0), weight.stride(0), residual.stride(0)
        vector = widest_vector((x, weight, bias, residual), (*strides, inputs, out_features))
        variant = gemm_variant("linear", x, out_features, vector, out.dtype)
        self.launch(
            variant,
            tile_count(variant.tile, rows, out_features),
            *(x, strides[0], weight, strides[1], bias, has_bias),
            *(terms, int(norm is not None), int(gelu), residual, strides[2], residual_rows),
            *(out, rows, inputs, out_features),
        )
        return out

    def partial_sums(
        self,
        inner: Tensor,
        layer: Layer,
        sizes: Sequence[int],
        width: int,
        residual: Tensor | None,
    ) -> list[Tensor]:
        if not sizes or sizes[0] < 1 or list(sizes) != sorted(sizes):
            raise S4Error(f"sizes must be positive and ascend, not {list(sizes)}")
        rows = inner.shape[0]
        x = _matrix(inner, "the input", inner, rows, sizes[-1])
        weight, bias, has_bias = _layer(layer, x, width, sizes[-1])
        has_residual = int(residual is not None)
        residual = x if residual is None else _matrix(residual, "the residual", x, rows, width)
        outs = [self.new_output(x, (rows, width), x.dtype) for _ in sizes]
        if not rows:
            return outs
        strides = x.stride(0), weight.stride(0), residual.stride(0)
        for first in range(0, len(sizes), _SIBLINGS_PER_LAUNCH):
            group = slice(first, first + _SIBLINGS_PER_LAUNCH)
            ends, results = sizes[group], outs[group]
            spare = _SIBLINGS_PER_LAUNCH - len(ends)
            vector = widest_vector((x, weight, bias, residual), (*strides, *ends, width))
            variant = gemm_variant("partial_sums", x, width, vector, x.dtype)
            self.launch(
                variant,
                tile_count(variant.tile, rows, width),
                *(x, strides[0], weight, strides[1], bias, has_bias),
                *(residual, strides[2], has_residual),
                *(*results, *results[:1] * spare, *ends, *[0] * spare, len(ends), rows, width),
            )
        return outs

    def _fold(
        self, x: Tensor, weight: Tensor, bias: Tensor, has_bias: int, columns: int, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """The weight with the norm's own folded in, and the terms that finish its GEMM."""
        rows, inputs = x.shape
        gamma = _vector(norm.weight, "the norm's weight", x, inputs)
        beta = _vector(norm.bias, "the norm's bias", x, inputs)
        folded_stride = inputs + -inputs % ROW_MULTIPLE
        folded = self.new_output(x, (columns, folded_stride), x.dtype)
        terms = self.new_output(x, (2 * (columns + rows),), torch.float32)
        strides = x.stride(0), weight.stride(0)
        vector = widest_vector((x, weight, bias, gamma, beta), (*strides, inputs))
        self.launch(
            Variant("fold_norm", x.dtype, x.dtype, FOLD, vector),
            tile_count(FOLD, 1, columns) + tile_count(FOLD, rows, 1),
            *(x, strides[0], weight, strides[1], bias, has_bias, gamma, beta, float(norm.eps)),
            *(folded, folded_stride, terms, rows, inputs, columns),
        )
        return folded, terms


def _layer(layer: Layer, x: Tensor, outputs: int, inputs: int) -> tuple[Tensor, Tensor, int]:
    """The weight, the bias or a stand-in, and whether there is a bias."""
    weight = _matrix(layer.weight, "the weight", x, outputs, inputs)
    if layer.bias is None:
        return weight, x, 0
    return weight, _vector(layer.bias, "the bias", x, outputs), 1


def _matrix(matrix: Tensor, name: str, x: Tensor, rows: int, columns: int) -> Tensor:
    """Checked to hold the slice, since a kernel sees only its address, and with dense rows."""
    shape = matrix.shape
    if len(shape) != 2 or shape[0] < rows or shape[1] < columns:
        raise S4Error(f"{name} of shape {list(shape)} has no slice of {[rows, columns]}")
    if shape[0] > _MAX_ROWS or shape[1] > _MAX_STRIDE:
        raise S4Error(
            f"{name} of shape {list(shape)} is past the limit of {[_MAX_ROWS, _MAX_STRIDE]}"
        )
    _check_alike(matrix, name, x)
    row_stride, column_stride = matrix.stride()
    if column_stride == 1 and row_stride <= _MAX_STRIDE:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def _vector(vector: Tensor, name: str, x: Tensor, size: int) -> Tensor:
    if vector.dim() != 1 or vector.shape[0] < size:
        raise S4Error(f"{name} of shape {list(vector.shape)} has no slice of {[size]}")
    _check_alike(vector, name, x)
    return vector.contiguous()


def _check_alike(tensor: Tensor, name: str, x: Tensor) -> None:
    if tensor.dtype != x.dtype or tensor.device != x.device:
        raise S4Error(
            f"{name} is {tensor.dtype} on {tensor.device}, but the input is {x.dtype} on {x.device}"
        )
