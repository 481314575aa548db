"""Spaces and directions as results hold them in JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from s4ext.space import SearchSpace
from s4ext.space.search_space import Direction


def listed_choices(space: SearchSpace) -> dict[str, list[Any]]:
    return {name: list(choices) for name, choices in space.choices.items()}


def named(space: SearchSpace, direction: Direction | None) -> dict[str, int] | None:
    return None if direction is None else dict(zip(space.dimensions, direction, strict=True))


def listed_reasons(space: SearchSpace, reasons: Mapping[Direction, str]) -> list[dict[str, Any]]:
    return [{"direction": named(space, move), "reason": why} for move, why in reasons.items()]
