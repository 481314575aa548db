"""What each plot shows. Nothing here draws, and scores are in percent, or as a loss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from s4ext.pipeline.files import MODEL, Record
from s4ext.pipeline.wording import (
    by_block,
    choices_text,
    cost_name,
    cost_text,
    counted,
    network_name,
    split_axis,
)
from s4ext.report import tables
from s4ext.report.record import Run
from s4ext.search.pareto import pareto_front

Point = tuple[float, float]

# More would only make the file large. Means and fronts cover every subnet.
MOST_POINTS = 2000
# A limit this many times past the subnets' sizes would squeeze them into a line.
_FARTHEST_LIMIT = 3
_LINES = ("data", "green", "violet", "gold", "muted", "sky")
_COMPARED = {"original": "ink", "first blocks": "gold", "even cut": "green"}
_COMPARED |= {"fewer weights": "violet", "smaller image": "sky", "merging": "muted"}
_COMPARED |= {"faster guess": "budget"}


@dataclass(frozen=True)
class Series:
    mark: str
    """One of "dot", "ring", "diamond", "line", "steps" and "bar"."""
    color: str
    label: str
    points: Sequence[Point]
    errors: Sequence[float] | None = None


@dataclass(frozen=True)
class Axis:
    label: str
    kind: Literal["real", "whole", "cost", "time"] = "real"
    span: tuple[float, float] | None = None
    names: Sequence[str] = ()
    """Of the places 0, 1 and so on, if they are not numbers."""
    limits: tuple[float | None, float | None] = (None, None)
    """The budget's least and most, which may lie outside the span."""


@dataclass(frozen=True)
class Plot:
    name: str
    description: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    height: int = 180
    """Of the area inside the axes, in points."""


def paths(run: Run) -> Iterator[Plot]:
    """Each dimension that has moved: across the spaces, or across the blocks if they differ."""
    spaces, found = run.spaces, run.search["pareto"][-1]["subnet"] if run.search else {}
    for name, first in spaces[0].choices.items():
        choices, used = [space.choices[name] for space in spaces], found.get(name, [])
        if all(own == first for own in choices):
            continue
        if by_block(first):
            x, mark, rings = run.scope(name).capitalize(), "line", list(enumerate(used))
            series = [
                Series(
                    "dot", color, label, [(b + shift, v) for b, vs in enumerate(own) for v in vs]
                )
                for color, label, own, shift in [
                    ("faint", "first space", first, -0.2),
                    ("data", "last space", choices[-1], 0),
                ]
            ]
        else:
            x, mark = "Space", "ring"
            values = sorted(set(used)) if isinstance(used, list) else [used]
            rings = [(n, v) for n, space in enumerate(spaces, 1) if space.searched for v in values]
            dots = [(n, value) for n, own in enumerate(choices, 1) for value in own]
            series = [Series("dot", "data", "a choice", dots)]
        began, now = (choices_text(own, run.scope(name)) for own in (first, choices[-1]))
        yield Plot(
            f"path-{name}",
            f"{name} began at {began} and is at {now}.",
            Axis(x, "whole"),
            Axis(name, "whole" if all(v % 1 == 0 for _, v in series[0].points) else "real"),
            [*series, Series(mark, "accent", "the search's best", rings)],
            height=110,
        )


def gradients(run: Run, number: int) -> Iterator[Plot]:
    """One plot of the shared axes, and one across the blocks for each other dimension."""
    iteration, factor = run.iterations[number - 1], abs(run.scale.factor)
    groups = defaultdict[str, list[str]](list)
    for axis in iteration["gradient"]:
        name, block = split_axis(axis)
        groups["" if block is None else name].append(axis)
    taken, wanted = iteration["direction"] or {}, iteration["preferred"] or {}
    for name, axes in groups.items():
        ends = [
            factor * (each["gradient"][axis] + sign * each["standard_error"][axis])
            for each in run.iterations
            for axis in each["gradient"].keys() & axes
            for sign in (-1, 1)
        ]
        series = []
        for color, label, as_wanted in [
            ("data", "", True),
            ("budget", "did not move as wanted", False),
        ]:
            own = [a for a in axes if (wanted.get(a, 0) == taken.get(a, 0)) == as_wanted]
            places = [split_axis(a)[1] or 0 if name else axes.index(a) for a in own]
            gains = [factor * iteration["gradient"][axis] for axis in own]
            points = zip(*((places, gains) if name else (gains, places)), strict=True)
            errors = [factor * iteration["standard_error"][axis] for axis in own]
            series.append(Series("bar", color, label, list(points), errors))
        label, span = f"{run.scale.gain.capitalize()} a step", _padded([0, *ends])
        listed = ", ".join(f"{axis} {tables.gain_text(run, iteration, axis)}" for axis in axes)
        text = f"{label} in space {number}: {listed}."
        if name:
            x, y = Axis(f"{name} by {run.scope(name)}", "whole"), Axis("Gain a step", span=span)
            yield Plot(f"gradient-{number}-{name}", text, x, y, series, 110)
        else:
            x, y = Axis(label, span=span), Axis("", names=axes)
            yield Plot(f"gradient-{number}", text, x, y, series, 26 * len(axes))


def surveys(run: Run) -> Iterator[Plot]:
    """One for each iteration, on the same axes."""
    taken = [iteration["survey"] for iteration in run.iterations if iteration["survey"]]
    scale, cost = run.scale, "params" if "params" in run.limited else (*run.limited, "params")[0]
    for number, survey in enumerate(taken, 1):
        points = [
            (x, scale.factor * y) for x, y in zip(survey[cost], survey["scores"], strict=True)
        ]
        shown = list(zip(points, _fits(run, survey), strict=True))[:MOST_POINTS]
        span = _padded(scale.factor * score for each in taken for score in each["scores"])
        mean = fmean(survey[cost]), scale.factor * survey["mean"]
        yield Plot(
            f"survey-{number}",
            f"Space {number}: {counted(len(points), 'subnet')}, with a mean {scale.name} of "
            f"{scale.text(survey['mean'], survey['images'])}.",
            _cost_axis(run, cost, (size for each in taken for size in each[cost])),
            Axis(_inherited(run), span=span),
            [
                Series(
                    "dot", "faint", "outside the budget", [point for point, fit in shown if not fit]
                ),
                Series("dot", "data", "within the budget", [point for point, fit in shown if fit]),
                Series("diamond", "accent", "mean", [mean]),
            ],
        )


def fronts(run: Run) -> Iterator[Plot]:
    """The search's candidates by parameters, and by each other cost that the budget limits."""
    assert run.search
    history, winner, scale = run.search["history"], run.search["pareto"][-1], run.scale
    for cost in dict.fromkeys(["params", *run.limited]):
        by_size = sorted(history, key=lambda each: (each[cost], -each["score"]))
        points, front, found = (
            [(each[cost], scale.factor * each["score"]) for each in own]
            for own in (history, pareto_front(by_size, lambda each: each["score"]), [winner])
        )
        yield Plot(
            f"front-{cost}",
            f"Inherited {scale.name} against {cost_name(cost)} for "
            f"{counted(len(points), 'candidate')}, with {len(front)} on the Pareto front. The best "
            f"scores {scale.text(winner['score'], run.images['val'])} at "
            f"{cost_text(cost, winner[cost], run.timed)}.",
            _cost_axis(run, cost, (x for x, _ in points)),
            Axis(_inherited(run)),
            [
                Series("dot", "faint", "a candidate", points[:: -(-len(points) // MOST_POINTS)]),
                Series("steps", "data", "the front", front),
                Series("ring", "accent", "the best", found),
            ],
        )


def trainings(run: Run) -> Iterator[Plot]:
    """The supernets' losses, then the final model's on its own: its schedule is another."""
    supernets = [each for each in run.training if each["weights"] != MODEL]
    final = [each for each in run.training if each["weights"] == MODEL]
    for name, networks, curve, label, factor in [
        ("loss-supernets", supernets, "loss", "Training loss", 1),
        ("loss-model", final, "loss", "Training loss", 1),
        ("validation", final, "validation", "Validation accuracy, %", 100),
    ]:
        series = [
            Series("line", _LINES[index % len(_LINES)], network_name(each), points)
            for index, each in enumerate(networks)
            for values in [enumerate(each.get(curve) or [], 1)]
            if (points := [(epoch, factor * y) for epoch, y in values if y is not None])
        ]
        if series:
            ends = "; ".join(f"{each.label} ends at {each.points[-1][1]:.4g}" for each in series)
            epochs = max(each.get("epochs") or len(each["loss"]) for each in networks)
            x = Axis("Epoch", "whole", _padded([1, epochs]))
            yield Plot(name, f"{label}: {ends}.", x, Axis(label), series, 150)


def sizes(run: Run) -> Iterator[Plot]:
    """A shrink's models and its curve, all on the validation images."""
    assert run.original and run.delivered
    has_labels = run.original["validation"].get("accuracy") is not None
    figure, factor = ("accuracy", 100) if has_labels else ("divergence", 1)
    label = "Validation accuracy, %" if has_labels else "Validation divergence"
    keys = ["measured_latency"] if run.delivered.get("measured_latency") else []
    for key in filter(run.original.__contains__, [*keys, *(run.limited or ["params"])]):
        cost = key.removeprefix("measured_")
        curve = sorted((each[key], factor * each[figure]) for each in run.curve if each[key])
        models = (each for each in run.comparison if each[key])
        at = {each["name"]: (each[key], factor * each["validation"][figure]) for each in models}
        listed = "; ".join(
            f"{name} {y:.3g} at {run.amount(cost, x)}" for name, (x, y) in at.items()
        )
        axis = _cost_axis(run, cost, (x for x, _ in [*curve, *at.values()]), key != cost)
        yield Plot(
            f"size-{key}",
            f"{label} against {axis.label.lower()}: {listed}.",
            axis,
            Axis(label),
            [
                Series("line", "faint", "other sizes", curve),
                *(Series("diamond", _COMPARED.get(n, "data"), n, [own]) for n, own in at.items()),
                Series("ring", "accent", "delivered", [at[run.delivered["name"]]]),
            ],
        )


def kept(run: Run) -> Iterator[Plot]:
    for name, pairs in tables.kept_values(run).items():
        own, whole = zip(*pairs, strict=True)
        series = [
            Series("bar", "faint", "the original", list(enumerate(whole))),
            Series("bar", "data", "kept", list(enumerate(own))),
        ]
        text = f"{name}: {sum(own):,g} of {sum(whole):,g} are kept."
        yield Plot(f"kept-{name}", text, Axis("Block", "whole"), Axis(name, "whole"), series, 130)
    if merges := tables.merged(run):
        gone, left = zip(*merges, strict=True)
        series = [
            Series("bar", "faint", "entering", list(enumerate(map(sum, merges)))),
            Series("bar", "data", "left after merging", list(enumerate(left))),
        ]
        text = f"Patches merged away, by block: {', '.join(map(str, gone))}."
        yield Plot("merged", text, Axis("Block", "whole"), Axis("Patches", "whole"), series, 130)


def _inherited(run: Run) -> str:
    return ", ".join(filter(None, [f"Inherited {run.scale.name}", run.scale.unit]))


def _fits(run: Run, survey: Record) -> list[bool]:
    """Results of s4ext 0.1 did not record it."""
    return survey.get("fits") or [
        all(
            (run.budget.get(f"min_{cost}") or 0) <= size <= (run.budget.get(cost) or size)
            for cost in run.limited
            for size in [survey[cost][index]]
        )
        for index in range(len(survey["scores"]))
    ]


def _cost_axis(run: Run, cost: str, sizes: Iterable[float], measured: bool = False) -> Axis:
    listed, limits = list(sizes), (run.budget.get(f"min_{cost}"), run.budget.get(cost))
    if measured and run.latency:
        # A share is of the original's measured time, and no longer of its predicted one.
        limits = None, run.latency["limit"]
    least, most = min(listed) / _FARTHEST_LIMIT, max(listed) * _FARTHEST_LIMIT
    near = [limit for limit in limits if limit and least <= limit <= most]
    span = _padded(listed + near)
    if run.is_time(cost):
        return Axis("Measured time" if measured else "Predicted time", "time", span, limits=limits)
    return Axis(cost_name(cost).capitalize(), "cost", span, limits=limits)


def _padded(values: Iterable[float]) -> tuple[float, float]:
    listed = list(values)
    low, high = min(listed), max(listed)
    margin = 0.08 * (high - low) or 0.05 * abs(high) or 1
    return low - margin, high + margin
