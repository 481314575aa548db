"""Weighted means and covariances of tokens, in memory that does not grow with their number."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from s4ext.ops.kernels import Kernels
from s4ext.ops.operands import Layer
from s4ext.steps.step import Step
from s4ext.supernet.network import Network

_BAND = 192
# Tokens of one image are much alike, so a few each from many images tell more than all from a few.
SAMPLED_PATCHES = 48
# The class token's share of an image's weight. Where nothing else is read, patches only steady it.
_CLASS_SHARE, _LAST_CLASS_SHARE = 0.15, 0.8


class Moments:
    """Accumulates rows. They are multiplied in `dtype`, and summed in float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._origin: Tensor | None = None

    def add(self, rows: Tensor, weights: Tensor) -> None:
        """Rows of [..., columns], with weights that broadcast to [...]."""
        weights = weights.expand(rows.shape[:-1]).reshape(-1, 1)
        rows, roots = rows.flatten(0, -2), weights.sqrt()
        if self._origin is None:
            # Near the mean, so that rounding is small beside the spread, and nothing cancels.
            self._origin = (weights.T @ rows.float())[0] / weights.sum()
            self._sums = self._origin.new_zeros((len(self._origin) + 1,) * 2)
        scaled = rows.new_empty((len(rows), len(self._sums)), dtype=self._dtype)
        scaled[:, :-1], scaled[:, -1:] = (rows - self._origin).mul_(roots), roots
        _add_lower_gram(self._sums, scaled.T.contiguous())

    def result(self) -> tuple[Tensor, Tensor]:
        """The mean and the covariance, in float64."""
        assert self._origin is not None
        sums = self._sums.double().tril_().div_(float(self._sums[-1, -1]))
        shift, second = sums[-1, :-1], sums[:-1, :-1]
        return self._origin + shift, (second + second.tril(-1).T).addr_(shift, shift, alpha=-1)


def _add_lower_gram(sums: Tensor, columns: Tensor) -> None:
    if not columns.is_cpu:
        sums.addmm_(columns.float(), columns.float().T)
        return
    # PyTorch would round each sum to 16 bits, after which no covariance is positive definite.
    kernels = Kernels()
    layer = Layer(kernels.prepare(columns), None)
    for start in range(0, len(sums), _BAND):
        end = min(start + _BAND, len(sums))
        band = kernels.linear(columns[None, start:end], layer, end, out_fp32=True)
        sums[start:end, :end] += band[0]


@dataclass(frozen=True)
class TokenSample:
    """Some of an image's tokens, and the share of the image that each stands for."""

    places: Tensor
    shares: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x if len(self.places) == x.shape[1] else x[:, self.places]


class TokenSampler:
    """Takes the learned tokens and some random patches, from the output of one of `steps`."""

    def __init__(self, network: Network, steps: tuple[Step, ...], seed: int) -> None:
        self._prefix: int = getattr(network.family, "prefix_tokens", 0)
        self._classes = 2 if getattr(network.family, "pool", None) == "cls_dist" else 1
        self._generator = torch.Generator().manual_seed(seed)
        self._class_shares: list[float] = []
        only_first = False
        for step in reversed(steps):
            self._class_shares.insert(0, _LAST_CLASS_SHARE if only_first else _CLASS_SHARE)
            only_first = step.reads_first_token_only(only_first)

    def __call__(self, index: int, x: Tensor) -> TokenSample:
        order = torch.randperm(x.shape[1] - self._prefix, generator=self._generator)
        patches = order[:SAMPLED_PATCHES].sort().values + self._prefix
        places = torch.cat([torch.arange(self._prefix), patches])
        shares = torch.ones(len(places))
        shares[: self._prefix] = len(patches) / len(order)
        if self._prefix:
            share = self._class_shares[index]
            shares[: self._classes] = share / (1 - share) * len(patches)
        return TokenSample(places.to(x.device), (shares / shares.sum()).to(x.device))


def variance(x: Tensor) -> Tensor:
    """Of each token. The next norm divides by it, so an error counts for that much less."""
    x = x.float()
    return (x - x.mean(-1, keepdim=True)).square_().mean(-1).clamp_(min=1e-12)
