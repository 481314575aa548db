"""Writes to the terminal. Markup is off, so paths and names from the user stay as they are."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from s4ext.errors import S4Error
from s4ext.run.wording import values_text


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def table(title: str, *columns: str, numeric: tuple[str, ...] = ()) -> Table:
    """A table with these column headers, or with none, for 'name, value' rows."""
    made = Table(
        title=title,
        title_justify="left",
        title_style="bold",
        min_width=len(title),
        box=box.SIMPLE_HEAD if columns else None,
        show_header=bool(columns),
        show_edge=False,
    )
    for name in columns or ("", ""):
        made.add_column(name, justify="right" if name in numeric else "left", overflow="fold")
    return made


def candidates_table(title: str, scored: list[dict[str, Any]], score: str = "score") -> Table:
    figures = ("Parameters", "MACs", "Accuracy")
    made = table(title, *scored[0]["subnet"], *figures, numeric=figures)
    for row in scored:
        choices = map(values_text, row["subnet"].values())
        made.add_row(*choices, f"{row['params']:,}", f"{row['macs']:,}", f"{row[score]:.2%}")
    return made


def print_sections(*sections: Table | str) -> None:
    out = console()
    for position, section in enumerate(sections):
        if position:
            out.print()
        out.print(section, soft_wrap=isinstance(section, str))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def complain(level: str, message: str) -> None:
    label = (f"{level}: ", "bold red" if level == "error" else "bold yellow")
    console(stderr=True).print(Text.assemble(label, message), soft_wrap=True)


def exit_status(error: Exception) -> int:
    """2 after a user's mistake, and 1 if the machine fails, as a full disk does."""
    return 2 if isinstance(error, S4Error) else 1


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    complain("warning", str(message))
