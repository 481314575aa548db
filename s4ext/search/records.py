"""Spaces and directions as results hold them in JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from s4ext.space import Budget, Direction, Layout, SearchSpace, Subnet


def counted(budget: Budget, family: Layout[Any], subnets: Sequence[Subnet]) -> dict[str, list[int]]:
    """The costs that results give."""
    names = dict.fromkeys(["params", "macs", *budget.limits])
    return {name: budget.count(family, subnets, name).tolist() for name in names}


def listed_choices(space: SearchSpace) -> dict[str, list[Any]]:
    fields = space.to_dict()
    return {name: fields[name] for name in space.dimensions}


def named(space: SearchSpace, direction: Direction | None) -> dict[str, int] | None:
    return None if direction is None else dict(zip(space.axes, direction, strict=True))


def listed_reasons(space: SearchSpace, reasons: Mapping[Direction, str]) -> list[dict[str, Any]]:
    return [{"direction": named(space, move), "reason": why} for move, why in reasons.items()]
