"""What is kept of the logits. Results stay on the device until the call ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor


@dataclass(frozen=True)
class Metric:
    """`of(logits [subnets, images, classes], labels)` gives [subnets, images, *shape].

    With a `reference`, which has a row for each image of the call, `of` gets that for the labels.
    """

    of: Callable[[Tensor, Tensor], Tensor]
    dtype: torch.dtype
    summed: bool = False
    shape: tuple[int, ...] = ()
    reference: Tensor | None = None

    @property
    def reads_labels(self) -> bool:
        return self.reference is None and not self.shape

    def zeros(self, subnets: int, images: int, device: torch.device) -> Tensor:
        shape = (subnets,) if self.summed else (subnets, images, *self.shape)
        return torch.zeros(shape, dtype=self.dtype, device=device)

    def add(self, results: Tensor, images: slice, logits: Tensor, targets: Tensor) -> None:
        values = self.of(logits, targets)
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


def _kl_divergence(temperature: float, logits: Tensor, reference: Tensor) -> Tensor:
    original, logits = (reference / temperature).log_softmax(-1), logits.float() / temperature
    return (original.exp() * (original - logits.float().log_softmax(-1))).sum(-1).clamp_min(0)


def _cosine_distance(features: Tensor, reference: Tensor) -> Tensor:
    return (1 - torch.cosine_similarity(features.float(), reference, dim=-1)).clamp_min(0)


def divergence(reference: Tensor, of_features: bool, temperature: float = 1) -> Metric:
    of = _cosine_distance if of_features else partial(_kl_divergence, temperature)
    return Metric(of, torch.float32, reference=reference)
