"""`s4ext report`"""

from pathlib import Path
from typing import Annotated

import typer

from s4ext.cli import options
from s4ext.cli.output import print_json, print_sections


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The page to write.", show_default="DIR/report.html"),
    ] = None,
    json: options.Json = False,
) -> None:
    """Write a run's report, as one HTML file. The run may be unfinished, or still going."""
    from s4ext.report import write_report

    path = write_report(folder.expanduser(), out and out.expanduser())
    if json:
        print_json({"report": str(path)})
    else:
        print_sections(f"The report is {path}")
