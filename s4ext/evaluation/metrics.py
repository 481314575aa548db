"""What is kept of the logits. Results stay on the device until the call ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Metric:
    """`of(logits [subnets, images, classes], labels)` gives [subnets, images, *shape]."""

    of: Callable[[Tensor, Tensor], Tensor]
    dtype: torch.dtype
    summed: bool = False
    shape: tuple[int, ...] = ()

    def zeros(self, subnets: int, images: int, device: torch.device) -> Tensor:
        shape = (subnets,) if self.summed else (subnets, images, *self.shape)
        return torch.zeros(shape, dtype=self.dtype, device=device)

    def add(self, results: Tensor, images: slice, logits: Tensor, labels: Tensor) -> None:
        values = self.of(logits, labels)
        if self.summed:
            results += values.sum(1, dtype=self.dtype)
        else:
            results[:, images] = values


def _label_logits(logits: Tensor, labels: Tensor) -> Tensor:
    # Labels on a GPU are checked when the call ends, and must not fault before that.
    safe = labels.clamp(0, logits.shape[-1] - 1)
    return logits.gather(-1, safe.expand(len(logits), -1)[..., None])


def _is_top_1(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.argmax(-1) == labels


def hits(top_k: int, summed: bool) -> Metric:
    """Whether the label is among the top k. Of equal logits the lowest class ranks first."""

    def is_in_top_k(logits: Tensor, labels: Tensor) -> Tensor:
        own = _label_logits(logits, labels)
        is_lower = torch.arange(logits.shape[-1], device=logits.device) < labels[:, None]
        return torch.where(is_lower, logits >= own, logits > own).sum(-1) < top_k

    dtype = torch.int64 if summed else torch.bool
    return Metric(_is_top_1 if top_k == 1 else is_in_top_k, dtype, summed)


def all_logits(classes: int) -> Metric:
    return Metric(lambda logits, _: logits, torch.float32, shape=(classes,))


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.logsumexp(-1) - _label_logits(logits, labels)[..., 0]


LOSS = Metric(_cross_entropy, torch.float64, summed=True)
LOSSES = Metric(_cross_entropy, torch.float32)
