"""Lets an optimiser step on a linear layer as if its inputs were centred and white.

A few directions hold most of an input's variance. A plain step that is small enough for those does
nothing in the rest, where a refitted layer has most to learn.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

# A share of the mean variance.
_DAMPING = 0.1


class WhitenedLayer:
    """The optimiser owns `change`. Entries of size 1 there move the outputs by about `spread`."""

    def __init__(
        self, layer: nn.Module, mean: Tensor, covariance: Tensor, spread: float, dtype: torch.dtype
    ) -> None:
        self._weight, self._bias = layer.get_parameter("weight"), layer.get_parameter("bias")
        identity = torch.eye(len(mean)).to(covariance)
        damped = covariance + _DAMPING * covariance.diagonal().mean().clamp(min=1e-3) * identity
        whiten = torch.linalg.solve_triangular(torch.linalg.cholesky(damped), identity, upper=False)
        self._scale = spread / (len(mean) + 1) ** 0.5
        self._whiten, self._mean = (self._scale * whiten).to(dtype), mean.float()
        self.change = self._weight.new_zeros(len(self._weight), len(mean) + 1)

    def take_gradient(self) -> None:
        weight, bias = self._weight.grad, self._bias.grad
        assert weight is not None and bias is not None
        centred = weight.addr_(bias, self._mean, alpha=-1).to(self._whiten.dtype)
        self.change.grad = torch.cat([centred @ self._whiten.T, self._scale * bias[:, None]], 1)

    def apply_change(self) -> None:
        change = (self.change[:, :-1].to(self._whiten.dtype) @ self._whiten).float()
        self._weight.add_(change)
        self._bias.add_(self._scale * self.change[:, -1] - change @ self._mean)
        self.change.zero_()
