"""Writes to the terminal. Markup is off, so paths and names from the user stay as they are."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from s4ext.config.digits import percent
from s4ext.errors import S4Error
from s4ext.pipeline.wording import baseline_text, class_rows, values_text

_MOST_CLASSES = 10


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


def candidates_table(title: str, scored: list[dict[str, Any]], images: int) -> Table:
    figures = ("Params", "MACs", "Accuracy", "Balanced")
    made = table(title, *scored[0]["subnet"], *figures, numeric=figures)
    made.collapse_padding, made.pad_edge = True, False
    for row in scored:
        choices = map(values_text, row["subnet"].values())
        shares = (percent(row[name], images) for name in ("accuracy", "balanced_accuracy"))
        made.add_row(*choices, f"{row['params']:,}", f"{row['macs']:,}", *shares)
    return made


def by_class_sections(
    title: str, figures: dict[str, Any], class_names: list[str]
) -> list[Table | str]:
    """The least accurate classes, and what guessing scores."""
    rows = class_rows(figures, class_names)
    if len(rows) > _MOST_CLASSES:
        title += f": the lowest {_MOST_CLASSES} of {len(rows):,}"
    made = table(title, "Class", "Images", "Accuracy", numeric=("Images", "Accuracy"))
    for name, images, accuracy in rows[:_MOST_CLASSES]:
        made.add_row(name, f"{images:,}", percent(accuracy, images))
    return [made, baseline_text(figures, class_names)]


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
