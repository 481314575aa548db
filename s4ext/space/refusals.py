"""Explains why a space and a budget do not go together, and what would."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from s4ext.errors import NotTimedError
from s4ext.space.budget import RULES, Budget
from s4ext.space.choices import Choices, Direction, SpaceT, as_lists, stepped
from s4ext.space.costs import LATENCY
from s4ext.space.moves import shifted
from s4ext.times import time_text

# Enough for a space many times too large, and few enough for a prompt refusal.
_MAX_SHIFTS_TRIED = 1500

_WORDS = {"params": "parameters", "macs": "multiply-adds"}


def nothing_fits(space: Choices, budget: Budget) -> str:
    smallest, largest = (sizes_text(space, rule, budget) for rule in ("smallest", "largest"))
    return (
        f"no subnet of this space meets {budget}: the smallest has {smallest}, "
        f"and the largest has {largest}"
    )


def not_legal(space: Choices, budget: Budget) -> str:
    too_large = space._misses(budget, budget.rule)[0]
    cause = f"its {budget.rule} subnet is too large" if too_large else "no subnet meets the limits"
    sizes = "; ".join(f"{rule} {sizes_text(space, rule, budget)}" for rule in RULES)
    nearest = nearest_legal(space, budget)
    if nearest is None:
        fix = "No shift nearby is legal: change the budget or the choices"
    else:
        moved = (f"{k}={as_lists(v)}" for k, v in nearest.choices.items() if v != space.choices[k])
        fix = f"The nearest legal shift has {', '.join(moved)}"
    return f"this space is not legal under {budget}: {cause}. Its sizes: {sizes}. {fix}"


def sizes_text(space: Choices, rule: str, budget: Budget) -> str:
    names = dict.fromkeys([space.family.costs[0], *budget.limits])
    sizes = {name: budget.count(space.family, getattr(space, rule), name) for name in names}
    return " and ".join(
        f"a latency of {time_text(int(size))}"
        if name == LATENCY and budget.latency_table
        else f"{size:,} {_WORDS.get(name, name)}"
        for name, size in sizes.items()
    )


def nearest_legal(space: SpaceT, budget: Budget) -> SpaceT | None:
    """The legal space that takes the fewest steps to reach. A dimension's blocks move together."""
    is_over, is_under = space._misses(budget, budget.rule)[0], space._misses(budget, "largest")[1]
    signs = (-1,) if is_over else (1,) if is_under else (-1, 1)
    for direction in islice(_shifts(space, signs), _MAX_SHIFTS_TRIED):
        moved = shifted(space, direction)
        # A single subnet rules out most shifts, without building a table.
        with suppress(NotTimedError):
            if moved and not moved._misses(budget, "largest")[1] and moved.is_legal(budget):
                return moved
    return None


def _shifts(space: Choices, signs: tuple[int, ...]) -> Iterator[Direction]:
    """By growing number of steps. An axis stops at the end of its dimension's range."""
    axes = [(k.partition(".")[0], own, space.steps[k]) for k, own in space.axes.items()]
    declared = space.family.declared

    def further(shift: Direction, dimension: str, sign: int) -> Iterator[int]:
        sign = -sign if declared[dimension].shrinks else sign
        for move, (name, own, step) in zip(shift, axes, strict=True):
            goes_on = name == dimension and step and move * sign >= 0
            last = stepped(own[0 if sign < 0 else -1], move + sign, step)
            yield move + sign if goes_on and declared[name].allows(last) else move

    ring = [(0,) * len(axes)]
    while ring:
        steps = ((s, tuple(further(s, k, sign))) for s in ring for k in declared for sign in signs)
        ring = list(dict.fromkeys(new for old, new in steps if new != old))
        yield from ring
