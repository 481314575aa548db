"""The tables that close a run or a shrink, drawn from its result.json alone."""

import shlex
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rich.table import Table

from s4ext.cli.output import by_class_sections, print_json, print_sections, table
from s4ext.pipeline import wording
from s4ext.report import REPORT, tables, write_report
from s4ext.report.record import Run


def conclude(result: dict[str, Any], folder: Path, as_json: bool) -> None:
    write_report(folder)
    if as_json:
        print_json(result)
    else:
        print_summary(result, folder)


def print_summary(result: dict[str, Any], folder: Path) -> None:
    run = Run.of(folder, result)
    where = [f"The run is in {folder}.", f"The report is {folder / REPORT}"]
    if run.best:
        where[0] += f" In Python: model = s4ext.load_model({str(folder)!r})"
        arguments = shlex.join([str(folder), *wording.export_flags(run.latency)])
        where.append(f"To export the model: s4ext export {arguments}")
    outcome = _shrunk(run) if run.comparison else _found(run) if run.best else [wording.NO_MODEL]
    timed = [wording.latency_text(run.latency)] if run.latency else []
    path: list[Table | str] = [_path(run)] if run.spaces else []
    path += ["\n".join(tables.path_lines(run))] if run.iterations else []
    print_sections(*path, _timings(run), *outcome, *timed, "\n".join(where))


def _rich(shared: tables.Table) -> Table:
    made = table(shared.title, *shared.columns, numeric=tuple(shared.numeric))
    for number, row in enumerate(shared.rows):
        made.add_row(*row, style="bold" if number == shared.chosen else None)
    return made


def _path(run: Run) -> Table:
    spaces = tables.spaces(run)
    gains = f" ({run.scale.gain} a step, ± one standard error)" if run.iterations else ""
    made = table(f"Exploration by {run.method}{gains}", *spaces.columns)
    for row, iteration in zip_longest(spaces.rows, run.iterations):
        made.add_row(*row, style="bold")
        if iteration and (shared := iteration["gradient"].keys() & iteration["space"]):
            cells = (
                tables.gain_text(run, iteration, n) if n in shared else ""
                for n in iteration["space"]
            )
            made.add_row("  gain", *cells)
    return made


def _timings(run: Run) -> Table:
    made = table("Time", "Stage", "Seconds", "Share", numeric=("Seconds", "Share"))
    for stage, own in run.timings.items():
        made.add_row(wording.stage_name(stage), f"{own['seconds']:,.1f}", f"{own['share']:.0%}")
    total = sum(own["seconds"] for own in run.timings.values())
    made.add_row("Total", f"{total:,.1f}", "", style="bold")
    return made


def _found(run: Run) -> list[Table | str]:
    assert run.best
    best, made = run.best, table("Best subnet")
    for name, values in best["subnet"].items():
        made.add_row(name, wording.values_text(values))
    costs = filter(best.__contains__, run.costs)
    sizes = (wording.cost_text(cost, best[cost], run.timed) for cost in costs)
    made.add_row("Size", ", ".join(sizes))
    made.add_row("Budget", run.budget_text)
    made.add_row("Back end", f"{run.backend}, {run.dtype}")
    for _, label, shown, remark in tables.accuracies(run):
        made.add_row(label, f"{shown} ({remark})")
    if "test" not in best:  # s4ext 0.1.0 recorded neither the classes nor the choice of weights.
        return [made]
    classes = by_class_sections("Test accuracy by class", best["test"], run.class_names)
    return [made, *classes, wording.weights_text(best, run.metric)]


def _shrunk(run: Run) -> list[Table | str]:
    assert run.delivered
    steps = [_rich(tables.finish(run))] if run.finish else []
    verdict = [
        f"{wording.visible(run.model)} is shrunk to {tables.outcome(run)}.",
        tables.kept_text(run),
        wording.delivered_text(run.delivered["name"], run.latency),
    ]
    compared = _rich(tables.comparison(run))
    return [_rich(tables.kept(run)), *steps, compared, "\n".join(filter(None, verdict))]
