"""The tables that close a run, drawn from its result.json alone."""

from pathlib import Path
from typing import Any

from rich.table import Table

from s4ext.cli.output import print_sections, table
from s4ext.cli.wording import budget_text, decision_text, values_text

_STAGES = {
    "load_data": "Load the data",
    "train_supernets": "Train supernets",
    "explore": "Measure gradients",
    "search": "Search",
    "retrain": "Retrain",
    "test": "Test",
}
_ACCURACIES = {
    "test_accuracy": ("Test accuracy", "final model"),
    "inherited_test_accuracy": ("Inherited, test", "supernet's weights"),
    "inherited_accuracy": ("Inherited, validation", "best of many, so it flatters"),
}


def print_summary(result: dict[str, Any], folder: Path) -> None:
    loading = f"The run is in {folder}. In Python: model = s4ext.load_model({str(folder)!r})"
    print_sections(_path(result), _timings(result["timings"]), _winner(result), loading)


def _path(result: dict[str, Any]) -> Table:
    title = "Exploration (gain: accuracy points a step, ± one standard error)"
    made = table(title, "Space", *result["space"])
    for number, iteration in enumerate(result["iterations"], 1):
        errors = iteration["standard_error"]
        gains = [
            f"{100 * gain:+.2f} ±{100 * errors[name]:.2f}"
            for name, gain in iteration["gradient"].items()
        ]
        moves = iteration["direction"] or {}
        made.add_row(str(number), *map(values_text, iteration["space"].values()), style="bold")
        made.add_row("  gain", *gains)
        if moves:
            made.add_row("  move", *(("", "up", "down")[step] for step in moves.values()))
        else:
            made.caption, made.caption_justify = decision_text(iteration).capitalize(), "left"
    made.add_row("Searched", *map(values_text, result["space"].values()), style="bold")
    return made


def _timings(timings: dict[str, dict[str, float]]) -> Table:
    made = table("Time", "Stage", "Seconds", "Share", numeric=("Seconds", "Share"))
    for stage, timing in timings.items():
        made.add_row(_STAGES[stage], f"{timing['seconds']:,.1f}", f"{timing['share']:.0%}")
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
    for key, (label, remark) in _ACCURACIES.items():
        made.add_row(label, f"{best[key]:.2%} ±{100 * best['standard_error'][key]:.2f} ({remark})")
    return made
