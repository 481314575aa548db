"""Puts budgets, choices, moves and stages into words."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from s4ext.config.digits import SCALES, percent
from s4ext.pipeline.files import MODEL
from s4ext.times import time_text

_COSTS = {"params": "parameters", "macs": "multiply-adds"}
_STAGES = {
    "load_data": "Load the data",
    "train_supernets": "Train supernets",
    "explore": "Measure gradients",
    "latency": "Measure latency",
}
_RUNTIMES = {"pytorch": "PyTorch", "onnxruntime": "ONNX Runtime"}
_SHRUNK = {
    "searched": "searched one",
    "merging": "one that only merges",
    "fewer weights": "one with only fewer weights",
    "smaller image": "one with only a smaller image",
}
ACCURACIES = {
    "test_accuracy": ("Test accuracy", "final model"),
    "inherited_test_accuracy": ("Inherited, test", "supernet's weights"),
    "inherited_accuracy": ("Inherited, validation", "best of many, so it flatters"),
}
NO_MODEL = (
    "S3 moves without regard to the budget, and it ended in a space where no subnet fits, so there "
    "is no final model. With explore.method s3-backtrack it steps back from such a space, and s4 "
    "stays within the budget."
)


def cost_name(cost: str) -> str:
    return _COSTS.get(cost, cost)


def stage_name(stage: str) -> str:
    return _STAGES.get(stage) or stage.replace("_", " ").capitalize()


def number_text(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:,g}"


def cost_text(cost: str, size: float | str, timed: bool = False) -> str:
    """If it is `timed`, a latency is in microseconds. A family's own has no known unit."""
    if isinstance(size, str):
        return f"{size} of {cost_name(cost)}"
    if timed and cost == "latency":
        return time_text(size)
    return f"{number_text(size)} {cost_name(cost)}"


def target_text(target: Mapping[str, Any]) -> str:
    runtime, threads = _RUNTIMES[target["runtime"]], counted(target["threads"], "thread")
    machine = visible(target["machine"])
    runtime += " (int8)" * (target.get("dtype") == "int8")
    return f"{runtime} at batch {target['batch_size']:,} with {threads}, on {machine}"


def export_flags(latency: Mapping[str, Any] | None) -> list[str]:
    """What `s4ext export` needs to write the model that was timed for this record."""
    return ["--int8"] if latency and latency["target"].get("dtype") == "int8" else []


def latency_text(latency: Mapping[str, Any]) -> str:
    """From the record of `first_within`."""
    predicted, limit = time_text(latency["predicted"]), time_text(latency["limit"])
    target = target_text(latency["target"])
    if latency["measured"] is None:
        return (
            f"Latency: {predicted} predicted, for a limit of {limit}, in {target}. It was not "
            "measured, since that target is not on this machine."
        )
    if whole := latency["whole"]["measured"]:
        limit += f" ({latency['limit'] / whole:.0%} of the whole model's {time_text(whole)})"
    verdict = "within" if latency["met"] else "over"
    missed = f" {counted(len(latency['missed']), 'other subnet')} missed it." * bool(
        latency["missed"]
    )
    return (
        f"Latency: {time_text(latency['measured'])} measured and {predicted} predicted, {verdict} "
        f"the limit of {limit}, in {target}.{missed}"
    )


def budget_text(budget: Mapping[str, Any], timed: bool = False) -> str:
    limits = [
        ("at least " if name.startswith("min_") else "at most ")
        + cost_text(name.removeprefix("min_"), limit, timed)
        for name, limit in budget.items()
        if limit and name != "rule"
    ]
    return ", ".join(sorted(limits, key=lambda text: "at most" in text)) or "no limit"


def values_text(values: float | Sequence[float]) -> str:
    listed = values if isinstance(values, Sequence) else [values]
    return " ".join(f"{value:g}" for value in listed)


def by_block(choices: Sequence[Any]) -> bool:
    """Whether a dimension has a list of choices for each block."""
    return isinstance(choices[0], Sequence)


def choices_text(choices: Sequence[Any], scope: str) -> str:
    if not by_block(choices):
        return values_text(choices)
    return f"{min(map(min, choices)):g} to {max(map(max, choices)):g} by {scope}"


def split_axis(axis: str) -> tuple[str, int | None]:
    """An axis's dimension, and its block unless all blocks share it."""
    name, _, block = axis.partition(".")
    return name, int(block) if block else None


def move_text(direction: Mapping[str, int], scopes: Mapping[str, str]) -> str:
    """`scopes` is by dimension. Where none is recorded, an axis is a block's."""
    moves: dict[tuple[str, str], list[str]] = {}
    for axis, step in direction.items():
        if step:
            name, block = split_axis(axis)
            move = f"{name} {'up' if step > 0 else 'down'}"
            blocks = moves.setdefault((move, scopes.get(name, "block")), [])
            blocks += [] if block is None else [str(block)]
    return ", ".join(
        f"{move} in {scope}{'s' * (len(blocks) > 1)} {' '.join(blocks)}" if blocks else move
        for (move, scope), blocks in moves.items()
    )


def reason_lines(iteration: Mapping[str, Any]) -> list[str]:
    """Why the space moved or stopped. Results of s4ext 0.1 say only what it did."""
    move, stop = iteration["direction"], str(iteration["stop_reason"]).replace("_", " ")
    did = f"Moved {move_text(move, {})}." if move else f"Stopped: {stop}."
    return [iteration.get("reason", did), *ruled_out_lines(iteration)]


def ruled_out_lines(iteration: Mapping[str, Any]) -> list[str]:
    reasons = Counter(each["reason"] for each in iteration["ruled_out"])
    return [f"{counted(moves, 'move')} ruled out: {reason}" for reason, moves in reasons.items()]


def scored_on_text(result: Mapping[str, Any]) -> str:
    images = counted(result["images"], f"{result['split']} image")
    return f"Scored on {images}, by {result['backend']} in {result['dtype']}."


def baseline_text(figures: Mapping[str, Any], class_names: Sequence[str]) -> str:
    counts = figures["images_by_class"]
    name, images = visible(class_names[counts.index(max(counts))]), sum(counts)
    return (
        f"Always guessing the commonest class, {name}, scores "
        f"{percent(figures['baseline'], images)}, or "
        f"{percent(figures['balanced_baseline'], images)} balanced."
    )


def class_rows(
    figures: Mapping[str, Any], class_names: Sequence[str]
) -> list[tuple[str, int, float]]:
    """The name, images and accuracy of each class that has images, the least accurate first."""
    names = map(visible, class_names)
    rows = zip(names, figures["images_by_class"], figures["accuracy_by_class"], strict=True)
    return sorted((row for row in rows if row[1]), key=lambda row: (row[2], -row[1]))


def visible(name: str) -> str:
    """A terminal would obey a control character, a page would hide it, and both need UTF-8."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: repr(found[0])[1:-1], name)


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


def delivered_text(name: str, latency: Mapping[str, Any] | None = None) -> str:
    """Which of a shrink's models the user gets."""
    called = _SHRUNK.get(name, name)
    if latency and latency["missed"]:
        why = "the best on validation images" if latency["met"] else "it came closest, but all"
        return f"The delivered model is the {called}: {why} took too long."
    if name == "searched":
        return "The delivered model is the searched one: no baseline beat it on validation images."
    return f"The delivered model is a baseline, the {called}: it won on validation images."


def network_name(training: Mapping[str, Any]) -> str:
    """Of one entry of a result's "training"."""
    weights = training["weights"]
    return "the final model" if weights == MODEL else f"supernet {weights.split('/')[1]}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"
