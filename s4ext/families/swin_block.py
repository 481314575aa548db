"""The attention of a Swin block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from s4ext.ops.operands import Layer, Layers, Windows
from s4ext.ops.pytorch import leading
from s4ext.steps.attention import Attention
from s4ext.steps.slices import Parameters, Shape, Slice, shapes_of
from s4ext.steps.step import Weights


@dataclass(frozen=True)
class _PairBias:
    """Spreads a table with an entry for each offset over the pairs of a window's tokens."""

    table: str
    size: int
    is_nested: bool = False

    def __call__(self, parameter: Parameters) -> Tensor:
        size, table = self.size, parameter(self.table)
        span, places = 2 * size - 1, torch.arange(size, device=table.device)
        apart = places[:, None] - places
        if self.is_nested:
            offsets = leading(table, span, span).permute(2, 0, 1)
            entries = torch.maximum(2 * apart, -2 * apart - 1)
        else:
            offsets, entries = table.T.unflatten(1, (span, span)), apart + size - 1
        # Multiplies by one-hot rows, since a gather's backward pass is not repeatable on a GPU.
        selects = (entries[..., None] == torch.arange(span, device=table.device)).to(table.dtype)
        bias = torch.einsum("ack,hkl,bdl->habcd", selects, offsets, selects)
        return bias.reshape(-1, size**2, size**2)


@dataclass(frozen=True, kw_only=True)
class WindowAttention(Attention):
    """Attention within windows, with a bias for each head and offset."""

    window: int
    shift: int

    @property
    def _table(self) -> str:
        return f"{self.block}.attn.relative_position_bias_table"

    def slices(self) -> Sequence[Slice]:
        """The size of the pairs' bias, which an evaluator keeps."""
        return [Slice(self._table, (self.size,), (self.window**2,) * 2)]

    def shapes(self) -> dict[str, Shape]:
        return {self._table: ((2 * self.window - 1) ** 2, self.size)} | super().shapes()

    @property
    def _padded_tokens(self) -> int:
        return (math.ceil(math.isqrt(self.tokens) / self.window) * self.window) ** 2

    def _macs(self, queries: int) -> int:
        """With the tokens that pad the map, as an extracted model computes them."""
        padded = self._padded_tokens * (3 * self.width + 2 * self.window**2)
        return self._inner * (padded + self.output_elements)

    @property
    def scratch_elements(self) -> int:
        """PyTorch works in float32 on heads that its fused attention does not take."""
        widest = max(self.width, self._inner)
        return self._padded_tokens * (20 * widest + 7 * self.size * self.window**2)

    def _unit_axes(self) -> dict[str, int]:
        return super()._unit_axes() | {self._table: 1}

    def _positions(self, weights: Weights) -> dict[str, Any]:
        bias = weights.derived(_PairBias(self._table, self.window))
        return {"windows": Windows(bias, self.shift)}


class NarrowHeads(WindowAttention):
    """The heads are fixed, and a narrower subnet takes the first channels of each."""

    @property
    def _by_head(self) -> tuple[Slice, Slice]:
        qkv = Slice(self.reader, (self.size, 3, self.head_dim), (self.width,))
        return qkv, Slice(self.writer, (self.width,), (self.size, self.head_dim))

    def slices(self) -> Sequence[Slice]:
        return [*self._by_head, *super().slices()]

    def shapes(self) -> dict[str, Shape]:
        return super().shapes() | shapes_of(self._by_head)

    def _layers(self, weights: Weights, sizes: Sequence[int]) -> tuple[Layer, Layers]:
        qkv, proj = map(weights.sliced, self._by_head)
        return qkv, proj


class NestedWindows(WindowAttention):
    """Windows of all sizes share one table, and a smaller one reads the offsets that it has.

    The table is [rows, columns, heads], with the offsets in the order 0, -1, 1, -2, 2 and so on.
    So the middle of Swin's table is a leading slice, which is what `extract` copies.
    """

    def shapes(self) -> dict[str, Shape]:
        offsets = 2 * self.window - 1
        return super().shapes() | {self._table: (offsets, offsets, self.size)}

    def _unit_axes(self) -> dict[str, int]:
        return super()._unit_axes() | {self._table: 2}

    def _positions(self, weights: Weights) -> dict[str, Any]:
        bias = weights.derived(_PairBias(self._table, self.window, is_nested=True))
        return {"windows": Windows(bias, self.shift)}
