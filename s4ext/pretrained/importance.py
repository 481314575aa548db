"""Orders each block's heads and MLP channels so that a leading slice loses as little as it can.

Importance is measured by running the model. Norms of the weights are no guide: on ViT-B they pick
heads worse than the stored order does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from s4ext.ops.operands import Layer
from s4ext.ops.pytorch import PyTorchOperators
from s4ext.supernet import Model
from s4ext.supernet.network import LiveWeights

_DISCS, _SMALLEST_RADIUS, _GREY_SHARE = 400, 0.02, 0.6


class _Recorder(PyTorchOperators):
    """Keeps what each branch's last layer reads, and the branch's output."""

    def __init__(self) -> None:
        self.inner: list[Tensor] = []
        self.outputs: list[Tensor] = []

    def _outputs(
        self, x: Tensor, inner: Tensor, sizes: Sequence[int], layer: Layer, add_input: bool
    ) -> list[Tensor]:
        outputs = super()._outputs(x, inner, sizes, layer, add_input)
        self.inner.append(inner.detach())
        self.outputs += outputs
        return outputs


class _Channels:
    """An MLP's hidden layer. A token counts by how much the model's output depends on it."""

    def __init__(self, first: str, last: str, tensors: dict[str, Tensor]) -> None:
        self._first, self._last, self._weight = first, last, tensors[f"{last}.weight"]
        self._sums = torch.zeros(3, self._weight.shape[1], dtype=torch.float64)

    def add(self, inner: Tensor, gradient: Tensor) -> None:
        powers = torch.stack([torch.ones_like(inner), inner, inner.square()])
        self._sums += gradient.square().sum(1) @ powers

    def reorder(self, tensors: dict[str, Tensor]) -> None:
        order = self._order()
        first, last = self._first, self._last
        for name, dim in ((f"{first}.weight", 0), (f"{first}.bias", 0), (f"{last}.weight", 1)):
            units = tensors[name].unflatten(dim, (len(order), -1))
            tensors[name] = units.index_select(dim, order).flatten(dim, dim + 1)

    @property
    def _moments(self) -> Tensor:
        """Each channel's mean, and its mean square."""
        return (self._sums[1:] / self._sums[0]).nan_to_num().float()

    def _order(self) -> Tensor:
        """Removes, again and again, the channel that adds least to the output's squared error.

        The means of removed channels add up, so this picks channels whose means cancel.
        """
        mean, mean_square = self._moments
        shifts = self._weight * mean
        overlaps, errors = 2 * shifts.T @ shifts, mean_square * self._weight.square().sum(0)
        removed = []
        for _ in range(len(errors)):
            removed.append(int(errors.argmin()))
            errors += overlaps[removed[-1]]
            errors[removed[-1]] = math.inf
        return torch.tensor(removed[::-1])


class _Heads(_Channels):
    """Attention's shares add up to 1, so a head's mean moves exactly from its values into the
    projection's bias. A subnet without the head then keeps its mean."""

    def __init__(self, first: str, last: str, tensors: dict[str, Tensor], head_dim: int) -> None:
        super().__init__(first, last, tensors)
        self._shape = self._weight.shape[1] // head_dim, head_dim
        self._products = torch.zeros(self._shape[0], head_dim + 1, head_dim + 1).double()

    def add(self, inner: Tensor, gradient: Tensor) -> None:
        super().add(inner, gradient)
        slopes = (gradient @ self._weight).unflatten(1, self._shape)
        effects = (slopes * inner.unflatten(1, self._shape)).sum(2, keepdim=True)
        # The mean is known only at the end: keep the products that give the effects about it.
        terms = torch.cat([effects, slopes], 2).transpose(0, 1).double()
        self._products += terms.mT @ terms

    def reorder(self, tensors: dict[str, Tensor]) -> None:
        mean, bias = self._moments[0], tensors[f"{self._first}.bias"].clone()
        bias.view(self._shape[0], 3, -1)[:, 2] -= mean.view(self._shape)
        tensors[f"{self._first}.bias"] = bias
        tensors[f"{self._last}.bias"] = tensors[f"{self._last}.bias"] + self._weight @ mean
        super().reorder(tensors)

    def _order(self) -> Tensor:
        """By how far the model's output moves, to first order, when a head becomes its mean."""
        mean = self._moments[0].view(self._shape).double()
        factors = torch.cat([torch.ones(len(mean), 1), -mean], 1)
        errors = torch.einsum("hi,hij,hj->h", factors, self._products, factors)
        return errors.argsort(descending=True, stable=True)


def ordered(model: Model, images: Tensor) -> dict[str, Tensor]:
    """The blocks of a ViT, computing the same function, in the order that these images suggest.

    Each image gives the gradient of one random direction of the output, so no labels are needed.
    """
    tensors = {name: v for name, v in model.state_dict().items() if name.startswith("blocks.")}
    head_dim, branches = model.family.to_dict()["head_dim"], list[_Channels]()
    for block in (f"blocks.{index}" for index in range(model.subnet.depth)):
        branches.append(_Heads(f"{block}.attn.qkv", f"{block}.attn.proj", tensors, head_dim))
        branches.append(_Channels(f"{block}.mlp.fc1", f"{block}.mlp.fc2", tensors))
    generator = torch.Generator().manual_seed(0)
    for x in images.split(1):
        recorder = _Recorder()
        for step in model.steps(model.subnet):
            x = step.run(recorder, LiveWeights(model), x)
        direction = torch.randn(x.shape, generator=generator)
        gradients = torch.autograd.grad(x, recorder.outputs, direction)
        for branch, inner, gradient in zip(branches, recorder.inner, gradients, strict=True):
            branch.add(inner[0], gradient[0])
    for branch in branches:
        branch.reorder(tensors)
    return tensors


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
