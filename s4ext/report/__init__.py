"""A run's report: one HTML file that needs nothing else.

`record` reads the folder, `tables` and `plots` say what to show, `drawing` makes SVG of the plots,
and `page` fills the templates. Importing this file loads neither matplotlib nor jinja2.
"""

from __future__ import annotations

from pathlib import Path

from s4ext.errors import S4Error
from s4ext.pipeline.files import write_whole
from s4ext.report.record import read_run

__all__ = ["REPORT", "write_report"]

REPORT = "report.html"


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Write the report of a run or a shrink, finished or not.

    It only reads the folder and takes no lock, so the run may go on meanwhile.

    Args:
        folder: The run's folder.
        out: The `.html` file to write. By default it is `report.html` in the folder.

    Returns:
        The page's path.

    Raises:
        S4Error: If the folder holds no run, or the page cannot be written there.
    """
    path = Path(out or Path(folder, REPORT))
    # This also keeps a slip from replacing the journal or the model.
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise S4Error(f"the report needs a file whose name ends in .html, not {path}")
    run = read_run(Path(folder))

    from s4ext.report.page import render

    page = render(run)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, page)
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise S4Error(f"cannot write {path} ({error.strerror}): pass another --out") from None
    return path
