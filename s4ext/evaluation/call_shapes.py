"""The shape of an operator's call, and operators that hand each call on by its shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from s4ext.ops.blas import BLAS
from s4ext.ops.operands import Layer, Layers, Stencil
from s4ext.ops.operators import Operators


class CallShape(NamedTuple):
    """What decides the kernels of a call, but for its batch and its smaller siblings."""

    operator: str
    input: tuple[int, ...]
    """Without its first dimension."""
    options: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, operator: str, input: Sequence[int], **options: int) -> CallShape:
        return cls(operator, tuple(input), tuple(item for item in options.items() if item[1]))

    @property
    def is_int8(self) -> bool:
        return ("int8", True) in self.options

    def __str__(self) -> str:
        """Such as "mlp 197x384 hidden=1536 bias norm add_input"."""
        words = (name if value is True else f"{name}={value}" for name, value in self.options)
        return " ".join([self.operator, "x".join(map(str, self.input)), *words])


def _linear(layer: Layer, out_features: int, **given: Any) -> dict[str, int]:
    flags = _flags(given | {"bias": layer.bias}, "bias", "norm", "residual", "gelu", "out_fp32")
    return {"outputs": out_features, **flags}


def _mlp(
    fc1: Layer, fc2: Layers, hidden: Sequence[int], activation: str = "gelu", **given: Any
) -> dict[str, int]:
    given |= {"bias": fc1.bias, "refit": not isinstance(fc2, Layer)}
    flags = _flags(given, "bias", "norm", "add_input", "refit", "gated")
    return {"hidden": hidden[-1], **flags, activation: activation != "gelu"}


def _attention(
    qkv: Layer, proj: Layers, num_heads: Sequence[int], head_dim: int, **given: Any
) -> dict[str, int]:
    given |= {"bias": qkv.bias, "refit": not isinstance(proj, Layer)}
    relative, windows = given.get("relative"), given.get("windows")
    return {
        "heads": num_heads[-1],
        "head_dim": head_dim,
        "key_dim": (given.get("key_dim") or 0) % head_dim,
        "queries": given.get("queries") or 0,
        "grid_rows": relative.grid_rows if relative else 0,
        "window": math.isqrt(windows.bias.shape[1]) if windows else 0,
        "shift": windows.shift if windows else 0,
        **_flags(given, "bias", "norm", "add_input", "refit", "qk_norm"),
        **_flags(given, "token_sizes", "mean_keys"),
    }


def _attend(k: Tensor, v: Tensor, head_dim: int, **given: Any) -> dict[str, int]:
    return {"keys": k.shape[1], "head_dim": head_dim, **_flags(given, "token_sizes")}


def _merge(keys: Tensor, prefix: int, count: int, **given: Any) -> dict[str, int]:
    sizes = {"head_dim": keys.shape[2], "prefix": prefix, "count": count}
    return sizes | _flags(given, "token_sizes")


def _convolve(layer: Layer, out_features: int, stencil: Stencil) -> dict[str, int]:
    return {"outputs": out_features, **stencil._asdict(), "bias": layer.bias is not None}


def _flags(given: Mapping[str, Any], *names: str) -> dict[str, int]:
    return {name: isinstance(given.get(name), Tensor) or bool(given.get(name)) for name in names}


_FIRST = {"attend": "q", "convolve": "maps"}
# Each takes its operator's arguments after the first.
_OPTIONS: dict[str, Callable[..., dict[str, int]]] = {
    "linear": _linear,
    "norm": lambda norm, **given: {"mean_only": norm is None, **_flags(given, "token_sizes")},
    "mlp": _mlp,
    "attention": _attention,
    "attend": _attend,
    "merge": _merge,
    "depthwise": lambda filters, residual, gelu=False: {"gelu": gelu},
    "convolve": _convolve,
    "add_bias": lambda bias: {},
    "gelu": lambda: {},
}


class ByShape:
    """Implements `Operators`. `pick(shape, x)` gives those that run one call.

    All back ends read weights as `BLAS` prepares them, so one copy serves whichever is picked.
    """

    def __init__(self, pick: Callable[[CallShape, Tensor], Operators]) -> None:
        self._pick = pick

    def prepare(self, weight: Tensor) -> Tensor:
        return BLAS.prepare(weight)

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if operator not in _OPTIONS:
            raise AttributeError(operator)
        return partial(self._run, operator)

    def _run(self, operator: str, /, *given: Any, **keywords: Any) -> Any:
        x, *arguments = given or [keywords.pop(_FIRST.get(operator, "x"))]
        options = _OPTIONS[operator](*arguments, **keywords)
        layers = (each for each in (*arguments, *keywords.values()) if isinstance(each, Layer))
        int8 = any(layer.weight.dtype == torch.int8 for layer in layers)
        shape = CallShape.of(operator, x.shape[1:], **options, int8=int8)
        return getattr(self._pick(shape, x), operator)(x, *arguments, **keywords)
