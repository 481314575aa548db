"""A run's report: one HTML file that needs nothing else.

`state` reads the folder, `plots` says what to plot, `drawing` makes SVG of that, and `page` fills
the templates. Importing this file loads neither matplotlib nor jinja2.
"""

from __future__ import annotations

from pathlib import Path

from s4ext.errors import S4Error
from s4ext.pipeline.files import write_whole
from s4ext.report.state import read_state

__all__ = ["REPORT", "write_report"]

REPORT = "report.html"


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Write the report of the run in `folder`, finished or not, and return its path.

    It only reads the run's files and takes no lock, so the run may go on meanwhile.
    """
    path = out or folder / REPORT
    # This also keeps a slip from replacing the journal or the model.
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise S4Error(f"the report needs a file whose name ends in .html, not {path}")
    state = read_state(folder)

    from s4ext.report.page import render

    page = render(state)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, page)
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise S4Error(f"cannot write {path} ({error.strerror}): pass another --out") from None
    return path
