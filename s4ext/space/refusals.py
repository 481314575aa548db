"""Explains why a space and a budget do not go together, and what would."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from s4ext.errors import S4Error
from s4ext.space.budget import RULES, Budget, limits_of
from s4ext.space.sizes import count
from s4ext.space.subnet import Subnet
from s4ext.space.values import exact

if TYPE_CHECKING:
    from s4ext.space.search_space import Direction, SearchSpace

# Enough for a space many times too large, and few enough for a prompt refusal.
_MAX_SHIFTS_TRIED = 1500


def nothing_fits(space: SearchSpace, budget: Budget) -> str:
    smallest, largest = (_sizes(space, s, budget) for s in (space.smallest, space.largest))
    return (
        f"no subnet of this space meets {budget}: the smallest has {smallest}, "
        f"and the largest has {largest}"
    )


def not_legal(space: SearchSpace, budget: Budget) -> str:
    too_large = is_over(space, budget)
    cause = f"its {budget.rule} subnet is too large" if too_large else "no subnet meets the limits"
    sizes = "; ".join(f"{rule} {_sizes(space, getattr(space, rule), budget)}" for rule in RULES)
    nearest = nearest_legal(space, budget)
    if nearest is None:
        fix = "No shift nearby is legal: change the budget or the choices"
    else:
        moved = (f"{k}={list(v)}" for k, v in nearest.choices.items() if v != space.choices[k])
        fix = f"The nearest legal shift has {', '.join(moved)}"
    return f"this space is not legal under {budget}: {cause}. Its sizes: {sizes}. {fix}"


def _sizes(space: SearchSpace, subnet: Subnet, budget: Budget) -> str:
    text = f"{count(space.family, subnet, 'params'):,} parameters"
    if budget.macs is not None:
        text += f" and {count(space.family, subnet, 'macs'):,} multiply-adds"
    return text


def is_over(space: SearchSpace, budget: Budget) -> bool:
    _, params, macs = limits_of(budget)
    subnet = getattr(space, budget.rule)
    return bool(
        count(space.family, subnet, "params") > params or count(space.family, subnet, "macs") > macs
    )


def _is_under(space: SearchSpace, budget: Budget) -> bool:
    return bool(count(space.family, space.largest, "params") < limits_of(budget)[0])


def nearest_legal(space: SearchSpace, budget: Budget) -> SearchSpace | None:
    """The legal space that takes the fewest steps to reach."""
    signs = (-1,) if is_over(space, budget) else (1,) if _is_under(space, budget) else (-1, 1)
    for direction in islice(_shifts(space, signs), _MAX_SHIFTS_TRIED):
        try:
            moved = space.shifted(direction)
        except S4Error:
            continue
        # Two single subnets rule out most shifts, without building a table.
        if not (is_over(moved, budget) or _is_under(moved, budget)) and moved.is_legal(budget):
            return moved
    return None


def _shifts(space: SearchSpace, signs: tuple[int, ...]) -> Iterator[Direction]:
    """Shifts that keep the choices positive, by growing number of steps."""
    lowest = [exact(own[0]) for own in space.choices.values()]
    steps = [exact(step) for step in space.steps.values()]
    ring = [(0,) * len(steps)]
    while ring:
        ring = list(
            dict.fromkeys(
                (*shift[:k], move + sign, *shift[k + 1 :])
                for shift in ring
                for k, move in enumerate(shift)
                for sign in signs
                if steps[k] and move * sign >= 0 and lowest[k] + (move + sign) * steps[k] > 0
            )
        )
        yield from ring
