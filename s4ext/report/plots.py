"""What each plot shows. Nothing here draws, and accuracies are in percent."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from s4ext.report.moves import Space
from s4ext.report.state import RunState, Training
from s4ext.run import files
from s4ext.run.journal import Record
from s4ext.run.wording import MEASURES, counted, network_name, values_text
from s4ext.search.pareto import pareto_front

Point = tuple[float, float]
Span = tuple[float, float]

# More would only make the file large. Means and fronts cover every subnet.
MOST_POINTS = 2000
# A limit this many times past the subnets' sizes would squeeze them into a line.
_FARTHEST_LIMIT = 3


@dataclass(frozen=True)
class Plot:
    name: str
    description: str


@dataclass(frozen=True)
class PathPlot(Plot):
    choices: dict[str, list[list[float]]]
    """For each dimension, each space's choices."""
    searched: int | None
    found: dict[str, list[float]]
    """The values that the winner uses."""


@dataclass(frozen=True)
class GradientPlot(Plot):
    gains: dict[str, float]
    errors: dict[str, float]
    overruled: set[str]
    """The dimensions that the budget kept from moving as the gradient would have them."""
    span: Span


@dataclass(frozen=True)
class SizeAxis:
    measure: str
    span: Span
    lower: int | None
    upper: int | None
    """The budget's limits, which may lie outside the span."""


@dataclass(frozen=True)
class SurveyPlot(Plot):
    axis: SizeAxis
    span: Span
    within: list[Point]
    outside: list[Point]
    mean: Point
    fitting: list[float]
    """The scores, as shares, of all that are within the budget."""


@dataclass(frozen=True)
class FrontPlot(Plot):
    axis: SizeAxis
    candidates: list[Point]
    front: list[Point]
    winner: Point


@dataclass(frozen=True)
class LossPlot(Plot):
    trainings: list[Training]


def path_plot(run: RunState, spaces: list[Space]) -> PathPlot:
    choices = {name: [space.choices[name] for space in spaces] for name in run.reached}
    used = run.best.subnet if run.best else {}
    changes = (
        f"{name} began at {values_text(own[0])} and is at {values_text(own[-1])}"
        for name, own in choices.items()
    )
    return PathPlot(
        "path",
        f"Each dimension's choices in {counted(len(spaces), 'space')}: {'; '.join(changes)}.",
        choices,
        next((space.number for space in spaces if space.searched), None),
        {name: sorted(set(v)) if isinstance(v, list) else [v] for name, v in used.items()},
    )


def gradient_plots(run: RunState) -> list[GradientPlot]:
    """One for each iteration, on one scale."""
    ends = [
        100 * (gain + sign * iteration["standard_error"][name])
        for iteration in run.iterations
        for name, gain in iteration["gradient"].items()
        for sign in (-1, 1)
    ]
    plots = []
    for number, iteration in enumerate(run.iterations, 1):
        gains = {name: 100 * gain for name, gain in iteration["gradient"].items()}
        errors = {name: 100 * error for name, error in iteration["standard_error"].items()}
        listed = ", ".join(f"{name} {gains[name]:+.2f} ± {errors[name]:.2f}" for name in gains)
        plots.append(
            GradientPlot(
                f"gradient-{number}",
                f"Accuracy points gained a step in space {number}: {listed}.",
                gains,
                errors,
                _overruled(iteration),
                _padded([0, *ends]),
            )
        )
    return plots


def survey_plots(run: RunState) -> list[SurveyPlot]:
    """One for each iteration, on the same axes. Empty if the run takes no survey."""
    surveys = [iteration["survey"] for iteration in run.iterations if iteration["survey"]]
    if not surveys:
        return []
    budget = run.budget
    measure = "macs" if budget.keys() == {"macs"} else "params"
    axis = _size_axis(measure, (size for each in surveys for size in each[measure]), budget)
    span = _padded(100 * score for each in surveys for score in each["scores"])
    plots = []
    for number, survey in enumerate(surveys, 1):
        points = [(x, 100 * y) for x, y in zip(survey[measure], survey["scores"], strict=True)]
        fits = [_fits(budget, *size) for size in zip(survey["params"], survey["macs"], strict=True)]
        shown = list(zip(points, fits, strict=True))[:MOST_POINTS]
        plots.append(
            SurveyPlot(
                f"survey-{number}",
                f"Inherited accuracy against {MEASURES[measure]} for "
                f"{counted(len(points), 'random subnet')} of space {number}: from "
                f"{min(survey['scores']):.1%} to {max(survey['scores']):.1%}, with a mean of "
                f"{survey['mean']:.1%}, on {counted(survey['images'], 'validation image')}.",
                axis,
                span,
                [point for point, fit in shown if fit],
                [point for point, fit in shown if not fit],
                (fmean(survey[measure]), 100 * survey["mean"]),
                list(compress(survey["scores"], fits)),
            )
        )
    return plots


def front_plots(run: RunState) -> list[FrontPlot]:
    """The front by parameters, and by multiply-adds too if the budget limits them."""
    if not (run.search and run.best):
        return []
    history, score = run.search["history"], run.best.accuracies["inherited_accuracy"].share
    plots = []
    for measure in ("params", "macs") if "macs" in run.budget else ("params",):
        points = [(each[measure], 100 * each["score"]) for each in history]
        front, size = _front(points), getattr(run.best, measure)
        plots.append(
            FrontPlot(
                f"front-{measure}",
                f"Inherited accuracy against {MEASURES[measure]} for "
                f"{counted(len(points), 'candidate')}, with {len(front)} on the Pareto front. The "
                f"model found scores {score:.2%} at {size:,} {MEASURES[measure]}.",
                _size_axis(measure, (x for x, _ in points), run.budget),
                points[:: -(-len(points) // MOST_POINTS)],
                front,
                (size, 100 * score),
            )
        )
    return plots


def loss_plots(run: RunState) -> list[LossPlot]:
    """The supernets, and the final model on its own: its schedule is another."""
    groups = {
        "supernets": [each for each in run.trainings if each.weights != files.MODEL],
        "model": [each for each in run.trainings if each.weights == files.MODEL],
    }
    return [
        LossPlot(f"loss-{name}", f"Training loss by epoch: {_loss_ranges(trainings)}.", trainings)
        for name, trainings in groups.items()
        if trainings
    ]


def _loss_ranges(trainings: list[Training]) -> str:
    return "; ".join(
        f"{network_name(each.weights)} from {each.losses[0]:.3f} to {each.losses[-1]:.3f}"
        for each in trainings
    )


def _overruled(iteration: Record) -> set[str]:
    preferred, taken = iteration["preferred"], iteration["direction"] or {}
    if preferred not in iteration["blocked"]:
        return set()
    return {name for name, step in preferred.items() if step != taken.get(name, 0)}


def _fits(budget: dict[str, int], params: int, macs: int) -> bool:
    within_params = budget.get("min_params", 0) <= params <= budget.get("params", params)
    return within_params and macs <= budget.get("macs", macs)


def _front(points: Sequence[Point]) -> list[Point]:
    by_size = sorted(points, key=lambda point: (point[0], -point[1]))
    return pareto_front(by_size, lambda point: point[1])


def _size_axis(measure: str, sizes: Iterable[float], budget: dict[str, int]) -> SizeAxis:
    listed = list(sizes)
    least, most = min(listed), max(listed)
    lower, upper = budget.get(f"min_{measure}"), budget.get(measure)
    near = [
        limit
        for limit in (lower, upper)
        if limit and least / _FARTHEST_LIMIT <= limit <= most * _FARTHEST_LIMIT
    ]
    return SizeAxis(measure, _padded([least, most, *near]), lower, upper)


def _padded(values: Iterable[float]) -> Span:
    listed = list(values)
    low, high = min(listed), max(listed)
    margin = 0.08 * (high - low) or 0.05 * abs(high) or 1
    return low - margin, high + margin
