"""Orders each block's heads and MLP channels so that a leading slice keeps those that matter.

Importance is measured by running the model. Norms of the weights are no guide: on ViT-B they pick
heads worse than chance does.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from s4ext.supernet import Model

Scores = dict[str, Tensor]
"""For each branch, such as "blocks.0.attn", a number for each of its heads or channels."""

_LAYERS = {"attn": ("qkv", "proj"), "mlp": ("fc1", "fc2")}
_DISCS, _SMALLEST_RADIUS, _GREY_SHARE = 400, 0.02, 0.6


def ordered(tensors: dict[str, Tensor], scores: Scores) -> dict[str, Tensor]:
    """The same function, with each branch's units by falling score."""
    result = dict(tensors)
    for branch, score in scores.items():
        order = score.argsort(descending=True, stable=True)
        first, last = _layers(branch)
        for name, dim in ((f"{first}.weight", 0), (f"{first}.bias", 0), (f"{last}.weight", 1)):
            units = tensors[name].unflatten(dim, (len(order), -1))
            result[name] = units.index_select(dim, order).flatten(dim, dim + 1)
    return result


def measure(model: Model, images: Tensor) -> Scores:
    """How far the model's output moves, to first order, when a unit is removed.

    Each image gives the gradient of one random direction of the output, so no labels are needed.
    """
    scores = {branch: torch.zeros(count) for branch, count in _branches(model)}
    weights = [model.get_parameter(f"{_layers(branch)[1]}.weight") for branch in scores]
    generator = torch.Generator().manual_seed(0)
    for image in images.split(1):
        output = model(image)
        direction = torch.randn(output.shape, generator=generator)
        gradients = torch.autograd.grad(output, weights, direction)
        for score, weight, gradient in zip(scores.values(), weights, gradients, strict=True):
            score += (weight.detach() * gradient).sum(0).view(len(score), -1).sum(1).abs()
    return scores


def synthetic_images(count: int, channels: int, side: int) -> Tensor:
    """uint8 pictures of overlapping discs, which have edges at every scale, as photographs do."""
    generator = torch.Generator().manual_seed(0)
    places = (torch.arange(side) + 0.5) / side
    images = torch.zeros(count, channels, side, side, dtype=torch.uint8)
    for disc in range(_DISCS):
        radius = _SMALLEST_RADIUS * (_DISCS / (disc + 0.5)) ** 0.5
        row, column, grey = torch.rand(3, count, 1, 1, 1, generator=generator)
        colour = torch.rand(count, channels, 1, 1, generator=generator).lerp(grey, _GREY_SHARE)
        inside = (places[:, None] - row) ** 2 + (places - column) ** 2 < radius**2
        images = torch.where(inside, (255 * colour).byte(), images)
    return images


def _branches(model: Model) -> Iterator[tuple[str, int]]:
    for block, heads in enumerate(model.subnet.num_heads or ()):
        yield f"blocks.{block}.attn", heads
        yield f"blocks.{block}.mlp", len(model.get_parameter(f"blocks.{block}.mlp.fc1.bias"))


def _layers(branch: str) -> list[str]:
    return [f"{branch}.{layer}" for layer in _LAYERS[branch.rpartition(".")[2]]]
