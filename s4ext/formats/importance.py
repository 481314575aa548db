"""Orders each block's heads and MLP channels so that a leading slice keeps those that matter."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from s4ext.supernet import Model

Scores = dict[str, Tensor]
"""For each branch, such as "blocks.0.attn", a number for each of its heads or channels."""

_LAYERS = {"attn": ("qkv", "proj"), "mlp": ("fc1", "fc2")}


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


def from_weights(tensors: dict[str, Tensor], depth: int, heads: int) -> Scores:
    """The gain of each unit's path, from the norm before its branch to the branch's output."""
    scores = {}
    for block in (f"blocks.{index}" for index in range(depth)):
        qkv = tensors[f"{block}.attn.qkv.weight"] * tensors[f"{block}.norm1.weight"]
        values = qkv.unflatten(0, (heads, 3, -1))[:, 2]
        outputs = tensors[f"{block}.attn.proj.weight"].T.unflatten(0, (heads, -1))
        scores[f"{block}.attn"] = ((values @ values.mT) * (outputs @ outputs.mT)).sum((1, 2))
        inputs = tensors[f"{block}.mlp.fc1.weight"] * tensors[f"{block}.norm2.weight"]
        scores[f"{block}.mlp"] = inputs.norm(dim=1) * tensors[f"{block}.mlp.fc2.weight"].norm(dim=0)
    return scores


def from_images(model: Model, images: Tensor) -> Scores:
    """How far the model's output moves, to first order and squared, when a unit is removed.

    Each image gives the gradient of one random direction of the output, so no labels are needed.
    """
    units = dict(_branches(model))
    weights = [model.get_parameter(f"{_layers(branch)[1]}.weight") for branch in units]
    scores = {branch: torch.zeros(count) for branch, count in units.items()}
    generator = torch.Generator().manual_seed(0)
    for image in images.split(1):
        output = model(image)
        direction = torch.randn(output.shape, generator=generator)
        gradients = torch.autograd.grad(output, weights, direction)
        for score, weight, gradient in zip(scores.values(), weights, gradients, strict=True):
            score += (weight.detach() * gradient).sum(0).view(len(score), -1).sum(1).square()
    return scores


def _branches(model: Model) -> Iterator[tuple[str, int]]:
    for block, heads in enumerate(model.subnet.num_heads or ()):
        yield f"blocks.{block}.attn", heads
        yield f"blocks.{block}.mlp", len(model.get_parameter(f"blocks.{block}.mlp.fc1.bias"))


def _layers(branch: str) -> list[str]:
    return [f"{branch}.{layer}" for layer in _LAYERS[branch.rpartition(".")[2]]]
