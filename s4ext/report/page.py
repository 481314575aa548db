"""Fills the report's templates."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from s4ext.config import digits
from s4ext.pipeline import wording
from s4ext.report import architecture, drawing, moves, plots, progress
from s4ext.report.state import RunState

_FAMILIES = {
    "vit": "ViT",
    "swin": "Swin Transformer",
    "shunted": "Shunted Transformer",
    "ladder": "ladder-side decoder",
}


def render(run: RunState) -> str:
    spaces, best, family = moves.path(run), run.best, run.config["family"]["name"]
    return _template().render(
        run=run,
        family=_FAMILIES.get(family, family),
        steps=None if run.finished else progress.steps(run),
        blocks=best and architecture.blocks(run, best),
        loading=best and architecture.loading_lines(run, best),
        spaces=spaces,
        ending=moves.ending(run, spaces),
        path_plot=plots.path_plot(run, spaces) if len(spaces) > 1 else None,
        gradient_plots=plots.gradient_plots(run),
        survey_plots=plots.survey_plots(run),
        front_plots=plots.front_plots(run),
        loss_plots=plots.loss_plots(run),
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("s4ext.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {
        "wording": wording,
        "digits": digits,
        "moves": moves,
        "counted": wording.counted,
        "colors": drawing.COLORS,
        "series_color": drawing.series_color,
        "most_points": plots.MOST_POINTS,
    }
    environment.filters |= {
        "svg": drawing.svg,
        "count": "{:,}".format,
        "percent": lambda share, places: f"{share:.{places}%}",
        "signed": lambda text: text.replace("-", "\N{MINUS SIGN}"),
        "share": _share,
        "duration": _duration,
        "setting": _setting,
        "values": wording.values_text,
    }
    return environment.get_template("report.html")


def _share(share: float) -> str:
    """In whole percent, but "none" and "all" only where they are exact."""
    if share in (0, 1):
        return "all" if share else "none"
    return "<1%" if share < 0.01 else ">99%" if share > 0.99 else f"{share:.0%}"


def _duration(seconds: float) -> str:
    if round(seconds, 1) < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, rest = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {rest} min"


def _setting(value: Any) -> str:
    """Much as a config spells it."""
    if isinstance(value, Mapping):
        pairs = (f"{key}: {_setting(own)}" for key, own in value.items() if own is not None)
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
