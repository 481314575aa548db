"""The operators of a training step: native kernels with a backward pass, and else PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from s4ext.errors import S4Error
from s4ext.ops import library
from s4ext.ops.operands import ACTIVATIONS, BatchNorm, Layer, Layers, Norm, Stencil
from s4ext.ops.pytorch import PyTorchOperators, with_residual

HAS_AMX = torch.cpu._is_amx_tile_supported()
"""PyTorch's bf16 then runs on tile instructions, which the kernels do not use."""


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
                running.lerp_(found.to(running.dtype), norm.momentum)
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


def _fused(
    kind: str, x: Tensor, norm: Norm | BatchNorm | None, layers: Sequence[Layer], *options: int
) -> Tensor:
    bf16 = _autocasts_to_bf16() and library.instruction_set() == "avx512_bf16"
    options = torch.get_num_threads(), int(bf16), *options
    call = _Call(
        kind, norm.eps if norm else 0.0, options, norm if isinstance(norm, BatchNorm) else None
    )
    pairs = [(norm.weight, norm.bias) if norm else (None, None), *layers]
    parameters = (None if t is None else t.float().contiguous() for pair in pairs for t in pair)
    # Images come as planes, which a convolution reads as they lie.
    is_planar = kind == "convolution" and x.permute(0, 3, 1, 2).is_contiguous()
    return _Fused.apply(call, (x if is_planar else x.contiguous()).float(), *parameters)


def _autocasts_to_bf16() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def runs_natively(x: Tensor) -> bool:
    """On a CPU, for fp32 or under autocast, and outside compilers and tracers."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not (x.is_cpu and x.numel()):
        return False
    if _autocasts_to_bf16():
        return not HAS_AMX and x.dtype != torch.float64
    return x.dtype == torch.float32


def _only(writers: Layers) -> Layer:
    return writers if isinstance(writers, Layer) else writers[0]


class TrainingOperators(PyTorchOperators):
    """Each method says which calls the kernels take whole. Of the others they take the layers.

    Under autocast the kernels' results are fp32.
    """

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
        if not runs_natively(x):
            return super().linear(
                x, layer, out_features, norm=norm, gelu=gelu, residual=residual, out_fp32=out_fp32
            )
        return with_residual(_fused("dense", x, norm, [layer], out_features, int(gelu)), residual)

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
        """One size after a norm, unless it is gated."""
        norm = options.get("norm")
        if norm is None or len(hidden) > 1 or options.get("gated") or not runs_natively(x):
            return super().mlp(x, fc1, fc2, hidden, add_input=add_input, **options)
        activation = ACTIVATIONS.index(options.get("activation", "gelu"))
        return [_fused("branch", x, norm, [fc1, _only(fc2)], hidden[0], int(add_input), activation)]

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
        """One size after a norm, with no norms of q and k, positions, windows or merged tokens."""
        is_plain = not mean_keys and all(each is None for each in options.values())
        if norm is None or len(num_heads) > 1 or not (is_plain and runs_natively(x)):
            options |= {"norm": norm, "queries": queries, "add_input": add_input}
            options |= {"mean_keys": mean_keys, "key_dim": key_dim}
            return super().attention(x, qkv, proj, num_heads, head_dim, **options)
        sizes = queries or x.shape[1], head_dim, key_dim or head_dim
        return [_fused("branch", x, norm, [qkv, _only(proj)], num_heads[0], int(add_input), *sizes)]

    def convolve(self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil) -> Tensor:
        if not runs_natively(maps):
            return super().convolve(maps, layer, out_features, stencil)
        return _fused("convolution", maps, None, [layer], out_features, *stencil)

    def convolve_and_norm(
        self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil, norm: BatchNorm
    ) -> Tensor:
        if not runs_natively(maps):
            return super().convolve_and_norm(maps, layer, out_features, stencil, norm)
        return _fused("convolution", maps, norm, [layer], out_features, *stencil)

    def _project(self, x: Tensor, layer: Layer, out_features: int) -> Tensor:
        if not runs_natively(x):
            return super()._project(x, layer, out_features)
        return _fused("dense", x, None, [layer], out_features, 0)


TRAINING = TrainingOperators()
