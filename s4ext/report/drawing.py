"""Draws plots as SVG for a page. Each is as narrow as a phone, so its text is never shrunk."""

from __future__ import annotations

import io
import re
from typing import Any

from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from s4ext.report.plots import Plot, Series
from s4ext.times import time_text

COLORS = {
    "ink": "#1c2430",
    "muted": "#566172",
    "rule": "#dfe3e9",
    "data": "#2563a8",
    "faint": "#a9b2bf",
    "accent": "#c2185b",
    "budget": "#a85400",
    "green": "#1a8a72",
    "violet": "#8a55c0",
    "gold": "#c98a00",
    "sky": "#2aa5cf",
}

# In points, which the page shows as at least a pixel each.
_WIDTH = 300
# Each of their labels has a unit, so few fit.
_MOST_TIME_TICKS = 4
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
    "axes.ymargin": 0.1,
    "lines.markeredgewidth": 0,
    "grid.color": COLORS["rule"],
    "xtick.color": COLORS["faint"],
    "xtick.labelcolor": COLORS["muted"],
    "ytick.labelcolor": COLORS["muted"],
    "ytick.major.size": 0,
}
_MARKS: dict[str, dict[str, Any]] = {
    "dot": {"marker": "o", "linestyle": "", "markersize": 3.5, "alpha": 0.8},
    "ring": {"marker": "o", "linestyle": "", "markersize": 11, "mfc": "none", "mew": 1.4},
    "diamond": {"marker": "D", "linestyle": "", "markersize": 7, "mec": "white", "mew": 1},
    "line": {"marker": "o", "markersize": 3, "linewidth": 1.4},
    "steps": {"marker": "o", "markersize": 4, "linewidth": 1.3, "drawstyle": "steps-post"},
}
_SIZES = EngFormatter(sep="")
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_BACKING = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
_OPENING = Markup(
    '<svg id="{name}" role="img" viewBox="0 0 {0:g} {1:g}" width="{0:g}pt" height="{1:g}pt" '
    'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink">'
    "<title>{title}</title>"
)


def svg(plot: Plot) -> Markup:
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


def _draw(plot: Plot) -> Figure:
    # Placed by hand, in points: a layout engine would draw every plot twice.
    left = min(10 + 7 * max(map(len, plot.y.names)), _WIDTH / 2) if plot.y.names else 60
    height = plot.height + 60
    figure = Figure(figsize=(_WIDTH / 72, height / 72), dpi=72)
    axes = figure.add_axes((left / _WIDTH, 40 / height, 0.95 - left / _WIDTH, plot.height / height))
    for series in plot.series:
        if series.points:
            _series(axes, series, sideways=bool(plot.y.names))
    axes.set(xlabel=plot.x.label, ylabel=plot.y.label, xlim=plot.x.span, ylim=plot.y.span)
    for drawn, axis, most in [(axes.xaxis, plot.x, 5), (axes.yaxis, plot.y, plot.height // 26)]:
        steps = [1, 2, 2.5, 5, 10] if axis.kind == "cost" else [1, 2, 5, 10]
        is_whole = axis.kind != "real"
        drawn.set_major_locator(MaxNLocator(most + 1, steps=steps, integer=is_whole, min_n_ticks=1))
        if axis.kind == "cost":
            drawn.set_major_formatter(_SIZES)
        elif axis.kind == "time":
            drawn.set_major_locator(MaxNLocator(_MOST_TIME_TICKS, steps=steps, min_n_ticks=1))
            drawn.set_major_formatter(lambda time, _: time_text(time))
    if names := plot.y.names:
        axes.set_yticks(range(len(names)), names, color=COLORS["ink"])
        axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x" if names else "y")
    for limit, words, at_top in zip(
        plot.x.limits, ("at least", "budget"), (False, True), strict=True
    ):
        if limit:
            shown = time_text(limit) if plot.x.kind == "time" else _SIZES(float(f"{limit:.4g}"))
            _limit(axes, limit, f"{words} {shown}", at_top)
    return figure


def _series(axes: Axes, series: Series, sideways: bool) -> None:
    (x, y), color = zip(*series.points, strict=True), COLORS[series.color]
    errors = {"ecolor": COLORS["ink"], "elinewidth": 1}
    if series.mark != "bar":
        axes.plot(x, y, color=color, **_MARKS[series.mark])
    elif sideways:
        axes.barh(y, x, 0.62, xerr=series.errors, color=color, alpha=0.7, error_kw=errors)
    else:
        axes.bar(x, y, yerr=series.errors, color=color, alpha=0.7, error_kw=errors)


def _limit(axes: Axes, size: float, label: str, at_top: bool) -> None:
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
