"""A race's report for a terminal."""

from __future__ import annotations

from rich.table import Column, Table

from s4ext.bench.peers.engine import PyTorch, Settings
from s4ext.bench.peers.race import Row
from s4ext.bench.peers.results import IMAGES_A_SUBNET, OURS
from s4ext.bench.peers.suite import Report

_WITH_SETUP = [f"{images:,}\nimages" for images in IMAGES_A_SUBNET]
_AGAINST = {"any": "any type", PyTorch.name: "PyTorch"}


def _table(title: str, words: list[str], figures: list[str]) -> Table:
    return Table(
        *(Column(header, overflow="fold") for header in words),
        *(Column(header, justify="right", no_wrap=True) for header in figures),
        title=title,
        title_justify="left",
        box=None,
        pad_edge=False,
    )


def _rates(row: Row) -> Table:
    figures = ["Steady\n/s", "Set-up\ns", *_WITH_SETUP, "Error"]
    table = _table(f"{row.name}: rates", ["Engine", "Type"], figures)
    for each in row.results:
        table.add_row(
            each.engine,
            each.dtype,
            f"{each.rate:,.1f}",
            f"{each.setup_seconds:.2f}",
            *(f"{rate:,.1f}" for rate in each.rate_with_setup.values()),
            f"{each.error:.0e}",
        )
    return table


def _ratios(row: Row) -> Table:
    figures = ["Steady", "Range", *_WITH_SETUP]
    table = _table(f"{row.name}: ours over the fastest", ["Against", "Ours", "Theirs"], figures)
    for each in row.ratios:
        table.add_row(
            _AGAINST.get(each.against, each.against),
            each.ours.removeprefix(OURS).strip(),
            each.theirs,
            f"{each.ratio:.2f}x",
            f"{min(each.ratios):.2f}-{max(each.ratios):.2f}",
            *(f"{ratio:.2f}x" for ratio in each.ratio_with_setup.values()),
        )
    return table


def _listed(settings: Settings) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def _problems(report: Report) -> list[str]:
    lines = [f"Not raced: {name}, since {why}" for name, why in report.missing.items()]
    lines += [
        f"FAILED: {each.engine} in {each.dtype or 'any type'}: {each.reason}"
        for each in report.failures
    ]
    failed = {(each.engine, each.dtype) for each in report.failures}
    return lines + [
        f"Not tried further: {each.engine} in {each.dtype} with {_listed(each.settings)}: "
        f"{each.failure}"
        for each in report.trials
        if each.failure and (each.engine, each.dtype) not in failed
    ]


def sections(report: Report) -> list[Table | str]:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    heading = "{name}: {device}, {threads} threads\n".format_map(report.machine) + versions
    won = {str(each): each.settings for row in report.rows for each in row.results}
    notes = [
        "Rates are subnet-images a second. Set-up is what a new subnet costs: exporting,",
        "quantising and compiling. The rates and ratios by images include it, with so",
        "many images for each subnet. Error is that of the logits, relative to float64.",
    ]
    settings = ["Settings", *(f"{side}: {_listed(each)}" for side, each in won.items())]
    tables = [make(row) for row in report.rows for make in (_rates, _ratios)]
    texts = filter(None, map("\n".join, (notes, settings, _problems(report))))
    return [heading, *tables, *texts]
