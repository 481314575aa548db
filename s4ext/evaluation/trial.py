"""One call shape on seeded values, to check operators against float64 and to time them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from s4ext.evaluation.call_shapes import CallShape
from s4ext.ops.int8 import Int8Reference
from s4ext.ops.operands import (
    ACTIVATIONS,
    OFFSET_ENTRIES,
    Layer,
    Layers,
    Norm,
    RelativePositions,
    Stencil,
    Windows,
)
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import PYTORCH
from s4ext.ops.tolerance import allowed_error, largest_error

# With fewer values, PyTorch's own largest error may be small by luck, and fail a right kernel.
_CHECKED_ROWS, _FEWEST_IMAGES = 256, 3
# Weights are this much larger than the slice in use, as a supernet's are.
_MARGIN = 16
# A whole batch in float64 would take many times the memory of the kernels.
_COMPARED_ELEMENTS = 1 << 22
_WITH_TWO_FORMS = ("linear", "mlp", "attention")

Work = Callable[[], list[Tensor]]


def _with_allowed_errors(
    exact: Sequence[Tensor], rounded: Sequence[Tensor], dtype: torch.dtype
) -> list[tuple[Tensor, float]]:
    """Siblings share one limit. Keys and sizes have other shapes, and limits of their own."""
    limits = {}
    for shape in {each.shape for each in exact}:
        near, true = (torch.stack([x for x in own if x.shape == shape]) for own in (rounded, exact))
        limits[shape] = allowed_error(near, true, dtype)
    return [(each, limits[each.shape]) for each in exact]


class Trial:
    """A batch repeats a few images in random order, so float64 on those gives all of its result.

    A shape has a plain form, and one with all that its name leaves open: a smaller sibling, a
    residual whose rows repeat, and single tokens that lie apart.

    The error that an int8 shape is allowed follows from that of PyTorch's int8 arithmetic.
    """

    def __init__(self, shape: CallShape, device: torch.device, dtype: torch.dtype) -> None:
        self._shape, self._device, self._dtype = shape, device, dtype
        self._images = max(_CHECKED_ROWS // math.prod(shape.input[:-1]), _FEWEST_IMAGES)
        few = torch.arange(self._images, device=device)
        self._drawn: dict[bool, list[Tensor]] = {True: [], False: []}
        self._forms: dict[bool, list[tuple[Tensor, float]]] = {}
        reference = Int8Reference(signed=device.type == "cuda") if shape.is_int8 else PYTORCH
        for plain in (True, False) if shape.operator in _WITH_TWO_FORMS else (True,):
            exact = self._work(PYTORCH, torch.float64, few, plain)()
            rounded = self._work(reference, dtype, few, plain)()
            self._forms[plain] = _with_allowed_errors(exact, rounded, dtype)

    def check(self, ops: Operators, batch: int) -> tuple[float, float]:
        """The largest error and the one allowed, in the form that does worst. It may be NaN."""
        order, found = self._order(batch), []
        for plain, expected in self._forms.items():
            results = self._work(ops, self._dtype, order, plain)()
            for result, (own, allowed) in zip(results, expected, strict=True):
                size = max(_COMPARED_ELEMENTS // own[0].numel(), 1)
                parts = zip(result.split(size), order.split(size), strict=True)
                found += [(largest_error(part, own[images]), allowed) for part, images in parts]
        return max(found, key=lambda pair: math.inf if math.isnan(pair[0]) else pair[0] - pair[1])

    def work(self, ops: Operators, batch: int) -> Work:
        return self._work(ops, self._dtype, self._order(batch), plain=True)

    def _order(self, batch: int) -> Tensor:
        generator = torch.Generator().manual_seed(batch)
        return torch.randint(self._images, (batch,), generator=generator).to(self._device)

    def _work(self, ops: Operators, dtype: torch.dtype, order: Tensor, plain: bool) -> Work:
        is_int8 = self._shape.is_int8 and dtype != torch.float64
        prepare = partial(_in_int8, ops) if is_int8 else ops.prepare
        operands = _Operands(prepare, self._dtype, dtype, self._images, order, self._drawn[plain])
        arguments, keywords = operands.of(self._shape, plain)
        call = partial(getattr(ops, self._shape.operator), *arguments, **keywords)
        return call if self._shape.operator in ("mlp", "attention", "merge") else lambda: [call()]


def _in_int8(ops: Any, weight: Tensor) -> Tensor:
    """With a smoothing that a kernel could not leave out unseen."""
    return ops.prepare_int8(weight, 1.5 ** weight[0].float().sign())


class _Operands:
    """The same values each time, which `rounded_to` holds exactly.

    `drawn` keeps them, since the host takes far longer to draw them than a GPU to use them.
    """

    def __init__(
        self,
        prepare: Callable[[Tensor], Tensor],
        rounded_to: torch.dtype,
        dtype: torch.dtype,
        images: int,
        order: Tensor,
        drawn: list[Tensor],
    ) -> None:
        self._prepare, self._rounded_to, self._dtype = prepare, rounded_to, dtype
        self._images, self._order = images, order
        self._generator = torch.Generator().manual_seed(0)
        self._drawn, self._known = drawn, iter(drawn.copy())

    def _random(self, *shape: int, scale: float = 1.0) -> Tensor:
        if (values := next(self._known, None)) is None:
            values = torch.randn(shape, generator=self._generator, device="cpu") * scale
            self._drawn.append(values := values.to(self._rounded_to).to(self._order.device))
        return values.to(self._dtype, copy=True)

    def _batch(self, *shape: int) -> Tensor:
        return self._random(self._images, *shape)[self._order]

    def _layer(self, outputs: int, inputs: int, bias: int, margin: int = _MARGIN) -> Layer:
        weight = self._random(outputs + margin, inputs + margin, scale=inputs**-0.5)
        return Layer(self._prepare(weight), self._random(outputs + margin) if bias else None)

    def _norm(self, width: int) -> Norm:
        return Norm(self._random(width + _MARGIN), self._random(width + _MARGIN), 1e-5)

    def of(self, shape: CallShape, plain: bool) -> tuple[Sequence[Any], dict[str, Any]]:
        """The operator's arguments and keywords."""
        has, width = defaultdict(int, shape.options), shape.input[-1]
        x, outputs, bias = self._batch(*shape.input), has["outputs"], has["bias"]
        flags = ("gelu", "out_fp32", "add_input", "queries", "gated", "mean_keys", "key_dim")
        keywords: dict[str, Any] = {name: has[name] for name in flags if has[name]}
        tokens = math.prod(shape.input[:-1])
        if tokens == 1 and not plain:
            x = torch.stack([x, x.flip(-1)], 1)[:, 0]
        if has["norm"]:
            keywords["norm"] = self._norm(width)
        if has["token_sizes"]:
            keywords["token_sizes"] = self._batch(has["keys"] or tokens).floor().square() + 1

        def siblings(largest: int, smaller: int, unit: int) -> tuple[Layers, list[int]]:
            sizes = [smaller, largest] if smaller and not plain else [largest]
            if has["refit"]:
                return [self._layer(width, size * unit, bias) for size in sizes], sizes
            return self._layer(width, largest * unit, bias), sizes

        match shape.operator:
            case "linear":
                if has["residual"] and not plain:
                    keywords["residual"] = self._random(tokens, outputs + _MARGIN)
                elif has["residual"]:
                    keywords["residual"] = self._batch(*shape.input[:-1], outputs).flatten(0, -2)
                return (x, self._layer(outputs, width, bias), outputs), keywords
            case "norm":
                return (x, None if has["mean_only"] else self._norm(width)), keywords
            case "mlp":
                hidden = has["hidden"]
                keywords["activation"] = next((name for name in ACTIVATIONS if has[name]), "gelu")
                fc1 = self._layer((1 + has["gated"]) * hidden, width, bias)
                return (x, fc1, *siblings(hidden, max(hidden - 64, hidden // 2), 1)), keywords
            case "attention":
                heads, head_dim = has["heads"], has["head_dim"]
                layers = (
                    self._layer(heads * (2 * (has["key_dim"] or head_dim) + head_dim), width, bias),
                    *siblings(heads, heads - 1, head_dim),
                )
                if has["qk_norm"]:
                    keywords["qk_norm"] = self._norm(head_dim), self._norm(head_dim)
                if has["grid_rows"]:
                    keys, values = (self._random(2, OFFSET_ENTRIES, head_dim) for _ in range(2))
                    keywords["relative"] = RelativePositions(keys, values, has["grid_rows"])
                if places := has["window"] ** 2:
                    keywords["windows"] = Windows(self._random(heads, places, places), has["shift"])
                return (x, *layers, head_dim), keywords
            case "attend":
                k, v = self._batch(has["keys"], 2 * width).chunk(2, -1)
                return (x, k, v, has["head_dim"]), keywords
            case "merge":
                keys = self._batch(tokens, has["head_dim"])
                return (x, keys, has["prefix"], has["count"]), keywords
            case "depthwise":
                return (x, Layer(self._random(9, width), self._random(width)), x), keywords
            case "convolve":
                stencil = Stencil(*(has[name] for name in Stencil._fields))
                layer = self._layer(outputs, stencil.size**2 * width, bias, margin=0)
                return (x, layer, outputs, stencil), keywords
            case "add_bias":
                return (x, self._random(width + _MARGIN)), keywords
            case _:
                return (x,), keywords
