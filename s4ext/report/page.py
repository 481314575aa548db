"""Fills the report's templates."""

from __future__ import annotations

import json
import shlex
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from s4ext.config import digits
from s4ext.pipeline import wording
from s4ext.pipeline.files import MODEL
from s4ext.report import drawing, plots, tables
from s4ext.report.record import Run


def render(run: Run) -> str:
    has_model = (run.folder / MODEL).exists()
    return _template().render(run=run, has_model=has_model, usage=_usage(run, has_model))


def _usage(run: Run, has_model: bool) -> tuple[str, str] | None:
    """The Python that loads the model and the command that exports it.

    While there is no final model, they take the subnet with its inherited weights.
    """
    if has_model:
        loading, source = f"model = s4ext.load_model({str(run.folder)!r})", [str(run.folder)]
    elif run.best and run.search and run.search.get("weights") and not _lacks_tokens(run):
        supernet, subnet = str(run.folder / Path(run.search["weights"]).parent), run.best["subnet"]
        loading = (
            f"supernet = s4ext.Supernet.load({supernet!r})\n"
            f"subnet = s4ext.Subnet({', '.join(f'{k}={v}' for k, v in subnet.items())})\n"
            "model = supernet.extract(subnet).eval()"
        )
        source = [supernet, "--subnet", json.dumps(subnet)]
    else:
        return None
    source += wording.export_flags(run.latency)
    return f"import s4ext\n\n{loading}", shlex.join(["s4ext", "export", *source])


def _lacks_tokens(run: Run) -> bool:
    """A shrink stores its supernet without the dimensions of tokens."""
    return run.command == "shrink" and bool(run.dimensions.keys() & {"image_size", "merged_tokens"})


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
    modules = {"wording": wording, "digits": digits, "plots": plots, "tables": tables}
    environment.globals |= modules | {"counted": wording.counted, "colors": drawing.COLORS}
    environment.filters |= {
        "svg": drawing.svg,
        "number": wording.number_text,
        "percent": lambda share, places: f"{share:.{places}%}",
        "duration": _duration,
        "json": lambda value: json.dumps(value, ensure_ascii=False),
    }
    return environment.get_template("report.html")


def _duration(seconds: float) -> str:
    if round(seconds, 1) < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, rest = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {rest} min"
