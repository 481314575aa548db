"""Single steps as modules that can be exported, with inputs of the shapes that they get."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from s4ext.families import Family
from s4ext.ops.pytorch import PYTORCH
from s4ext.preprocessing import Preprocessing
from s4ext.space import Subnet
from s4ext.steps.head import Head
from s4ext.steps.step import Branch, Step
from s4ext.steps.stream import Stream
from s4ext.supernet.network import LiveWeights


class Piece(nn.Module):
    """Maps its `inputs` to a tuple of tensors. This one does next to nothing, to time a call."""

    reads_pixels = False
    """An int8 export leaves the layer that reads them in float32."""

    def __init__(self, inputs: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.inputs = tuple(inputs) or (torch.zeros(1),)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (-inputs[0],)


class Entrance(Piece):
    """What an export does before its first step: it normalises, and runs any front end."""

    reads_pixels = True

    def __init__(self, family: Family, largest: Subnet, batch: int) -> None:
        super().__init__([sample_images(family, batch)])
        halves = (0.5,) * family.in_chans
        self.preprocessing = Preprocessing(family.image_size, halves, halves)
        self.front_end = family.front_end(largest)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        x = self.preprocessing.normalised(inputs[0].float())
        return (x if self.front_end is None else self.front_end(x),)

    def blank_output(self) -> Tensor:
        (images,) = self.inputs
        shape = images.shape[1:] if self.front_end is None else self.front_end.shape
        return torch.empty(len(images), *shape, device="meta")


class _FlatWeights(LiveWeights):
    def tensor(self, name: str) -> Tensor:
        return getattr(self._module, name.replace(".", "_"))


class StepPiece(Piece):
    """With fresh weights. `x` and `first`, which its sides read, give only shapes."""

    def __init__(self, step: Step, x: Tensor | Stream, first: Tensor) -> None:
        parts = Stream.of(x).parts
        given = [part for part in parts if part is not None] + [first] * bool(step.sides())
        # Positive, since some are the sizes of tokens.
        super().__init__([1 + torch.rand(part.shape) for part in given])
        self.step, self._is_given = step, [part is not None for part in parts]
        self.reads_pixels = x is first
        for name, shape in (step.shapes() | step.statistics()).items():
            weight = nn.Parameter(step.initial(name, shape), requires_grad=False)
            self.register_parameter(name.replace(".", "_"), weight)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parts = (part for part in self._run(inputs).parts if part is not None)
        return tuple(part for part in parts if not any(part is each for each in inputs[1:]))

    def _run(self, inputs: Sequence[Tensor]) -> Stream:
        left, weights = iter(inputs), _FlatWeights(self)
        tokens, *rest = (next(left) if is_given else None for is_given in self._is_given)
        assert tokens is not None
        x: Any = Stream(tokens, *rest) if any(self._is_given[1:]) else tokens
        if sides := self.step.sides():
            x = x, *(side.run(PYTORCH, weights, inputs[-1]) for side in sides)
        return Stream.of(self.step.run(PYTORCH, weights, x))


def sample_images(family: Family, batch: int) -> Tensor:
    shape = batch, family.in_chans, family.image_size, family.image_size
    return torch.randint(256, shape, dtype=torch.uint8)


def exported_family(family: Family, subnet: Subnet) -> Family:
    family = family.of_model(subnet)
    return replace(family, refit=False) if family.refit else family


def steps_up_to(step: Step, family: Family, subnet: Subnet) -> Sequence[Step]:
    """The exported model's steps that end with its own form of `step`. Empty if it has none.

    A head that the subnet lacks takes the place of its last step.
    """
    steps, exported = family.steps(subnet), exported_family(family, subnet).steps(subnet)
    if isinstance(step, Head) and step not in steps:
        return (*exported[:-1], replace(step, refit=False))
    # Only a supernet's first steps can be missing from a model.
    return exported[: max(steps.index(step) + 1 + len(exported) - len(steps), 0)]


def last_as_piece(steps: Sequence[Step], first: Tensor) -> StepPiece:
    """`first` is the first step's input, on the meta device."""
    x: Tensor | Stream = first
    for index, step in enumerate(steps[:-1], 2):
        # A branch keeps the shape, though the last may hand something more to the step after it.
        if index == len(steps) or not isinstance(step, Branch):
            with torch.device("meta"):
                piece = StepPiece(step, x, first)
            x = piece._run(piece.inputs)
    return StepPiece(steps[-1], x, first)
