"""Puts budgets, choices, moves and stages into words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from s4ext.run.files import MODEL

MEASURES = {"params": "parameters", "macs": "multiply-adds"}
STAGE_NAMES = {
    "load_data": "Load the data",
    "train_supernets": "Train supernets",
    "explore": "Measure gradients",
    "search": "Search",
    "retrain": "Retrain",
    "test": "Test",
}
ACCURACIES = {
    "test_accuracy": ("Test accuracy", "final model"),
    "inherited_test_accuracy": ("Inherited, test", "supernet's weights"),
    "inherited_accuracy": ("Inherited, validation", "best of many, so it flatters"),
}

_LIMITS = {
    "min_params": "at least {:,} parameters",
    "params": "at most {:,} parameters",
    "macs": "at most {:,} multiply-adds",
}
_STOPS = {
    "no_legal_neighbor": "no neighbouring space is allowed",
    "zero_gradient": "accuracy does not change along any dimension",
    "no_ascent": "no allowed move gains accuracy",
    "revisit": "the best move leads back to an earlier space",
    "below_threshold": "no dimension's slope passes the threshold",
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


def ruled_out_lines(iteration: Mapping[str, Any]) -> list[str]:
    reasons = Counter(each["reason"] for each in iteration["ruled_out"])
    return [f"{counted(moves, 'move')} ruled out: {reason}" for reason, moves in reasons.items()]


def scored_on_text(result: Mapping[str, Any]) -> str:
    images = counted(result["images"], f"{result['split']} image")
    return f"Scored on {images}, by {result['backend']} in {result['dtype']}."


def network_name(weights: str) -> str:
    """From the network's file in a run's folder."""
    return "the final model" if weights == MODEL else f"supernet {weights.split('/')[1]}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"
