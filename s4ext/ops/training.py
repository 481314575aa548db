"""The operators of a training step: native kernels with a backward pass, and else PyTorch's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from s4ext.errors import S4Error
from s4ext.ops import library
from s4ext.ops.operands import ACTIVATIONS, BatchNorm, Layer, Layers, Norm, Stencil
from s4ext.ops.pytorch import PYTORCH, PyTorchOperators, with_residual

HAS_AMX = torch.cpu._is_amx_tile_supported()
"""PyTorch's bf16 then runs on tile instructions, which the kernels do not use."""


def runs_natively(weight: Tensor, bf16: bool) -> bool:
    """For fp32 weights on a CPU, outside compilers and tracers, unless AMX would run `bf16`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return weight.is_cpu and weight.dtype == torch.float32 and not (bf16 and HAS_AMX)


def multiplies_in_bf16(bf16: bool) -> bool:
    """Asked for `bf16`, the kernels stay in fp32 where the CPU has no instruction for it."""
    return bf16 and library.instruction_set() == "avx512_bf16"


@contextmanager
def training_operators(weight: Tensor, x: Tensor) -> Iterator[tuple[PyTorchOperators, Tensor]]:
    """The operators for a network with such a `weight`, and its input `x` as they take it.

    The kernels take over from autocast: their tensors are fp32, and so is what they leave to
    PyTorch, whose bf16 is slow at small sizes.
    """
    bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    if not (runs_natively(weight, bf16) and x.is_cpu and x.numel()):
        yield PYTORCH, x
        return
    with torch.autocast("cpu", enabled=False):
        yield TrainingOperators(multiplies_in_bf16(bf16)), x.float()


class _Call(NamedTuple):
    """`csrc/bindings/training_operators.cpp` defines the kinds and their options."""

    kind: str
    eps: float
    options: tuple[int, ...]
    batch_norm: BatchNorm | None

    def __call__(self, direction: str, x: Tensor, parameters: Any, *rest: Any) -> list[Tensor]:
        operator = getattr(torch.ops.s4ext, f"{self.kind}_{direction}").default
        try:
            return operator(x, parameters, self.eps, self.options, *rest)
        except ValueError as error:
            raise S4Error(str(error)) from None


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *parameters: Tensor | None) -> Tensor:
        out, kept, *moments = call("forward", x, parameters)
        if norm := call.batch_norm:
            for running, found in zip(norm[:2], *moments, strict=True):
                running.lerp_(found, norm.momentum)
        ctx.call = call
        ctx.save_for_backward(kept, x, *parameters)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        kept, x, *parameters = ctx.saved_tensors
        wants_x = ctx.needs_input_grad[1]
        found = ctx.call("backward", x, parameters, kept, of_out.contiguous(), wants_x)
        backwards = [None if each is None else found.pop() for each in reversed(parameters)]
        return None, found[0] if wants_x else None, *reversed(backwards)


def _only(writers: Layers) -> Layer:
    return writers if isinstance(writers, Layer) else writers[0]


@dataclass(frozen=True)
class TrainingOperators(PyTorchOperators):
    """Every linear layer and dense convolution is native, and so are the usual branches as a whole.

    With `bf16` they round the operands of their matrix multiplications to that type.
    """

    bf16: bool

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
        y = self._fused("dense", x, norm, [layer], out_features, int(gelu))
        return with_residual(y, residual)

    def mlp(
        self,
        x: Tensor,
        fc1: Layer,
        fc2: Layers,
        hidden: Sequence[int],
        *,
        add_input: bool = False,
        **options: Any,
    ) -> list[Tensor]:
        """Whole for one size after a norm, unless it is gated."""
        norm = options.get("norm")
        if norm is None or len(hidden) > 1 or options.get("gated"):
            return super().mlp(x, fc1, fc2, hidden, add_input=add_input, **options)
        own = hidden[0], int(add_input), ACTIVATIONS.index(options.get("activation", "gelu"))
        return [self._fused("branch", x, norm, [fc1, _only(fc2)], *own)]

    def attention(
        self,
        x: Tensor,
        qkv: Layer,
        proj: Layers,
        num_heads: Sequence[int],
        head_dim: int,
        *,
        norm: Norm | None = None,
        queries: int | None = None,
        add_input: bool = False,
        mean_keys: bool = False,
        key_dim: int | None = None,
        **options: Any,
    ) -> list[Tensor]:
        """Whole for one size after a norm, with no norms of q and k, positions or merged tokens."""
        is_plain = not mean_keys and all(each is None for each in options.values())
        if norm is None or len(num_heads) > 1 or not is_plain:
            options |= {"norm": norm, "queries": queries, "add_input": add_input}
            options |= {"mean_keys": mean_keys, "key_dim": key_dim}
            return super().attention(x, qkv, proj, num_heads, head_dim, **options)
        own = num_heads[0], int(add_input), queries or x.shape[1], head_dim, key_dim or head_dim
        return [self._fused("branch", x, norm, [qkv, _only(proj)], *own)]

    def convolve(self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil) -> Tensor:
        return self._fused("convolution", maps, None, [layer], out_features, *stencil)

    def convolve_and_norm(
        self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil, norm: BatchNorm
    ) -> Tensor:
        return self._fused("convolution", maps, norm, [layer], out_features, *stencil)

    def _project(self, x: Tensor, layer: Layer, out_features: int) -> Tensor:
        return self.linear(x, layer, out_features)

    def _fused(
        self,
        kind: str,
        x: Tensor,
        norm: Norm | BatchNorm | None,
        layers: Sequence[Layer],
        *options: int,
    ) -> Tensor:
        options = torch.get_num_threads(), int(self.bf16), *options
        batch_norm = norm if isinstance(norm, BatchNorm) else None
        call = _Call(kind, norm.eps if norm else 0.0, options, batch_norm)
        pairs = [(norm.weight, norm.bias) if norm else (None, None), *layers]
        parameters = (None if t is None else t.contiguous() for pair in pairs for t in pair)
        # Images come as planes, which a convolution reads as they lie.
        is_planar = kind == "convolution" and x.permute(0, 3, 1, 2).is_contiguous()
        return _Fused.apply(call, x if is_planar else x.contiguous(), *parameters)
