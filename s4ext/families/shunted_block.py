"""The attention and the MLP of a Shunted block. A narrower one takes each head's first channels."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from s4ext.families.stages import EPS, Stage
from s4ext.ops.operands import Layer, Stencil
from s4ext.ops.operators import Operators
from s4ext.steps.slices import Convolution, Filters, Shape, Slice, shapes_of
from s4ext.steps.step import Branch, Weights, layer_shapes, norm_of, normalised

_TAPS = (3, 3)


def _project(ops: Operators, inner: Tensor, layer: Layer, x: Tensor, add_input: bool) -> Tensor:
    return ops.linear(inner, layer, x.shape[-1], residual=x.flatten(0, 1) if add_input else None)


@dataclass(frozen=True)
class _Attention(Branch):
    stage: Stage
    block: str
    heads: int
    head_dim: int

    @property
    def _inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def _channels(self) -> Shape:
        return (self.heads, self.head_dim)

    @cached_property
    def _queries(self) -> Slice:
        return Slice(f"{self.block}.attn.q", self._channels, (self.stage.width,))

    @cached_property
    def _output(self) -> Slice:
        return Slice(f"{self.block}.attn.proj", self._queries.inputs, self._queries.outputs)

    def _keys_and_values(self, suffix: str, heads: int) -> tuple[Slice, Filters]:
        """The layer that makes them, and the convolution of the values."""
        channels, name = (heads, self.head_dim), f"{self.block}.attn"
        layer = Slice(f"{name}.kv{suffix}", (2, *channels), (self.stage.width,))
        return layer, Filters(f"{name}.local{suffix}", channels, _TAPS)

    @property
    @abstractmethod
    def _scores(self) -> int:
        """The most that one query has at a time, where PyTorch cannot fuse the attention."""

    @abstractmethod
    def _mix(self, ops: Operators, weights: Weights, normed: Tensor, q: Tensor) -> Tensor: ...

    def shapes(self) -> dict[str, Shape]:
        return layer_shapes(f"{self.block}.norm1", self.stage.width) | shapes_of(self.slices())

    @property
    def output_elements(self) -> int:
        return self.stage.elements

    @property
    def scratch_elements(self) -> int:
        return self.stage.tokens * (12 * max(self.stage.width, self._inner) + 3 * self._scores)

    @property
    def size(self) -> int:
        return self.heads

    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Tensor,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        normed = normalised(ops, x, norm_of(weights, f"{self.block}.norm1", EPS))
        q = ops.linear(normed, weights.sliced(self._queries), self._inner)
        mixed = self._mix(ops, weights, normed, q)
        return [_project(ops, mixed, weights.sliced(self._output), x, add_input)]


@dataclass(frozen=True)
class FullAttention(_Attention):
    """Every token is a key. The convolution of the values is added to the attention's output."""

    def slices(self) -> Sequence[Slice]:
        return [self._queries, *self._keys_and_values("", self.heads), self._output]

    @property
    def macs(self) -> int:
        tokens = self.stage.tokens
        return tokens * (sum(layer.elements for layer in self.slices()) + 2 * tokens * self._inner)

    @property
    def _scores(self) -> int:
        return self.heads * self.stage.tokens

    def _mix(self, ops: Operators, weights: Weights, normed: Tensor, q: Tensor) -> Tensor:
        layer, filters = map(weights.sliced, self._keys_and_values("", self.heads))
        k, v = ops.linear(normed, layer, 2 * self._inner).chunk(2, -1)
        return ops.depthwise(v, filters, ops.attend(q, k, v, self.head_dim))


class _Scale(NamedTuple):
    """One half of the heads, and the shrunk map that they attend to."""

    stencil: Stencil
    keys: int
    norm: str
    layers: tuple[Convolution, Slice, Filters]


@dataclass(frozen=True)
class ShuntedAttention(_Attention):
    """Half of the heads see the map shrunk by `reduction`, and half see it shrunk by half that.

    A map that the reduction does not divide is padded with zeros, so that no token is left out.
    """

    reduction: int

    @cached_property
    def _scales(self) -> list[_Scale]:
        width, side, scales = self.stage.width, self.stage.side, []
        for suffix, size in (("1", self.reduction), ("2", self.reduction // 2)):
            stencil, name = Stencil(size, size, after=-side % size), f"{self.block}.attn"
            shrink = Convolution(f"{name}.shrink{suffix}", (width,), (width, size, size))
            layers = (shrink, *self._keys_and_values(suffix, self.heads // 2))
            keys = stencil.output_side(side) ** 2
            scales.append(_Scale(stencil, keys, f"{name}.norm{suffix}", layers))
        return scales

    def slices(self) -> Sequence[Slice]:
        own = [layer for scale in self._scales for layer in scale.layers]
        return [self._queries, *own, self._output]

    def shapes(self) -> dict[str, Shape]:
        first, second = (layer_shapes(scale.norm, self.stage.width) for scale in self._scales)
        return super().shapes() | first | second

    @property
    def macs(self) -> int:
        attending = self.stage.tokens * self._inner
        per_key = (
            scale.keys * (sum(layer.elements for layer in scale.layers) + attending)
            for scale in self._scales
        )
        return 2 * self.stage.tokens * self._queries.elements + sum(per_key)

    @property
    def _scores(self) -> int:
        return self.heads // 2 * max(scale.keys for scale in self._scales)

    @property
    def scratch_elements(self) -> int:
        padded = (self.stage.side + self.reduction) ** 2 * self.stage.width
        return super().scratch_elements + 2 * padded

    def _mix(self, ops: Operators, weights: Weights, normed: Tensor, q: Tensor) -> Tensor:
        maps, width, halves = normed.unflatten(1, (self.stage.side,) * 2), self.stage.width, []
        for scale, queries in zip(self._scales, q.chunk(2, -1), strict=True):
            shrink, layer, filters = map(weights.sliced, scale.layers)
            shrunk = ops.convolve(maps, shrink, width, scale.stencil).flatten(1, 2)
            shrunk = ops.gelu(normalised(ops, shrunk, norm_of(weights, scale.norm, EPS)))
            k, v = ops.linear(shrunk, layer, self._inner).chunk(2, -1)
            v = ops.depthwise(v, filters, v)
            halves.append(ops.attend(queries, k, v, self.head_dim))
        return torch.cat(halves, -1)


class HalvedAttention(ShuntedAttention):
    """Fewer heads are the first of each half, so that a head always sees the same scale."""

    @property
    def _channels(self) -> Shape:
        return (2, self.heads // 2, self.head_dim)


@dataclass(frozen=True)
class ConvolvedMlp(Branch):
    """Siblings share the first layer and the convolution. Each has its own second layer."""

    stage: Stage
    block: str
    hidden: int

    def slices(self) -> Sequence[Slice]:
        return [Filters(f"{self.block}.mlp.local", (self.hidden,), _TAPS)]

    def shapes(self) -> dict[str, Shape]:
        return {
            **layer_shapes(f"{self.block}.norm2", self.stage.width),
            **layer_shapes(f"{self.block}.mlp.fc1", self.hidden, self.stage.width),
            **shapes_of(self.slices()),
            **layer_shapes(f"{self.block}.mlp.fc2", self.stage.width, self.hidden),
        }

    @property
    def macs(self) -> int:
        return self.stage.tokens * self.hidden * (2 * self.stage.width + math.prod(_TAPS))

    def sibling_macs(self, size: int) -> int:
        return self.stage.elements * size

    @property
    def output_elements(self) -> int:
        return self.stage.elements

    @property
    def scratch_elements(self) -> int:
        return self.stage.tokens * (3 * self.stage.width + 4 * self.hidden)

    @property
    def size(self) -> int:
        return self.hidden

    @property
    def sibling_key(self) -> Hashable:
        return replace(self, hidden=0)

    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Tensor,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        fc1, fc2 = (weights.layer(f"{self.block}.mlp.{name}") for name in ("fc1", "fc2"))
        norm = norm_of(weights, f"{self.block}.norm2", EPS)
        hidden = ops.linear(x, fc1, self.hidden, norm=norm)
        hidden = ops.depthwise(hidden, weights.sliced(self.slices()[0]), hidden, gelu=True)
        return [_project(ops, hidden[..., :size], fc2, x, add_input) for size in sizes]
