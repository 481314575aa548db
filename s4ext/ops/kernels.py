"""The operators on the native kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.ops.int8 import checked, quantise_rows
from s4ext.ops.library import OPERATORS
from s4ext.ops.operands import (
    ACTIVATIONS,
    Layer,
    Layers,
    Norm,
    RelativePositions,
    Stencil,
    Windows,
    align_rows,
)
from s4ext.ops.pytorch import patches

_NO_POSITIONS = (None, None, 0)
_NO_WINDOWS = (None, 0)
_NO_ACTIVATION = len(ACTIVATIONS)


def _norm(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float]:
    """A traced call has no schema to turn an `eps` of 0 into a float."""
    return (norm.weight, norm.bias, float(norm.eps)) if norm else (None, None, 0.0)


def _lists(layers: Layers) -> tuple[list[Tensor], list[Tensor]]:
    own = [layers] if isinstance(layers, Layer) else layers
    return [weight for weight, _ in own], [bias for _, bias in own if bias is not None]


class Kernels:
    """Implements `Operators` with `torch.ops.<namespace>`. Nothing here is differentiable."""

    def __init__(self, namespace: str = "s4ext") -> None:
        self._namespace, operators = namespace, getattr(torch.ops, namespace)
        self._operators = {name: getattr(operators, f"{name}_out").default for name in OPERATORS}
        self._pack = getattr(operators, "pack", None)
        self._pack_int8 = getattr(operators, "pack_int8", None)
        self._run_program = operators.run_program.default

    def __reduce__(self) -> tuple[type[Kernels], tuple[str]]:
        return type(self), (self._namespace,)

    def _call(self, operation: str, *arguments: Any) -> None:
        try:
            self._operators[operation](*arguments)
        except ValueError as error:
            raise S4Error(str(error)) from None

    def most_lanes(self, x: Tensor) -> int:
        """The threads that could each take an equal part of this batch through a program."""
        threads = torch.get_num_threads() if self._pack is not None and x.is_cpu else 1
        return threads if len(x) % threads == 0 else 1

    def run_program(
        self,
        routines: Tensor,
        calls: Tensor,
        tensors: list[Tensor],
        lanes: int = 1,
        divided: int = 0,
    ) -> None:
        """As `csrc/bindings/program.h` defines it."""
        done = 0
        try:
            while done < len(calls):
                done = self._run_program(routines, calls, tensors, done, lanes, divided)
        except ValueError as error:
            raise S4Error(str(error)) from None

    def new_output(self, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return x.new_empty(shape, dtype=dtype)

    def prepare(self, weight: Tensor) -> Tensor:
        if self._pack is not None and weight.is_cpu:
            return self._pack(weight.contiguous())
        return align_rows(weight)

    def prepare_int8(self, weight: Tensor, smoothing: Tensor | None = None) -> Tensor:
        """A weight that makes its layer run in int8, and serves every slice.

        Input i is divided by `smoothing[i]`, and column i of the weight multiplied by it.
        """
        if self._pack_int8 is not None and weight.is_cpu:
            return self._pack_int8(*checked(weight, smoothing))
        return quantise_rows(weight, smoothing)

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
        dtype = torch.float32 if out_fp32 else x.dtype
        out = self.new_output(x, (*x.shape[:-1], out_features), dtype)
        rows, out_rows = x.flatten(0, -2), out.flatten(0, -2)
        self._call("linear", rows, *_norm(norm), *layer, gelu, residual, out_rows)
        return out

    def norm(self, x: Tensor, norm: Norm | None, *, token_sizes: Tensor | None = None) -> Tensor:
        out = self.new_output(x, (x.shape[0], x.shape[-1]), x.dtype)
        self._call("norm", x, *_norm(norm), token_sizes, out)
        return out

    def mlp(
        self,
        x: Tensor,
        fc1: Layer,
        fc2: Layers,
        hidden: Sequence[int],
        *,
        norm: Norm | None = None,
        activation: str = "gelu",
        gated: bool = False,
        add_input: bool = False,
    ) -> list[Tensor]:
        outs = [self.new_output(x, x.shape, x.dtype) for _ in hidden]
        rows, out_rows = x.flatten(0, -2), [out.flatten(0, -2) for out in outs]
        first = (*_norm(norm), *fc1, ACTIVATIONS.index(activation), gated)
        self._call("mlp", rows, *first, *_lists(fc2), hidden, add_input, out_rows)
        return outs

    def attention(
        self,
        x: Tensor,
        qkv: Layer,
        proj: Layers,
        num_heads: Sequence[int],
        head_dim: int,
        *,
        norm: Norm | None = None,
        qk_norm: tuple[Norm, Norm] | None = None,
        relative: RelativePositions | None = None,
        windows: Windows | None = None,
        queries: int | None = None,
        add_input: bool = False,
        token_sizes: Tensor | None = None,
        mean_keys: bool = False,
        key_dim: int | None = None,
    ) -> list[Tensor]:
        images, tokens, width = x.shape
        queries = tokens if queries is None else queries
        key_dim = head_dim if key_dim is None else key_dim
        outs = [self.new_output(x, (images, queries, width), x.dtype) for _ in num_heads]
        if mean_keys:
            outs += [self.new_output(x, (images, tokens, key_dim), x.dtype) for _ in num_heads]
        weights = (*_norm(norm), *qkv, *_lists(proj))
        q_norm, k_norm = qk_norm or (None, None)
        heads = (num_heads, head_dim, *_norm(q_norm), *_norm(k_norm))
        positions = (*(relative or _NO_POSITIONS), *(windows or _NO_WINDOWS))
        options = queries, add_input, token_sizes, mean_keys, key_dim
        self._call("attention", x, *weights, *heads, *positions, *options, outs)
        return outs

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, head_dim: int, *, token_sizes: Tensor | None = None
    ) -> Tensor:
        out = self.new_output(q, q.shape, q.dtype)
        self._call("attend", q, k, v, head_dim, token_sizes, out)
        return out

    def merge(
        self, x: Tensor, keys: Tensor, prefix: int, count: int, *, token_sizes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        images, tokens, width = x.shape
        # The kernels refuse a wrong count, so it must not fail here first.
        kept = min(max(tokens - count, 0), tokens)
        out = self.new_output(x, (images, kept, width), x.dtype)
        out_sizes = self.new_output(x, (images, kept), x.dtype)
        self._call("merge", x, keys, token_sizes, prefix, count, out_sizes, out)
        return out, out_sizes

    def depthwise(
        self, x: Tensor, filters: Layer, residual: Tensor, *, gelu: bool = False
    ) -> Tensor:
        out = self.new_output(x, x.shape, x.dtype)
        self._call("depthwise", x, *filters, residual, gelu, out)
        return out

    def convolve(self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil) -> Tensor:
        """As a GEMM on gathered patches: PyTorch's own convolution rounds by the batch size."""
        return self.linear(patches(maps, stencil), layer, out_features)

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        return self._elementwise(x, bias, _NO_ACTIVATION)

    def gelu(self, x: Tensor) -> Tensor:
        """PyTorch's own rounds by an element's place in the batch."""
        return self._elementwise(x, None, ACTIVATIONS.index("gelu"))

    def _elementwise(self, x: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        out = self.new_output(x, x.shape, x.dtype)
        self._call("elementwise", x.flatten(0, -2), bias, activation, out.flatten(0, -2))
        return out
