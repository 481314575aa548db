"""Layers whose slice is no corner of a matrix, such as the first channels of each head.

Their weights are stored with one dimension for each thing that is sliced, so that `extract` still
takes a leading slice. These values flatten that into the matrix that an operator reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from s4ext.ops.operands import Layer
from s4ext.ops.pytorch import leading

Shape = tuple[int, ...]
Parameters = Callable[[str], Tensor]


@dataclass(frozen=True)
class Slice:
    """A layer whose weight is [*outputs, *inputs]."""

    name: str
    outputs: Shape
    inputs: Shape
    bias: bool = True

    @property
    def out_features(self) -> int:
        return math.prod(self.outputs)

    @property
    def elements(self) -> int:
        return self.out_features * math.prod(self.inputs)

    def shapes(self) -> dict[str, Shape]:
        weight = {f"{self.name}.weight": (*self.outputs, *self.inputs)}
        return weight | {f"{self.name}.bias": self.outputs} if self.bias else weight

    def __call__(self, parameter: Parameters) -> Layer:
        weight = leading(parameter(f"{self.name}.weight"), *self.outputs, *self.inputs)
        bias = Flat(f"{self.name}.bias", self.outputs)(parameter) if self.bias else None
        return Layer(self._matrix(weight), bias)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.reshape(self.out_features, -1)


@dataclass(frozen=True)
class Convolution(Slice):
    """Stored as PyTorch does, [outputs, channels, size, size], and read with the channels last."""

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.permute(0, 2, 3, 1).flatten(1)


@dataclass(frozen=True)
class Filters(Slice):
    """A depthwise convolution: stored as [*channels, 3, 3], and read as [9, channels]."""

    def _matrix(self, weight: Tensor) -> Tensor:
        return super()._matrix(weight).T


@dataclass(frozen=True)
class Flat:
    """A parameter's leading slice as a vector."""

    name: str
    shape: Shape

    def __call__(self, parameter: Parameters) -> Tensor:
        return leading(parameter(self.name), *self.shape).flatten()


def shapes_of(layers: Iterable[Slice]) -> dict[str, Shape]:
    return {name: shape for layer in layers for name, shape in layer.shapes().items()}
