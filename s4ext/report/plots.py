"""What each plot shows. Nothing here draws, and scores are in percent, or as a loss."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from s4ext.pipeline import files
from s4ext.pipeline.journal import Record
from s4ext.pipeline.wording import MEASURES, counted, network_name, values_text
from s4ext.report.moves import Space
from s4ext.report.state import RunState, Training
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
    label: str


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
    """The scores, as results hold them, of all that are within the budget."""
    label: str


@dataclass(frozen=True)
class FrontPlot(Plot):
    axis: SizeAxis
    candidates: list[Point]
    front: list[Point]
    winner: Point
    label: str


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
    scale, factor = run.scale, abs(run.scale.factor)
    ends = [
        factor * (gain + sign * iteration["standard_error"][name])
        for iteration in run.iterations
        for name, gain in iteration["gradient"].items()
        for sign in (-1, 1)
    ]
    plots = []
    for number, iteration in enumerate(run.iterations, 1):
        gains, errors = iteration["gradient"], iteration["standard_error"]
        listed = ", ".join(
            f"{name} {scale.gain_text(gains[name], error)} ± {scale.error_text(error)}"
            for name, error in errors.items()
        )
        plots.append(
            GradientPlot(
                f"gradient-{number}",
                f"{scale.gain.capitalize()} a step in space {number}: {listed}.",
                {name: factor * gain for name, gain in gains.items()},
                {name: factor * error for name, error in errors.items()},
                _overruled(iteration),
                _padded([0, *ends]),
                f"{scale.gain.capitalize()} a step",
            )
        )
    return plots


def survey_plots(run: RunState) -> list[SurveyPlot]:
    """One for each iteration, on the same axes. Empty if the run takes no survey."""
    surveys = [iteration["survey"] for iteration in run.iterations if iteration["survey"]]
    if not surveys:
        return []
    budget, scale, factor = run.budget, run.scale, run.scale.factor
    measure = "macs" if budget.keys() == {"macs"} else "params"
    axis = _size_axis(measure, (size for each in surveys for size in each[measure]), budget)
    span = _padded(factor * score for each in surveys for score in each["scores"])
    plots = []
    for number, survey in enumerate(surveys, 1):
        points = [(x, factor * y) for x, y in zip(survey[measure], survey["scores"], strict=True)]
        fits = [_fits(budget, *size) for size in zip(survey["params"], survey["macs"], strict=True)]
        worst, best, mean = (
            scale.text(score, survey["images"])
            for score in (min(survey["scores"]), max(survey["scores"]), survey["mean"])
        )
        shown = list(zip(points, fits, strict=True))[:MOST_POINTS]
        plots.append(
            SurveyPlot(
                f"survey-{number}",
                f"Inherited {scale.name} against {MEASURES[measure]} for "
                f"{counted(len(points), 'random subnet')} of space {number}: from {worst} to "
                f"{best}, with a mean of {mean}, on "
                f"{counted(survey['images'], 'validation image')}.",
                axis,
                span,
                [point for point, fit in shown if fit],
                [point for point, fit in shown if not fit],
                (fmean(survey[measure]), factor * survey["mean"]),
                list(compress(survey["scores"], fits)),
                f"{scale.name.capitalize()} on the slice, {scale.unit}",
            )
        )
    return plots


def front_plots(run: RunState) -> list[FrontPlot]:
    """The front by parameters, and by multiply-adds too if the budget limits them."""
    if not (run.search and run.best):
        return []
    history, score, scale = run.search["history"], run.search["pareto"][-1]["score"], run.scale
    shown = scale.text(score, run.header["images"]["val"])
    plots = []
    for measure in ("params", "macs") if "macs" in run.budget else ("params",):
        scores = [(each[measure], each["score"]) for each in history]
        points, front = (
            [(x, scale.factor * y) for x, y in own] for own in (scores, _front(scores))
        )
        size = getattr(run.best, measure)
        plots.append(
            FrontPlot(
                f"front-{measure}",
                f"Inherited {scale.name} against {MEASURES[measure]} for "
                f"{counted(len(points), 'candidate')}, with {len(front)} on the Pareto front. The "
                f"model found scores {shown} at {size:,} {MEASURES[measure]}.",
                _size_axis(measure, (x for x, _ in points), run.budget),
                points[:: -(-len(points) // MOST_POINTS)],
                front,
                (size, scale.factor * score),
                f"Inherited {scale.name}, {scale.unit}",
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
