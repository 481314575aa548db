"""Layers that are refitted by least squares to the inputs that a subnet keeps.

Slicing a trained layer loses what the dropped inputs did. Most of that can be predicted from the
inputs that remain, given the mean and covariance of them all, which the supernet stores.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from s4ext.ops.operands import Layer
from s4ext.steps.slices import Parameters, Shape

_RIDGE = 1e-4
"""A share of the mean variance, which pulls a reader toward its plain slice."""


def _precise(tensor: Tensor) -> Tensor:
    """Neither autocast nor TF32 lowers float64. Apple's GPUs lack it."""
    return tensor.float() if tensor.is_mps else tensor.double()


@dataclass(frozen=True)
class Refit(ABC):
    """The layer `name` for `inputs` inputs. It keeps all its rows, so a solve serves any slice."""

    name: str
    inputs: int

    @abstractmethod
    def statistics(self) -> dict[str, Shape]:
        """The mean of the inputs, and then their matrix."""

    @abstractmethod
    def _solved(self, weight: Tensor, mean: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The new weight, and the mean of its inputs."""

    @abstractmethod
    def _narrowed(self, mean: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The statistics of the new layer's inputs."""

    def elements(self, parameter: Parameters) -> int:
        return parameter(f"{self.name}.weight").shape[:-1].numel() * self.inputs

    def parameters(self, parameter: Parameters) -> dict[str, Tensor]:
        """The weight and the bias. With all inputs, they are the stored ones."""
        names = f"{self.name}.weight", f"{self.name}.bias"
        weight, bias = map(parameter, names)
        if self.inputs < weight.shape[-1]:
            (mean, matrix), whole = map(parameter, self.statistics()), _precise(weight)
            with torch.autocast(weight.device.type, enabled=False):
                fitted, new_mean = self._solved(whole, _precise(mean), matrix)
                lost = whole @ _precise(mean) - fitted @ new_mean
            bias = (bias + lost.reshape(len(bias), -1).sum(1)).to(bias.dtype)
            weight = fitted.to(weight.dtype)
        return dict(zip(names, (weight, bias), strict=True))

    def narrowed(self, parameter: Parameters) -> dict[str, Tensor]:
        """The statistics with which the new layer refits to fewer inputs as the stored one does."""
        mean, matrix = map(parameter, self.statistics())
        if self.inputs < len(mean):
            mean, matrix = (each.to(mean.dtype) for each in self._narrowed(mean, matrix))
        return dict(zip(self.statistics(), (mean, matrix), strict=True))

    def __call__(self, parameter: Parameters) -> Layer:
        weight, bias = self.parameters(parameter).values()
        return Layer(weight.flatten(1), bias)


class Writer(Refit):
    """A branch's output layer, on its first heads or channels.

    `factor` is the lower Cholesky factor of the inputs' covariance, with any ridge.
    """

    def statistics(self) -> dict[str, Shape]:
        return {f"{self.name}.mean": (self.inputs,), f"{self.name}.factor": (self.inputs,) * 2}

    def _solved(self, weight: Tensor, mean: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        kept, factor = self.inputs, _precise(matrix[:, : self.inputs])
        dropped = weight[:, kept:] @ factor[kept:]
        predicted = torch.linalg.solve_triangular(factor[:kept], dropped, upper=False, left=False)
        return weight[:, :kept] + predicted, mean[:kept]

    def _narrowed(self, mean: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        return mean[: self.inputs], matrix[: self.inputs, : self.inputs]


class Reader(Refit):
    """A layer after a norm with unit scale and no bias, on the stream's first channels.

    Where the whole norm gives n, the narrow one gives about n's first channels, less their mean,
    and scaled back to the usual length.
    """

    def statistics(self) -> dict[str, Shape]:
        return {f"{self.name}.mean": (self.inputs,), f"{self.name}.covariance": (self.inputs,) * 2}

    def input_squares(self, parameter: Parameters) -> Tensor:
        """The mean square of each channel of the whole norm's output."""
        mean, covariance = map(parameter, self.statistics())
        return covariance.diagonal() + mean.square()

    def _narrow_norm(self, mean: Tensor, covariance: Tensor) -> Callable[[Tensor], Tensor]:
        """That map, for a vector of all channels or the columns of a matrix."""
        kept, squares = self.inputs, covariance.diagonal() + mean.square()
        common = covariance[:kept, :kept].sum() + mean[:kept].sum().square()
        centred = (squares[:kept].sum() - common / kept).clamp(min=torch.finfo(torch.float32).tiny)
        scale = (squares.mean() * kept / centred).sqrt()
        return lambda whole: (whole[:kept] - whole[:kept].mean(0)) * scale

    def _solved(self, weight: Tensor, mean: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        covariance = _precise(matrix)
        narrow = self._narrow_norm(mean, covariance)
        # A reader of one token may see a constant, such as the class token in the first block.
        variance = covariance.diagonal().mean().clamp(min=_RIDGE)
        cross = narrow(covariance.diagonal_scatter(covariance.diagonal() + _RIDGE * variance))
        # Centred channels never vary all together. The constant fills that null direction.
        regression = torch.linalg.solve(narrow(cross.T) + variance / self.inputs, cross)
        return weight @ regression.T, narrow(mean)

    def _narrowed(self, mean: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        mean, covariance = _precise(mean), _precise(matrix)
        narrow = self._narrow_norm(mean, covariance)
        return narrow(mean), narrow(narrow(covariance).T)
