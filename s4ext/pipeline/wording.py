"""Puts budgets, choices, moves and stages into words."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from s4ext.config.digits import SCALES, percent
from s4ext.pipeline.files import MODEL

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
    "zero_gradient": "the score does not change along any dimension",
    "no_ascent": "no allowed move improves the score",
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


def baseline_text(figures: Mapping[str, Any], class_names: Sequence[str]) -> str:
    counts = figures["images_by_class"]
    name, images = _visible(class_names[counts.index(max(counts))]), sum(counts)
    return (
        f"Always guessing the commonest class, {name}, scores "
        f"{percent(figures['baseline'], images)}, or "
        f"{percent(figures['balanced_baseline'], images)} balanced."
    )


def class_rows(
    figures: Mapping[str, Any], class_names: Sequence[str]
) -> list[tuple[str, int, float]]:
    """The name, images and accuracy of each class that has images, the least accurate first."""
    names = map(_visible, class_names)
    rows = zip(names, figures["images_by_class"], figures["accuracy_by_class"], strict=True)
    return sorted((row for row in rows if row[1]), key=lambda row: (row[2], -row[1]))


def _visible(name: str) -> str:
    """A terminal would obey a control character, and a page would hide it."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], name)


def weights_text(best: Mapping[str, Any], metric: str) -> str:
    """Which weights the final model has, and why."""
    scale, validation = SCALES[metric], best["validation"]
    images = sum(validation["inherited"]["images_by_class"])
    scores = {name: scale.text(own["score"], images) for name, own in validation.items()}
    chosen, other = sorted(validation, key=lambda name: name != best["weights"])
    is_lower = validation[chosen]["score"] < validation[other]["score"]
    return (
        f"The final model has the {chosen} weights: their validation {scale.name} is "
        f"{scores[chosen]}, against {scores[other]} for the {other} ones"
        f"{', which only guess' if is_lower else ''}."
    )


def network_name(weights: str) -> str:
    """From the network's file in a run's folder."""
    return "the final model" if weights == MODEL else f"supernet {weights.split('/')[1]}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"
