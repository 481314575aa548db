"""Orders a branch's units by greedy forward selection, so that each prefix is a good subset.

The next unit is the one that, with those before it, best predicts the branch's whole output. That
is a Cholesky factorisation with pivoting.
"""

from __future__ import annotations

import torch
from torch import Tensor

# Channels are picked one by one from a short list, and then taken out of the rest all at once.
_SHORT_LIST, _AT_ONCE = 256, 64


def selection_order(covariance: Tensor, weight: Tensor, unit: int) -> Tensor:
    """For a layer of this weight, whose inputs come in units of `unit` and have this covariance."""
    covariance = covariance.float()
    cross = covariance @ weight.float().T
    left, chosen = torch.arange(len(covariance), device=weight.device), []
    while len(left):
        picked = (
            _next_channels(covariance, cross) if unit == 1 else _next_head(covariance, cross, unit)
        )
        rest = torch.ones_like(left).index_fill_(0, picked, 0).nonzero()[:, 0]
        rows = covariance[picked]
        regression = torch.linalg.solve(rows[:, picked], rows[:, rest]).T
        covariance = (
            covariance[rest].index_select(1, rest).addmm_(regression, rows[:, rest], alpha=-1)
        )
        cross = cross[rest].addmm_(regression, cross[picked], alpha=-1)
        chosen.append(left[picked])
        left = left[rest]
    return torch.cat(chosen)[::unit] // unit


def _next_head(covariance: Tensor, cross: Tensor, unit: int) -> Tensor:
    heads = torch.arange(len(cross), device=cross.device).view(-1, unit)
    own = covariance[heads[:, :, None], heads[:, None]]
    return heads[(torch.linalg.solve(own, cross[heads]) * cross[heads]).sum((1, 2)).argmax()]


def _next_channels(covariance: Tensor, cross: Tensor) -> Tensor:
    gains = cross.square().sum(1) / covariance.diagonal()
    listed = gains.argsort(descending=True, stable=True)[:_SHORT_LIST]
    covariance, cross = covariance[listed][:, listed], cross[listed]
    picked: list[int] = []
    for _ in range(min(_AT_ONCE, len(listed))):
        gains = cross.square().sum(1) / covariance.diagonal()
        gains[picked] = -torch.inf
        picked.append(best := int(gains.argmax()))
        regression = covariance[best] / covariance[best, best]
        cross.addr_(regression, cross[best].clone(), alpha=-1)
        covariance.addr_(regression, covariance[best].clone(), alpha=-1)
    return listed[picked]
