"""Lines up a model that has fewer tokens with the original, so that it can learn token by token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.ops.pytorch import PYTORCH
from s4ext.steps.head import AttentionPool
from s4ext.steps.merge import Merge
from s4ext.steps.step import Step, Weights
from s4ext.steps.stream import Stream


def resized(maps: Tensor, side: int) -> Tensor:
    """[images, channels, side, side], from square maps of any side."""
    if maps.shape[-1] == side:
        return maps
    return F.interpolate(maps, (side, side), mode="bicubic", antialias=True)


def outputs_and_tokens(steps: Sequence[Step], weights: Weights, x: Any) -> tuple[Tensor, Tensor]:
    """The tokens are those that the head gets, with a merged one repeated for each of its parts."""
    places = None
    for step in steps[:-1]:
        if isinstance(step, Merge):
            own = step.matching(x).places
            places = own if places is None else own.gather(1, places)
        elif isinstance(step, AttentionPool):
            places = None
        x = step.run(PYTORCH, weights, x)
    outputs, tokens = steps[-1].run(PYTORCH, weights, x), Stream.of(x).tokens
    return outputs, tokens if places is None else tokens.take_along_dim(places[..., None], 1)


def on_grid(tokens: Tensor, count: int, prefix: int) -> Tensor:
    """[images, count, width]: the `prefix` learned tokens, and the patches on a coarser grid."""
    if tokens.shape[1] == count:
        return tokens
    source, target = (math.isqrt(each - prefix) for each in (tokens.shape[1], count))
    patches = resized(tokens[:, prefix:].mT.unflatten(2, (source, source)), target)
    return torch.cat([tokens[:, :prefix], patches.flatten(2).mT], 1)
