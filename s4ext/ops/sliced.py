"""Operators on the leading slices of a caller's own weights.

The forward pass runs on the native kernels: bfloat16 or float32 on the CPU, bfloat16 or float16 on
CUDA. Anything else raises. The backward pass recomputes the same function in PyTorch.
There is no forward-mode derivative.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from s4ext.errors import S4Error
from s4ext.ops.kernels import Kernels
from s4ext.ops.library import MAX_SIZE
from s4ext.ops.operands import Layer
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import PYTORCH

_KERNELS = Kernels()
_LIBRARY = torch.library.Library("s4ext", "IMPL")
_AUTOCAST_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def _linear(ops: Operators, x: Tensor, weight: Tensor, bias: Tensor | None, size: int) -> Tensor:
    # The kernels check this too, but only after an output of that size is allocated.
    if weight is not None and weight.dim() == 2 and not 1 <= size <= weight.shape[0]:
        raise S4Error(f"out_features must be from 1 to weight's {weight.shape[0]} rows, not {size}")
    return ops.linear(x[None], Layer(weight, bias), size).view(*x.shape[:-1], size)


def _mlp(
    ops: Operators,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    hidden: int,
) -> Tensor:
    return ops.mlp(x[None], Layer(w1, b1), Layer(w2, b2), [hidden])[0].view(x.shape)


def _attention(
    ops: Operators,
    x: Tensor,
    w_qkv: Tensor,
    b_qkv: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    num_heads: int,
    head_dim: int,
    key_dim: int = 0,
) -> Tensor:
    images = x[None].flatten(0, -3).contiguous()
    if x.shape[-2] == 0:
        images = images.view(0, 1, x.shape[-1])
    qkv, proj = Layer(w_qkv, b_qkv), Layer(w_out, b_out)
    (out,) = ops.attention(images, qkv, proj, [num_heads], head_dim, key_dim=key_dim or None)
    return out.view(x.shape)


def _with_contiguous_rows(value: Any) -> Any:
    is_strided = isinstance(value, Tensor) and value.dim() > 0 and value.stride(-1) != 1
    return value.contiguous() if is_strided else value


def _check_weights(x: Tensor, *others: Any) -> None:
    for weight in others:
        if not isinstance(weight, Tensor):
            continue
        if weight.device != x.device:
            raise S4Error(f"x is on {x.device}, but a weight or bias is on {weight.device}")
        # The kernels would read four dimensions as packed panels.
        if weight.dim() > 2:
            raise S4Error(f"weights are matrices and biases are vectors, not {list(weight.shape)}")


def _forward(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    _check_weights(*arguments)
    # Detached, since autograd forbids changing a view in place if a custom operator made it.
    return function(_KERNELS, *map(_with_contiguous_rows, arguments)).detach()


def _shape_only(fake: Callable[..., Tensor], *arguments: Any) -> Tensor:
    # One meta weight sends a real x here, and its result would be uninitialised memory.
    _check_weights(*arguments)
    return fake(*arguments)


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sizes = [value for value in inputs if not isinstance(value, Tensor | None)]
    ctx.save_for_backward(*inputs[: -len(ctx.sizes)])


def _backward(function: Callable[..., Tensor], ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    tensors = ctx.saved_tensors
    places = [i for i in range(len(tensors)) if ctx.needs_input_grad[i]]

    def recompute(*wanted: Tensor) -> Tensor:
        given = dict(enumerate(tensors)) | dict(zip(places, wanted, strict=True))
        return function(PYTORCH, *given.values(), *ctx.sizes)

    pull_back = torch.func.vjp(recompute, *(tensors[i] for i in places))[1]
    gradients = dict(zip(places, pull_back(gradient), strict=True))
    return tuple(gradients.get(i) for i in range(len(tensors) + len(ctx.sizes)))


def _reverse_mode_only(autograd: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Tensor:
    # PyTorch's own wrapper would drop the tangent, which reads as a derivative of zero.
    for value in arguments:
        if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise S4Error("the sliced operators have no forward-mode derivative: use backward()")
    return autograd.call_boxed(keys, *arguments)


def _register(
    name: str, arguments: str, function: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> None:
    torch.library.define(f"s4ext::{name}", f"(Tensor x, {arguments}) -> Tensor")
    torch.library.impl(f"s4ext::{name}", ("cpu", "cuda"), partial(_forward, function))
    torch.library.register_fake(f"s4ext::{name}", partial(_shape_only, fake))
    torch.library.register_autograd(
        f"s4ext::{name}", partial(_backward, function), setup_context=_save_arguments
    )
    for key in ("AutogradCPU", "AutogradCUDA"):
        autograd = torch.library.get_kernel(f"s4ext::{name}", key)
        _LIBRARY.impl(name, partial(_reverse_mode_only, autograd), key, with_keyset=True)


_register(
    "sliced_linear",
    "Tensor weight, Tensor? bias, SymInt out_features",
    _linear,
    lambda x, weight, bias, out_features: x.new_empty((*x.shape[:-1], out_features)),
)
_register(
    "sliced_mlp",
    "Tensor w1, Tensor? b1, Tensor w2, Tensor? b2, SymInt hidden",
    _mlp,
    lambda x, *_: x.new_empty(x.shape),
)
_register(
    "sliced_attention",
    "Tensor w_qkv, Tensor? b_qkv, Tensor w_out, Tensor? b_out, SymInt num_heads, SymInt head_dim, "
    "SymInt key_dim=0",
    _attention,
    lambda x, *_: x.new_empty(x.shape),
)


def _size(name: str, value: Any) -> Any:
    try:
        size = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    except TypeError:
        size = None
    if size is None or isinstance(size, bool) or not 1 <= size <= MAX_SIZE:
        raise S4Error(f"{name} must be a whole number from 1 to {MAX_SIZE}, not {value!r}")
    return size


def _checked(x: Tensor, dims: int, *weights: Tensor | None, **sizes: int) -> list[Any]:
    """The operator's arguments, in autocast's type where that is on."""
    if not isinstance(x, Tensor) or x.dim() < dims:
        shown = f"shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise S4Error(f"x must be a tensor of {dims} or more dimensions, not {shown}")
    tensors = [x, *weights]
    for tensor in tensors:
        if not isinstance(tensor, Tensor | None):
            raise S4Error(f"weights and biases must be tensors, not {type(tensor).__name__}")
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        tensors = [
            t.to(dtype) if t is not None and t.dtype in _AUTOCAST_TYPES else t for t in tensors
        ]
    return [*tensors, *(_size(name, size) for name, size in sizes.items())]


def sliced_linear(x: Tensor, weight: Tensor, bias: Tensor | None, out_features: int) -> Tensor:
    """`F.linear(x, weight[:out_features, :x.shape[-1]], bias[:out_features])`.

    Args:
        x: [..., width].
        weight: at least [out_features, width].
        bias: at least [out_features], or None.
        out_features: how many rows of `weight` to use.

    Returns:
        [..., out_features].

    Raises:
        S4Error: a slice does not fit its tensor, or the kernels do not take this type or device.
    """
    return torch.ops.s4ext.sliced_linear(*_checked(x, 1, weight, bias, out_features=out_features))


def sliced_mlp(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, hidden: int
) -> Tensor:
    """A sliced linear layer to `hidden` channels, exact GELU, and another back to x's width.

    Args:
        x: [..., width].
        w1: the first layer's weight, at least [hidden, width].
        b1: its bias, at least [hidden], or None.
        w2: the second layer's weight, at least [width, hidden].
        b2: its bias, at least [width], or None.
        hidden: how many hidden channels to use.

    Returns:
        A tensor of x's shape.

    Raises:
        S4Error: a slice does not fit its tensor, or the kernels do not take this type or device.
    """
    return torch.ops.s4ext.sliced_mlp(*_checked(x, 1, w1, b1, w2, b2, hidden=hidden))


def sliced_attention(
    x: Tensor,
    w_qkv: Tensor,
    b_qkv: Tensor | None,
    w_out: Tensor,
    b_out: Tensor | None,
    num_heads: int,
    head_dim: int,
    *,
    key_dim: int | None = None,
) -> Tensor:
    """Self-attention on the first heads, with its projections, and no mask or dropout.

    Args:
        x: [..., tokens, width].
        w_qkv: at least [3 * num_heads * head_dim, width]. Its rows are ordered
            [head, q/k/v, channel], so that fewer heads are a prefix.
        b_qkv: its bias, in the same order, or None.
        w_out: the output projection, at least [width, num_heads * head_dim].
        b_out: its bias, at least [width], or None.
        num_heads: how many heads to use.
        head_dim: the channels of one head, 128 at most.
        key_dim: fewer channels for each head's q and k, which then take so many rows of `w_qkv`
            each. Scores are still divided by the root of `head_dim`.

    Returns:
        A tensor of x's shape.

    Raises:
        S4Error: a slice does not fit its tensor, or the kernels do not take this type or device.
    """
    sizes = {"num_heads": num_heads, "head_dim": head_dim}
    if key_dim is not None:
        sizes["key_dim"] = key_dim
    return torch.ops.s4ext.sliced_attention(*_checked(x, 2, w_qkv, b_qkv, w_out, b_out, **sizes))
