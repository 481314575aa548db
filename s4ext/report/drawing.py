"""Draws plots as SVG for a page. Each is as narrow as a phone, so its text is never shrunk."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from s4ext.pipeline.wording import MEASURES
from s4ext.report import plots

COLORS = {
    "ink": "#1c2430",
    "muted": "#566172",
    "rule": "#dfe3e9",
    "data": "#2563a8",
    "faint": "#a9b2bf",
    "accent": "#c2185b",
    "budget": "#a85400",
}
_SERIES = ("#2563a8", "#1a8a72", "#8a55c0", "#c98a00", "#566172", "#2aa5cf")

# In points, which the page shows as at least a pixel each.
_WIDTH = 300
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 12,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.parse_math": False,
    "text.color": COLORS["ink"],
    "axes.edgecolor": COLORS["faint"],
    "axes.labelcolor": COLORS["muted"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.titlesize": 12,
    "lines.markeredgewidth": 0,
    "grid.color": COLORS["rule"],
    "xtick.color": COLORS["faint"],
    "xtick.labelcolor": COLORS["muted"],
    "ytick.labelcolor": COLORS["muted"],
    "ytick.major.size": 0,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_BACKING = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
_OPENING = Markup(
    '<svg id="{name}" role="img" viewBox="0 0 {0:g} {1:g}" width="{0:g}pt" height="{1:g}pt" '
    'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink">'
    "<title>{title}</title>"
)


def svg(plot: plots.Plot) -> Markup:
    """The same text for the same plot, whatever the caller's own matplotlib settings are."""
    # The salt keeps the plots of one page from sharing ids.
    with style.context(["default", _STYLE, {"svg.hashsalt": plot.name}]):
        figure, written = _draw(plot), io.StringIO()
        FigureCanvasSVG(figure).print_svg(written, metadata=_NO_METADATA)
    body = re.split(r"<svg[^>]*>", written.getvalue(), maxsplit=1)[1]
    # Every plot names its groups alike, and a page's ids must differ.
    body = re.sub(r'(?m)^ +|(?<=<g) id="[^"]*"', "", body)
    opening = _OPENING.format(*figure.bbox.size, name=plot.name, title=plot.description)
    return opening + Markup(body.rstrip())


def series_color(index: int) -> str:
    return _SERIES[index % len(_SERIES)]


@singledispatch
def _draw(plot: plots.Plot) -> Figure:
    raise TypeError(f"cannot draw a {type(plot).__name__}")


@_draw.register
def _path(plot: plots.PathPlot) -> Figure:
    rows, row_height = -(-len(plot.choices) // 2), 128
    figure = _figure(rows * row_height + 16)
    for index, (name, spaces) in enumerate(plot.choices.items()):
        row, column = divmod(index, 2)
        axes = _axes(figure, 36 + 150 * column, 38 + (rows - 1 - row) * row_height, 106, 84)
        numbers = range(1, len(spaces) + 1)
        lowest, highest = [own[0] for own in spaces], [own[-1] for own in spaces]
        axes.fill_between(numbers, lowest, highest, color=COLORS["data"], alpha=0.12, linewidth=0)
        choices = [(n, value) for n, own in zip(numbers, spaces, strict=True) for value in own]
        _dots(axes, choices, COLORS["data"], 4.5)
        if plot.searched:
            _rings(axes, [(plot.searched, value) for value in plot.found.get(name, [])])
        axes.set_title(name, loc="left", y=1, pad=4)
        axes.set_xlim(0.6, len(spaces) + 0.4)
        axes.margins(y=0.12)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        ticks = _spread(sorted({value for _, value in choices}), most=5)
        axes.set_yticks(ticks, [f"{value:g}" for value in ticks])
        if index + 2 >= len(plot.choices):
            axes.set_xlabel("Space", labelpad=1)
    return figure


@_draw.register
def _gradient(plot: plots.GradientPlot) -> Figure:
    height = 26 * len(plot.gains)
    figure = _figure(height + 44)
    axes = _axes(figure, 78, 40, 210, height)
    rows = range(len(plot.gains))
    axes.barh(
        rows,
        list(plot.gains.values()),
        height=0.62,
        xerr=list(plot.errors.values()),
        color=[COLORS["budget" if name in plot.overruled else "data"] for name in plot.gains],
        alpha=0.55,
        error_kw={"ecolor": COLORS["ink"], "elinewidth": 1.2, "capsize": 3, "capthick": 1.2},
    )
    axes.axvline(0, color=COLORS["muted"], linewidth=0.8)
    axes.set_yticks(rows, list(plot.gains), color=COLORS["ink"])
    axes.set(xlim=plot.span, ylim=(len(rows) - 0.5, -0.5), xlabel=plot.label)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return figure


@_draw.register
def _survey(plot: plots.SurveyPlot) -> Figure:
    figure, axes = _against_size(plot.axis, plot.label)
    _dots(axes, plot.outside, COLORS["faint"], 3.5, alpha=0.7)
    _dots(axes, plot.within, COLORS["data"], 3.5, alpha=0.6)
    mean = plot.mean[1]
    axes.axhline(mean, color=COLORS["accent"], linewidth=1)
    axes.plot(*plot.mean, "D", color=COLORS["accent"], markersize=8, mec="white", mew=1)
    axes.set_ylim(plot.span)
    return figure


@_draw.register
def _front(plot: plots.FrontPlot) -> Figure:
    figure, axes = _against_size(plot.axis, plot.label)
    _dots(axes, plot.candidates, COLORS["faint"], 3.5)
    axes.plot(
        *zip(*plot.front, strict=True),
        "o-",
        drawstyle="steps-post",
        color=COLORS["data"],
        markersize=4,
        linewidth=1.3,
    )
    _rings(axes, [plot.winner])
    axes.margins(y=0.16)
    is_right = plot.winner[0] > sum(plot.axis.span) / 2
    axes.annotate(
        "model found",
        plot.winner,
        (-8 if is_right else 8, 8),
        textcoords="offset points",
        horizontalalignment="right" if is_right else "left",
        color=COLORS["accent"],
        bbox=_BACKING,
    )
    return figure


@_draw.register
def _loss(plot: plots.LossPlot) -> Figure:
    figure = _figure(200)
    axes = _axes(figure, 60, 40, 226, 152)
    for index, training in enumerate(plot.trainings):
        done = len(training.losses)
        axes.plot(
            range(1, done + 1),
            training.losses,
            color=series_color(index),
            linestyle="-" if training.done else "--",
            marker="o" if done <= 30 else "",
            markersize=3.5,
            linewidth=1.4,
        )
    epochs = max(training.epochs for training in plot.trainings)
    axes.set(xlim=(1 - 0.04 * epochs, 1.04 * epochs), xlabel="Epoch", ylabel="Training loss")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    return figure


def _spread(values: list[float], most: int) -> list[float]:
    """Those of the ascending values that leave room for each other's labels."""
    kept = values[:1]
    for value in values[1:]:
        if (value - kept[-1]) * (most - 1) >= values[-1] - values[0]:
            kept.append(value)
    return kept


def _figure(height: float) -> Figure:
    return Figure(figsize=(_WIDTH / 72, height / 72), dpi=72)


def _axes(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Placed by hand, in points: a layout engine would draw every plot twice."""
    across, up = figure.bbox.size
    return figure.add_axes((left / across, bottom / up, width / across, height / up))


def _against_size(axis: plots.SizeAxis, label: str) -> tuple[Figure, Axes]:
    figure = _figure(240)
    axes = _axes(figure, 60, 40, 224, 180)
    axes.set(xlim=axis.span, xlabel=MEASURES[axis.measure].capitalize(), ylabel=label)
    sizes = EngFormatter(sep="")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(sizes)
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    if axis.upper:
        _limit(axes, axis.upper, f"budget {sizes(axis.upper)}", at_top=True)
    if axis.lower:
        _limit(axes, axis.lower, f"at least {sizes(axis.lower)}", at_top=False)
    return figure, axes


def _limit(axes: Axes, size: int, label: str, at_top: bool) -> None:
    """A line with its label. One that is off the axis gets the label alone, with an arrow."""
    low, high = axes.get_xlim()
    place = (size - low) / (high - low)
    if 0 <= place <= 1:
        axes.axvline(size, color=COLORS["budget"], linestyle="--", linewidth=1.2)
    else:
        label = f"← {label}" if place < 0 else f"{label} →"
    side = "left" if place < 0.25 else "right" if place > 0.75 else "center"
    axes.text(
        min(max(place, 0.02), 1),
        1.03 if at_top else 0.03,
        label,
        transform=axes.transAxes,
        horizontalalignment=side,
        color=COLORS["budget"],
        bbox=_BACKING,
    )


def _dots(axes: Axes, points: Sequence[plots.Point], color: str, size: float, **more: Any) -> None:
    x, y = [point[0] for point in points], [point[1] for point in points]
    axes.plot(x, y, "o", color=color, markersize=size, **more)


def _rings(axes: Axes, points: Sequence[plots.Point]) -> None:
    _dots(axes, points, COLORS["accent"], 10, markerfacecolor="none", markeredgewidth=1.6)
