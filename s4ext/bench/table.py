"""The benchmark's rows as a table for a terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.table import Column, Table

from s4ext.bench.contest import Row

_FIGURES = ("Ours\n/s", "Theirs\n/s", "Ratio", "Range", "Work\nsaved", "Of peak\nours, theirs")


def table(machine: Mapping[str, object], rows: Sequence[Row]) -> Table:
    notes = [
        "Rates are subnet-images a second, or images for an operator.",
        "Work saved: their arithmetic over ours.",
        "Of peak: the share of peak matrix-multiply rate.",
    ]
    for against in dict.fromkeys(row.against for row in rows):
        names = ", ".join(row.name for row in rows if row.against == against)
        notes.append(f"Theirs is {against} for {names}.")
    notes += [
        f"Compiling one subnet for {row.name} took {row.details['compile_seconds']:.0f} s."
        for row in rows
        if "compile_seconds" in row.details
    ]
    result = Table(
        Column("Row", overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header in _FIGURES),
        title="{device}, {threads} threads, {dtype}, {backend} back end".format_map(machine),
        caption="\n".join(notes),
        caption_justify="left",
        box=None,
        pad_edge=False,
    )
    for row in rows:
        result.add_row(
            row.name,
            f"{row.rate:,.1f}",
            f"{row.baseline_rate:,.1f}",
            f"{row.ratio:.2f}x",
            f"{min(row.ratios):.2f}-{max(row.ratios):.2f}",
            f"{row.arithmetic_saved:.2f}x",
            f"{row.share_of_product:.0%}, {row.baseline_share_of_product:.0%}",
        )
    return result
