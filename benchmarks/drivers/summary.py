"""Means over the seeds, beside their targets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rich.table import Table

from benchmarks.drivers.comparison import Figures

_GRADIENT_SPEEDUP, _ERROR_RATIO = 15, 1.25
_SEARCH_SPEEDUP, _POINTS_BEHIND = 5, 0.2


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    baseline: float
    result: float
    unit: str
    target: str | None = None
    met: bool | None = None


def summarise(gradients: Sequence[Figures], searches: Sequence[Figures]) -> list[Row]:
    rows = list(_costs("gradient", gradients, {"torch": _GRADIENT_SPEEDUP}))
    for name in gradients[0]["ours"]["standard_error"]:
        ours, papers = (100 * error for error in _means(gradients, "standard_error", name))
        if papers:
            ratio, title = ours / papers, f"gradient: error of {name}, points"
            rows.append(
                Row(title, ours, papers, ratio, "x", f"<= {_ERROR_RATIO}", ratio <= _ERROR_RATIO)
            )
    rows += _costs("search", searches, {"native": _SEARCH_SPEEDUP})
    raced, full = (100 * score for score in _means(searches, "winner", "score"))
    behind, title = full - raced, "search: winner's accuracy, %"
    rows.append(
        Row(title, raced, full, behind, " behind", f"<= {_POINTS_BEHIND}", behind <= _POINTS_BEHIND)
    )
    return rows


def as_table(rows: Sequence[Row], caption: str) -> Table:
    table = Table("", caption=caption, caption_justify="left")
    for heading in ("ours", "baseline", "result", "target"):
        table.add_column(heading, justify="right")
    for row in rows:
        verdict = f"{row.target}: {'met' if row.met else 'MISSED'}" if row.target else ""
        figures = f"{row.ours:.2f}", f"{row.baseline:.2f}", f"{row.result:.2f}{row.unit}"
        table.add_row(row.name, *figures, verdict)
    return table


def _costs(job: str, runs: Sequence[Figures], targets: dict[str, float]) -> Iterator[Row]:
    ours, theirs = (macs / 1e9 for macs in _means(runs, "macs"))
    yield Row(f"{job}: G multiply-adds", ours, theirs, theirs / ours, "x")
    for backend in runs[0]["baseline"]["time"]:
        for clock, name in (("seconds", "seconds"), ("cpu_seconds", "CPU-seconds")):
            ours = _mean(runs, "ours", "time", "native", clock)
            theirs = _mean(runs, "baseline", "time", backend, clock)
            target = targets.get(backend) if clock == "seconds" else None
            verdict = (f">= {target}", theirs / ours >= target) if target else (None, None)
            yield Row(
                f"{job}: {name}, against {backend}", ours, theirs, theirs / ours, "x", *verdict
            )


def _means(runs: Sequence[Figures], *path: str) -> tuple[float, float]:
    return _mean(runs, "ours", *path), _mean(runs, "baseline", *path)


def _mean(runs: Sequence[Figures], *path: str) -> float:
    values: Sequence[Any] = runs
    for key in path:
        values = [value[key] for value in values]
    return fmean(values)
