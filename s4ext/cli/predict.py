"""`s4ext predict`"""

import json as json_text
import re
import sys
from collections.abc import Iterable, Iterator
from csv import writer
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from s4ext.cli import options
from s4ext.cli.output import complain
from s4ext.errors import S4Error
from s4ext.pipeline.wording import visible

if TYPE_CHECKING:
    from s4ext.prediction import Prediction

FORMAT = 1

_MODEL_HELP = "A run's folder, or that of a saved or exported model."
_IMAGES_HELP = "Image files, or folders or zips of them."
# A spreadsheet would run such a cell as a formula. A signed number is none.
_FORMULA = re.compile(r"(?![+-][\d.]+$)\s*[=+\-@]")


def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGES...", help=_IMAGES_HELP)],
    top: Annotated[int, typer.Option(metavar="N", min=1, help="Classes for each image.")] = 3,
    device: options.Device = None,
    json: options.Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print the result as CSV.")] = False,
) -> None:
    """Give the likeliest classes of image files, with their probabilities."""
    if json and csv:
        raise S4Error("pass either --json or --csv, not both")

    from s4ext.devices import named_device
    from s4ext.pipeline.folder import load_model
    from s4ext.prediction import predictions

    loaded = load_model(options.model_folder(model))
    loaded.to(named_device(device or "auto"))
    found = predictions(loaded, [path.expanduser() for path in images], top)
    unreadable: list[str] = []
    found = _complaining(found, unreadable)
    if csv:
        _print_csv(found, min(top, loaded.family.num_classes))
    else:
        (_print_json if json else _print_lines)(found)
    if unreadable:
        raise S4Error(f"{len(unreadable):,} of the files could not be read, and got no classes")


def _complaining(found: Iterable["Prediction"], unreadable: list[str]) -> Iterator["Prediction"]:
    for each in found:
        if each.problem:
            complain("warning", visible(each.problem))
            unreadable.append(each.image)
        yield each


def _print_lines(found: Iterable["Prediction"]) -> None:
    for each in found:
        classes = ", ".join(f"{name} {share:.1%}" for name, share in each.classes)
        print(visible(f"{each.image}: {classes or 'unreadable'}"))


def _print_csv(found: Iterable["Prediction"], top: int) -> None:
    endings = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    header = ["image", *(name + end for end in endings for name in ("class", "probability"))]
    rows = writer(sys.stdout, lineterminator="\n")
    rows.writerow(header)
    for each in found:
        # Behind ./ a path is no formula, and still leads to its file.
        row = [_cell(each.image, "./")]
        for name, share in each.classes:
            row += [_cell(name, "'"), f"{share:.6f}"]
        rows.writerow(row + [""] * (len(header) - len(row)))


def _print_json(found: Iterable["Prediction"]) -> None:
    print(f'{{"format": {FORMAT}, "predictions": [', end="")
    for number, each in enumerate(found):
        classes = [{"class": name, "probability": round(share, 6)} for name, share in each.classes]
        record = {"image": each.image, "classes": classes, "problem": each.problem}
        print(",\n" if number else "\n", json_text.dumps(record), end="")
    print("\n]}")


def _cell(text: str, guard: str) -> str:
    return visible(guard + text if _FORMULA.match(text) else text)
