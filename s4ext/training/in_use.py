"""Which part of each parameter a training step reaches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import Tensor

from s4ext.steps.slices import Shape
from s4ext.steps.step import Step


def slices_in_use(steps: Iterable[Step], parameters: Mapping[str, Tensor]) -> dict[str, Shape]:
    """The leading slice of each parameter outside which these steps give it no gradient."""
    in_use: dict[str, Shape] = {}
    for step in steps:
        shapes = step.shapes()
        for layer in step.refits():
            # A refit also reads the columns that it drops, even for a branch that is skipped.
            if (name := f"{layer.name}.weight") in parameters:
                whole = parameters[name].shape
                shapes = shapes | {name: (*shapes.get(name, whole)[:-1], whole[-1])}
        for name, shape in shapes.items():
            in_use[name] = tuple(map(max, shape, in_use[name])) if name in in_use else shape
    return in_use
