"""Runs a plan on one batch of images, a step at a time in Python."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from s4ext.evaluation.plan import LEAVES_AT_ONCE, Plan
from s4ext.evaluation.weights import PreparedWeights
from s4ext.steps.step import SideOutputs


def walk(plan: Plan, weights: PreparedWeights, images: Tensor) -> Iterator[Tensor]:
    """Yields the logits of the plan's leaves in groups, [leaves, images, classes]."""
    leaves = _leaves(plan, weights, {0: images})
    del images
    while group := list(islice(leaves, LEAVES_AT_ONCE)):
        yield torch.stack(group)


def _leaves(plan: Plan, weights: PreparedWeights, slots: dict[int, Tensor]) -> Iterator[Tensor]:
    sides = SideOutputs(plan.sides, lambda side: side.run(weights.ops, weights, slots[0]))
    calls = zip(plan.calls.tolist(), plan.outputs.tolist(), strict=True)
    for (number, source, frees_input, _), outputs in calls:
        task, x = plan.tasks[number], slots.pop(source) if frees_input else slots[source]
        results = task.run(weights.ops, weights, sides.with_input(task.step, x))
        if task.is_last:
            yield results[0]
        else:
            slots.update(zip(outputs, results, strict=False))
        del x, results
