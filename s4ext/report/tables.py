"""The tables that the page and the terminal share, as text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from s4ext.config.digits import error_points, percent, percent_and_error
from s4ext.pipeline.files import Record
from s4ext.pipeline.wording import (
    ACCURACIES,
    by_block,
    choices_text,
    cost_name,
    counted,
    move_text,
    number_text,
    reason_lines,
    split_axis,
    values_text,
)
from s4ext.report.record import Run
from s4ext.times import time_text

_ARROWS = {1: "↑", -1: "↓"}
_STEPS = {1: "↑ up", 0: "·", -1: "↓ down"}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()
    """The columns that are set to the right."""
    chosen: int | None = None
    """The row that stands out."""


def accuracies(run: Run) -> list[tuple[str, str, str | None, str]]:
    """The name, label, "figure ±error" and remark of each. One that is to come has no figure."""
    assert run.best
    best, rows = run.best, list[tuple[str, str, str | None, str]]()
    for name, (label, remark) in ACCURACIES.items():
        images = run.images["test" if "test" in name else "val"]
        if best.get(name) is not None:
            shown = percent_and_error(best[name], best["standard_error"][name], images)
            rows.append((name, label, shown, remark))
        elif run.progress and run.command == "run":
            rows.append((name, label, None, remark))
        test = best.get("test") or {}
        if name == "test_accuracy" and test.get("balanced_accuracy") is not None:
            figures = test["balanced_accuracy"], test["balanced_standard_error"]
            shown, remark = percent_and_error(*figures, images), "the same, with all classes equal"
            rows.append(("balanced_accuracy", "Balanced accuracy", shown, remark))
    return rows


def by_scope(run: Run) -> dict[str, dict[str, list[float]]]:
    """The model's values of the dimensions that have one for each stage, or for each block."""
    assert run.best
    scopes: dict[str, dict[str, list[float]]] = {}
    for name, values in run.best["subnet"].items():
        if isinstance(values, list):
            scopes.setdefault(run.scope(name), {})[name] = values
    return scopes


def path_lines(run: Run) -> list[str]:
    """Why each move was made, and how the moves ended."""
    lines = [
        f"Space {number}: {line}"
        for number, iteration in enumerate(run.iterations, 1)
        for line in reason_lines(iteration)
    ]
    if run.backtracks:
        steps = counted(run.backtracks, "step")
        lines.append(f"Backtracked {steps}, to the latest space in which something fits.")
    return lines


def spaces(run: Run) -> Table:
    """A row for each space. A dimension with a list for each block is summed up."""
    rows = []
    for number, space in enumerate(run.spaces, 1):
        cells = [
            f"{choices_text(own, run.scope(name))} "
            f"{_ARROWS.get(space.arrived_by.get(name, 0), '')}".strip()
            for name, own in space.choices.items()
        ]
        label = f"{number}, searched" if space.searched else str(number)
        fit = "about " * space.is_estimate + _share(space.share_within)
        rows.append([label, *cells, *([fit] if run.iterations else [])])
    columns = ["Space", *run.spaces[0].choices, *(["Fit"] if run.iterations else [])]
    searched = next((i for i, space in enumerate(run.spaces) if space.searched), None)
    return Table("Each space's choices", columns, rows, ["Fit"], searched)


def block_choices(run: Run) -> list[Table]:
    """For each dimension with a list for each block or stage: a row each, and a column a space."""
    columns = [f"Space {number}" for number, _ in enumerate(run.spaces, 1)]
    made = []
    for name, own in run.spaces[0].choices.items():
        if by_block(own):
            blocks = zip_longest(*(space.choices[name] for space in run.spaces), fillvalue=[])
            rows = [[str(block), *map(values_text, each)] for block, each in enumerate(blocks)]
            scope = run.scope(name)
            title = f"Each {scope}'s choices of {name}"
            made.append(Table(title, [scope.capitalize(), *columns], rows))
    return made


def gain_text(run: Run, iteration: Record, axis: str) -> str:
    name, block = split_axis(axis)
    choices = iteration["space"][name]
    if len(choices if block is None else choices[block]) < 2:
        return "fixed"
    gain, error = iteration["gradient"][axis], iteration["standard_error"][axis]
    return f"{run.scale.gain_text(gain, error)} ±{run.scale.error_text(error)}"


def gradient(run: Run, iteration: Record) -> Table:
    moves = [iteration[name] or {} for name in ("preferred", "direction")]
    rows = [
        [axis, gain_text(run, iteration, axis), *(_STEPS[own.get(axis, 0)] for own in moves)]
        for axis in iteration["gradient"]
    ]
    return Table("The gain along each axis", ["", "Gain", "Wanted", "Moved"], rows, ["Gain"])


def blocked(run: Run, iteration: Record) -> Table:
    """The moves that the budget blocked, with the gain that the gradient predicts, best first."""
    gains, errors = iteration["gradient"], iteration["standard_error"]
    predicted = [
        (
            sum(step * gains[axis] for axis, step in move.items()),
            math.hypot(*(step * errors[axis] for axis, step in move.items())),
            move_text(move, run.dimensions),
        )
        for move in iteration["blocked"]
    ]
    rows = [[move, run.scale.gain_text(*gain)] for *gain, move in sorted(predicted, reverse=True)]
    return Table("The blocked moves", ["Move", "Predicted gain"], rows, ["Predicted gain"])


def front(run: Run) -> Table:
    assert run.search
    best_first = run.search["pareto"][::-1]
    figures = [run.scale.name.capitalize(), *(cost_name(cost).capitalize() for cost in run.costs)]
    rows = [
        [
            run.scale.text(each["score"], run.images["val"]),
            *(run.amount(cost, each[cost]) for cost in run.costs),
            *map(values_text, each["subnet"].values()),
        ]
        for each in best_first
    ]
    return Table("The Pareto front", [*figures, *best_first[0]["subnet"]], rows, figures, 0)


def outcome(run: Run) -> str:
    """A shrink's size and score beside the original's."""
    assert run.delivered and run.original
    own, whole, images = run.delivered, run.original, run.images["test"]
    cost = next(filter(whole.__contains__, [*run.limited, "params"]))
    name = cost_name(cost)
    if run.latency:
        cost, name = "measured_latency", "time"
        if not (own[cost] and whole[cost]):
            cost, name = "latency", "predicted time"
    size = f"{own[cost] / whole[cost]:.0%} of its {name}"
    if own["test"].get("accuracy") is None:
        return f"{size}, with a divergence of {own['test']['divergence']:z.3f} from it"
    after, before = (percent(each["test"]["accuracy"], images) for each in (own, whole))
    return f"{size}, with {after} test accuracy against {before}"


def comparison(run: Run) -> Table:
    """A shrink's models on the same test images. Without labels there is no accuracy."""
    assert run.original
    whole, rows = run.original, []
    for each in run.comparison:
        row = {"Model": each["name"] + (", delivered" if each["delivered"] else "")}
        for cost in filter(whole.__contains__, run.limited or ["params"]):
            if run.is_time(cost):
                row |= _times(each, whole)
            else:
                share = each[cost] / whole[cost]
                row[cost_name(cost).capitalize()] = f"{_short(each[cost])} ({share:.0%})"
        rows.append(row | _figures(each["test"], run.images["test"]))
    delivered = next(i for i, each in enumerate(run.comparison) if each["delivered"])
    return _of_rows(f"On {run.images['test']:,} test images", rows, delivered)


def finish(run: Run) -> Table:
    rows = [
        {
            "Step": each["name"],
            **_figures(each["validation"], run.images["val"]),
            "Kept": "yes" if each["kept"] else "no",
        }
        for each in run.finish
    ]
    return _of_rows(f"Finishing steps, on {run.images['val']:,} validation images", rows)


def kept_values(run: Run) -> dict[str, list[tuple[float, float]]]:
    """What each block of a shrink's model has of a dimension, and what the original's has."""
    assert run.delivered and run.original
    return {
        # Blocks past the model's depth have kept nothing.
        name: list(zip_longest(run.delivered["subnet"][name], whole, fillvalue=0))
        for name, whole in run.original["subnet"].items()
        if isinstance(whole, list)
    }


def kept_text(run: Run) -> str:
    assert run.delivered and run.original
    kept = [
        f"{name} {run.delivered['subnet'][name]:,g} of {whole:,g}"
        for name, whole in run.original["subnet"].items()
        if not isinstance(whole, list)
    ]
    sentences = [f"The model has {', '.join(kept)}."] if kept else []
    if patches := run.delivered.get("patches"):
        side, before = run.delivered["image_size"], run.original["image_size"]
        sentences.append(
            f"It takes images of {side} px{f' in place of {before}' * (side != before)}, and "
            f"merges away {patches[0] - patches[-1]:,} of their {patches[0]:,} patches."
        )
    return " ".join(sentences)


def merged(run: Run) -> list[tuple[int, int]]:
    """The patches that each block merges away, and those left. Empty if no block merges."""
    assert run.delivered
    patches = run.delivered.get("patches", [])
    pairs = [(before - after, after) for before, after in pairwise(patches)]
    return pairs if any(gone for gone, _ in pairs) else []


def kept(run: Run) -> Table:
    values = kept_values(run)
    cells = {k: [f"{own:,g} of {whole:,g}" for own, whole in pairs] for k, pairs in values.items()}
    if merges := merged(run):
        cells["Merged"] = [f"{gone:,}" for gone, _ in merges]
        cells["Patches left"] = [f"{left:,}" for _, left in merges]
    blocks = enumerate(zip_longest(*cells.values(), fillvalue=""))
    rows = [[str(block), *own] for block, own in blocks]
    return Table("What each block kept", ["Block", *cells], rows, list(cells))


def _times(model: Record, whole: Record) -> dict[str, str]:
    """Each as a share of the original's time of the same kind."""
    shown = {}
    for column, key in (("Predicted", "latency"), ("Measured", "measured_latency")):
        share = f" ({model[key] / whole[key]:.0%})" if model[key] and whole[key] else ""
        if model[key] or whole[key]:
            shown[column] = time_text(model[key]) + share if model[key] else "·"
    return shown


def _figures(measured: Record, images: int) -> dict[str, str]:
    shown = {}
    if measured.get("accuracy") is not None:
        shown["Accuracy"] = percent(measured["accuracy"], images)
        if measured.get("standard_error") is not None:
            shown["Accuracy"] += f" ±{error_points(measured['standard_error'], images)}"
    if measured.get("agreement") is not None:
        shown["Agreement"] = percent(measured["agreement"], images)
    if measured.get("divergence") is not None:
        shown["Divergence"] = f"{measured['divergence']:z.3f}"
    return shown


def _of_rows(title: str, rows: list[dict[str, str]], chosen: int | None = None) -> Table:
    columns = list({name: None for row in sorted(rows, key=len, reverse=True) for name in row})
    cells = [[row.get(name, "") for name in columns] for row in rows]
    return Table(title, columns, cells, columns[1:], chosen)


def _short(size: float) -> str:
    unit, letter = (1e9, "G") if size >= 1e9 else (1e6, "M")
    return f"{size / unit:.4g}{letter}" if size >= unit else number_text(size)


def _share(share: float | None) -> str:
    """In whole percent, but "none" and "all" only where they are exact."""
    if share is None:
        return "·"
    return percent(share, images=1) if 0 < share < 1 else "all" if share else "none"
