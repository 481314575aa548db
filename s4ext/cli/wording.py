"""Puts budgets, choices and moves into words."""

from collections.abc import Mapping, Sequence
from typing import Any

_LIMITS = {
    "min_params": "at least {:,} parameters",
    "params": "at most {:,} parameters",
    "macs": "at most {:,} multiply-adds",
}
_STOPS = {
    "no_legal_neighbor": "no neighbouring space is within the budget",
    "zero_gradient": "accuracy does not change along any dimension",
    "no_ascent": "no move within the budget gains accuracy",
    "revisit": "the best move leads back to an earlier space",
}


def budget_text(budget: Mapping[str, Any]) -> str:
    limits = [text.format(budget[name]) for name, text in _LIMITS.items() if name in budget]
    return ", ".join(limits) or "no limit"


def values_text(values: float | Sequence[float]) -> str:
    listed = values if isinstance(values, Sequence) else [values]
    return " ".join(f"{value:g}" for value in listed)


def move_text(direction: Mapping[str, int]) -> str:
    moves = [f"{name} {'up' if step > 0 else 'down'}" for name, step in direction.items() if step]
    return ", ".join(moves)


def decision_text(iteration: Mapping[str, Any]) -> str:
    """What followed from one entry of a result's "iterations"."""
    if iteration["direction"] is None:
        return f"stop: {_STOPS.get(iteration['stop_reason'], iteration['stop_reason'])}"
    return move_text(iteration["direction"])
