"""Runs a plan on one batch of images."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import Tensor

from s4ext.evaluation.plan import Plan
from s4ext.evaluation.weights import PreparedWeights
from s4ext.families.step import Branch, SideOutputs, Step


def walk(
    plan: Plan, images: Tensor, weights_for: Callable[[Step], PreparedWeights]
) -> Iterator[Tensor]:
    """Yields the logits of each of the plan's leaves, in order."""
    slots = {0: images}
    del images

    def run_side(side: Step) -> Tensor:
        weights = weights_for(side)
        return side.run(weights.ops, weights, slots[0])

    sides = SideOutputs(plan.sides, run_side)
    for step, sizes, first_token_only, source, frees_input, outputs in plan.calls:
        x = sides.with_input(step, slots.pop(source) if frees_input else slots[source])
        weights = weights_for(step)
        if isinstance(step, Branch):
            results = step.run_siblings(
                weights.ops, weights, x, sizes, first_token_only=first_token_only
            )
        else:
            results = [step.run(weights.ops, weights, x)]
        if outputs:
            slots.update(zip(outputs, results, strict=True))
        else:
            yield results[0]
        del x, results
