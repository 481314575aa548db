"""The pre-norm self-attention step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import Any

import torch
from torch import Tensor

from s4ext.ops.operands import Layer
from s4ext.ops.operators import Operators
from s4ext.steps.refit import Reader
from s4ext.steps.slices import Parameters, Shape
from s4ext.steps.step import Weights, layer_shapes, norm_of
from s4ext.steps.stream import Stream
from s4ext.steps.units import Refittable


def _thinned(rows: Tensor, head_dim: int, key_dim: int) -> Tensor:
    """The rows of whole heads, with only the first channels of each query and key."""
    q, k, v = rows.unflatten(0, (-1, 3, head_dim)).unbind(1)
    return torch.cat([q[:, :key_dim], k[:, :key_dim], v], 1).flatten(0, 1)


@dataclass(frozen=True)
class _ThinReader(Reader):
    """Its parameters keep whole heads, and the layer that it gives has thinner keys."""

    head_dim: int
    key_dim: int

    def __call__(self, parameter: Parameters) -> Layer:
        own = self.parameters(parameter).values()
        return Layer(*(_thinned(each, self.head_dim, self.key_dim) for each in own))


@dataclass(frozen=True, kw_only=True)
class Attention(Refittable):
    """Its units are heads. The rows of `qkv` are ordered [head, q/k/v, channel].

    Queries and keys may have only `key_dim` channels. With `refit` whole heads are stored all the
    same, since thinner ones are no leading slice of them.

    If `keyed`, it also hands on the mean of its heads' keys, for a `Merge`.
    """

    head_dim: int
    key_dim: int | None = None
    qk_norm: bool = False
    keyed: bool = False

    @property
    def norm(self) -> str:
        return f"{self.block}.norm1"

    @property
    def reader(self) -> str:
        return f"{self.block}.attn.qkv"

    @property
    def writer(self) -> str:
        return f"{self.block}.attn.proj"

    @property
    def unit(self) -> int:
        return self.head_dim

    @property
    def _inner(self) -> int:
        return self.size * self.head_dim

    @property
    def _keys(self) -> int:
        return self.key_dim or self.head_dim

    @property
    def _rows_in_use(self) -> int:
        return self._inner + 2 * self.size * self._keys

    @property
    def _rows(self) -> int:
        return 3 * self._inner if self.refit else self._rows_in_use

    @property
    def params(self) -> int:
        return super().params - (self._rows - self._rows_in_use) * (self.width + 1)

    def own_rows(self, stored: Tensor) -> Tensor:
        return _thinned(stored[: 3 * self._inner], self.head_dim, self._keys)

    @property
    def _refitted_reader(self) -> Reader:
        if self._keys == self.head_dim:
            return super()._refitted_reader
        return _ThinReader(self.reader, self.width, self.head_dim, self._keys)

    def extracted(self, parameter: Parameters) -> dict[str, Tensor]:
        parts = ("weight", "bias") if self._keys < self.head_dim else ()
        names = (f"{self.reader}.{part}" for part in parts)
        return {name: self.own_rows(parameter(name)) for name in names}

    @property
    def _head_norms(self) -> list[str]:
        return [f"{self.block}.attn.{part}_norm" for part in "qk" if self.qk_norm]

    def shapes(self) -> dict[str, Shape]:
        shapes = super().shapes()
        for name in self._head_norms:
            shapes |= layer_shapes(name, self.head_dim)
        return shapes

    def _macs(self, queries: int) -> int:
        channels = self.size * (self._keys + self.head_dim)
        return channels * ((self.tokens + queries) * self.width + self.tokens * queries)

    @property
    def macs(self) -> int:
        return self._macs(self.tokens)

    @property
    def first_token_macs(self) -> int:
        return self._macs(1)

    @property
    def output_elements(self) -> int:
        return super().output_elements + self.keyed * self.tokens * self._keys

    @property
    def scratch_elements(self) -> int:
        return self.tokens * (2 * self.width + (6 + 3 * self.qk_norm) * self._inner)

    def _positions(self, weights: Weights) -> dict[str, Any]:
        """The operator's arguments for relative positions or windows."""
        return {}

    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Tensor | Stream,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        norms = [norm_of(weights, name, self.eps) for name in self._head_norms]
        stream = Stream.of(x)
        outs = ops.attention(
            stream.tokens,
            *self._layers(weights, sizes),
            sizes,
            self.head_dim,
            norm=norm_of(weights, self.norm, self.eps),
            qk_norm=(norms[0], norms[1]) if norms else None,
            queries=1 if first_token_only else None,
            add_input=add_input,
            key_dim=self._keys,
            token_sizes=stream.sizes,
            mean_keys=self.keyed,
            **self._positions(weights),
        )
        return list(starmap(stream.passed_on, zip_longest(outs[: len(sizes)], outs[len(sizes) :])))
