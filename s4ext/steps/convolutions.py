"""Convolutions with batch norms, for stems. No width changes them, or their statistics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from s4ext.ops.operands import ROW_MULTIPLE, BatchNorm, Layer, Stencil
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import PyTorchOperators
from s4ext.steps.slices import Convolution, Parameters, Shape, Slice
from s4ext.steps.step import Step, Weights

HALVING, _KEEPING = Stencil(3, 2, 1, 1), Stencil(3, 1, 1, 1)
_MOMENTUM, _EPS = 0.1, 1e-5
_AFFINE, _STATISTICS = ("weight", "bias"), ("running_mean", "running_var")


class Normed(Convolution):
    """With the batch norm that follows it folded in, as that is outside training."""

    def shapes(self) -> dict[str, Shape]:
        return super().shapes() | self._norm_shapes(_AFFINE)

    def statistics(self) -> dict[str, Shape]:
        return self._norm_shapes(_STATISTICS)

    def _norm_shapes(self, parts: Sequence[str]) -> dict[str, Shape]:
        return {f"{self.name}_norm.{part}": self.outputs for part in parts}

    def norm(self, parameter: Parameters) -> dict[str, Any]:
        return {part: parameter(f"{self.name}_norm.{part}") for part in _STATISTICS + _AFFINE}

    def __call__(self, parameter: Parameters) -> Layer:
        mean, variance, weight, bias = self.norm(parameter).values()
        scale = weight * (variance + _EPS).rsqrt()
        return Layer(super().__call__(parameter).weight * scale[:, None], bias - mean * scale)


def convolved_and_normed(
    ops: Operators, weights: Weights, maps: Tensor, layer: Normed, stencil: Stencil
) -> Tensor:
    """A convolution, its batch norm and a ReLU, on maps of [images, rows, columns, channels]."""
    if not weights.training:
        return ops.convolve(maps, weights.sliced(layer), layer.out_features, stencil).relu_()
    assert isinstance(ops, PyTorchOperators), "an evaluator never trains"
    unfolded = weights.sliced(Convolution(**vars(layer)))
    norm = BatchNorm(**layer.norm(weights.tensor), momentum=_MOMENTUM, eps=_EPS)
    return ops.convolve_and_norm(maps, unfolded, layer.out_features, stencil, norm)


def gathered_elements(side: int, channels: int, stencil: Stencil) -> int:
    """The padded map, its patches, and the copy of those that a GPU aligns."""
    patch = stencil.size**2 * channels
    padded = (stencil.before + side + stencil.after) ** 2 * channels
    return padded + stencil.output_side(side) ** 2 * (2 * patch + ROW_MULTIPLE)


@dataclass(frozen=True)
class Convolved(Step):
    """One 3x3 convolution of a ViT's stem, with its norm and ReLU. The first takes the images."""

    index: int
    side: int
    channels: int
    outputs: int
    halves: bool

    @property
    def _layer(self) -> Normed:
        return Normed(f"stem.{self.index}", (self.outputs,), (self.channels, 3, 3), bias=False)

    @property
    def _stencil(self) -> Stencil:
        return HALVING if self.halves else _KEEPING

    def slices(self) -> Sequence[Slice]:
        return [self._layer]

    def shapes(self) -> dict[str, Shape]:
        return self._layer.shapes()

    def statistics(self) -> dict[str, Shape]:
        return self._layer.statistics()

    @property
    def output_side(self) -> int:
        return self._stencil.output_side(self.side)

    @property
    def macs(self) -> int:
        return self.output_side**2 * self._layer.elements

    @property
    def output_elements(self) -> int:
        return self.output_side**2 * self.outputs

    @property
    def scratch_elements(self) -> int:
        return gathered_elements(self.side, self.channels, self._stencil) + self.output_elements

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        maps = x if self.index else x.permute(0, 2, 3, 1)
        return convolved_and_normed(ops, weights, maps, self._layer, self._stencil)
