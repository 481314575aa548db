"""The tables that close a run, drawn from its result.json alone."""

from pathlib import Path
from typing import Any

from rich.table import Table

from s4ext.cli.output import by_class_sections, print_sections, table
from s4ext.config.digits import SCALES, percent_and_error
from s4ext.pipeline.wording import (
    ACCURACIES,
    STAGE_NAMES,
    budget_text,
    counted,
    decision_text,
    ruled_out_lines,
    values_text,
    weights_text,
)
from s4ext.report import REPORT


def print_summary(result: dict[str, Any], folder: Path) -> None:
    ending: list[Table | str]
    if result["best"]:
        loading = f"The run is in {folder}. In Python: model = s4ext.load_model({str(folder)!r})"
        ending = [_winner(result), *_classes_and_weights(result), loading]
    else:
        ending = [
            f"No subnet of the last space fits the budget of {budget_text(result['budget'])}, so "
            "there is no final model. S3 moves without regard to the budget: explore.method "
            "s3-backtrack steps back from such a space, and s4 stays within.",
            f"The run is in {folder}.",
        ]
    ending.append(f"The report is {folder / REPORT}")
    print_sections(_path(result), *_remarks(result), _timings(result["timings"]), *ending)


def _path(result: dict[str, Any]) -> Table:
    title, scale = f"Exploration by {result['method']}", SCALES[result.get("metric", "accuracy")]
    if result["iterations"]:
        title += f" ({scale.gain} a step, ± one standard error)"
    made = table(title, "Space", *result["space"])

    def add_space(label: str, space: dict[str, list[float]], fits: bool) -> None:
        made.add_row(label, *map(values_text, space.values()), style="bold")
        if not fits:
            made.add_row("  budget", "no subnet fits")

    for number, iteration in enumerate(result["iterations"], 1):
        errors = iteration["standard_error"]
        gains = [
            f"{scale.gain_text(gain, errors[name])} ±{scale.error_text(errors[name])}"
            for name, gain in iteration["gradient"].items()
        ]
        add_space(str(number), iteration["space"], iteration["share_within"] > 0)
        made.add_row("  gain", *gains)
        if moves := iteration["direction"]:
            made.add_row("  move", *(("", "up", "down")[step] for step in moves.values()))
    if result["backtracks"] or not result["fits"]:
        add_space("Last", result["reached"], fits=False)
    if result["fits"]:
        add_space("Searched", result["space"], fits=True)
    return made


def _remarks(result: dict[str, Any]) -> list[str]:
    lines = []
    for number, iteration in enumerate(result["iterations"], 1):
        lines += [f"Space {number}: {line}" for line in ruled_out_lines(iteration)]
        if iteration["direction"] is None:
            lines.append(decision_text(iteration).capitalize())
    if result["method"] == "s3-backtrack":
        steps = counted(result["backtracks"], "step")
        lines.append(f"Backtracked {steps}, to the latest space in which something fits")
    return ["\n".join(lines)] if lines else []


def _timings(timings: dict[str, dict[str, float]]) -> Table:
    made = table("Time", "Stage", "Seconds", "Share", numeric=("Seconds", "Share"))
    for stage, timing in timings.items():
        made.add_row(STAGE_NAMES[stage], f"{timing['seconds']:,.1f}", f"{timing['share']:.0%}")
    total = sum(timing["seconds"] for timing in timings.values())
    made.add_row("Total", f"{total:,.1f}", "", style="bold")
    return made


def _winner(result: dict[str, Any]) -> Table:
    best, made = result["best"], table("Best subnet")
    for name, values in best["subnet"].items():
        made.add_row(name, values_text(values))
    made.add_row("Size", f"{best['params']:,} parameters, {best['macs']:,} multiply-adds")
    made.add_row("Budget", budget_text(result["budget"]))
    made.add_row("Back end", f"{result['backend']}, {result['dtype']}")
    for key, (label, remark) in ACCURACIES.items():
        images = result["images"]["val" if key == "inherited_accuracy" else "test"]
        shown = percent_and_error(best[key], best["standard_error"][key], images)
        made.add_row(label, f"{shown} ({remark})")
        if key == "test_accuracy" and (test := best.get("test")):
            balanced = test["balanced_accuracy"], test["balanced_standard_error"]
            shown = percent_and_error(*balanced, images)
            made.add_row("Balanced accuracy", f"{shown} (the same, with all classes equal)")
    return made


def _classes_and_weights(result: dict[str, Any]) -> list[Table | str]:
    """Results from before s4ext recorded these have neither."""
    if "test" not in (best := result["best"]):
        return []
    classes = by_class_sections("Test accuracy by class", best["test"], result["class_names"])
    return [*classes, weights_text(best, result["metric"])]
