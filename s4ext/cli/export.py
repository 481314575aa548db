"""`s4ext export`"""

import json as json_text
import os
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from s4ext.cli import options
from s4ext.cli.output import console, print_json, print_sections, table
from s4ext.config.digits import percent
from s4ext.errors import S4Error, S4Warning
from s4ext.pipeline import files
from s4ext.pipeline.wording import counted, export_flags
from s4ext.times import time_text

if TYPE_CHECKING:
    from s4ext.supernet import Model, Supernet

_SOURCE_HELP = f"A run's folder, for its final model. With --subnet: {options.SUPERNET_HELP}"
_SUBNET_HELP = f"Export this subnet's inherited weights. {options.SUBNETS_HELP} Or JSON itself."
_FORMAT_HELP = "safetensors, pt2 (torch.export) or onnx. Repeatable."
_RESIZE_HELP = "Whether pt2 and onnx take images of any size, or only the model's own."
_INT8_HELP = "Also write a quantised ONNX file, and score and time it beside the float one."
_DATA_HELP = "The images that calibrate and score --int8."
_IMAGES = 2000


def export(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help=_SOURCE_HELP)],
    subnet: Annotated[str | None, typer.Option(metavar="FILE|JSON", help=_SUBNET_HELP)] = None,
    space: options.SpaceYaml = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the files go.", show_default="SOURCE/export"),
    ] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", metavar="NAME", help=_FORMAT_HELP, show_default="all"),
    ] = None,
    resize: Annotated[bool, typer.Option(help=_RESIZE_HELP)] = True,
    int8: Annotated[bool, typer.Option("--int8", help=_INT8_HELP)] = False,
    data: Annotated[
        str | None, typer.Option(metavar="FOLDER", help=_DATA_HELP, show_default="SOURCE's")
    ] = None,
    no_labels: options.NoLabels = False,
    images: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most to score.", show_default=str(_IMAGES)),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files of the same names.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Write a model as safetensors, as a torch.export program and as ONNX, also in int8."""
    for name, given in (("--data", data), ("--no-labels", no_labels), ("--images", images)):
        if given not in (None, False) and not int8:
            raise S4Error(f"{name} is for --int8: add that, or leave it out")

    from s4ext.cli.bars import Bars
    from s4ext.export.folder import check_int8_export, export_model
    from s4ext.pipeline.export_data import export_data
    from s4ext.pipeline.folder import load_model
    from s4ext.pipeline.saved import open_supernet

    source, saved = source.expanduser(), None
    if subnet is not None:
        saved = open_supernet(source, space)
        model = _extracted(saved.supernet, subnet)
    elif space is not None or _is_supernet(source):
        raise S4Error(f"{source} is a supernet: name the subnet to export with --subnet")
    else:
        model = load_model(source)
    folder = out or (source if source.is_dir() else source.parent) / "export"
    write = partial(
        export_model, model, folder, formats or None, resize=resize, overwrite=overwrite
    )
    if int8:
        check_int8_export(model, folder, formats or None, resize=resize, overwrite=overwrite)
        with Bars() as progress:
            found = export_data(model, saved or source, data, not no_labels, progress)
            progress.advance("Trace and quantise")
            scoring = partial(progress.advance, "Score both files")
            paths = write(int8=True, data=found, images=images or _IMAGES, on_progress=scoring)
    else:
        with console(stderr=True).status("Tracing and checking the model"):
            paths = write()
        _warn_if_timed_in_int8(source)
    figures = json_text.loads(paths["comparison"].read_bytes()) if int8 else None
    if json:
        files_by_name = {name: str(path) for name, path in paths.items()}
        print_json(files_by_name | ({"figures": figures} if figures else {}))
    else:
        weights = "its trained weights" if subnet is None else "the weights that it inherits"
        print_sections(
            f"Exported {model.subnet} with {weights}:",
            "\n".join(map(str, paths.values())),
            *(_comparison(figures) if figures else ()),
        )


def _warn_if_timed_in_int8(source: Path) -> None:
    # A damaged record takes nothing from the export.
    with suppress(S4Error):
        if source.is_dir() and export_flags((files.read_result(source) or {}).get("latency")):
            message = "this run's latency is that of the int8 file, which needs --int8"
            warnings.warn(message, S4Warning, stacklevel=2)


def _comparison(figures: dict[str, Any]) -> tuple[Table, str]:
    columns, images = ("Accuracy", "Time", "Size"), figures["images"]
    made = table("In ONNX Runtime", "Type", *columns, numeric=columns)
    for name in ("fp32", "int8"):
        own = figures[name]
        # With tenths at any number of images, since the two are compared on the same ones.
        accuracy = "not measured" if own["accuracy"] is None else f"{own['accuracy']:.1%}"
        made.add_row(
            name, accuracy, time_text(own["microseconds"]), f"{own['bytes'] / 1e6:,.2f} MB"
        )
    on = counted(images, f"{figures['split']} image") if images else "made-up patterns"
    lines = [f"On {on}, int8 moves the outputs by {figures['error']:.1%} of their size."]
    if figures["agreement"] is not None:
        lines[0] += f" The top class agrees on {percent(figures['agreement'], images)}."
    if images and figures["int8"]["accuracy"] is None:
        lines.append("Accuracy needs images with labels, and a model with classes.")
    calibrating = figures["calibration_images"]
    on = counted(calibrating, "other image") if calibrating else "made-up patterns"
    speed = figures["fp32"]["microseconds"] / figures["int8"]["microseconds"]
    lines += [
        f"It was calibrated on {on}.",
        f"It runs at {speed:.2f} times the speed here, for one image on "
        f"{counted(figures['threads'], 'thread')}.",
    ]
    return made, "\n".join(lines)


def _is_supernet(source: Path) -> bool:
    if source.is_file():
        return source.name == files.SUPERNET or source.suffix == ".pth"
    return (source / files.SUPERNET).exists() and not (source / files.MODEL).exists()


def _extracted(supernet: "Supernet", subnet: str) -> "Model":
    from s4ext.config.subnet_file import parse_one_subnet, read_one_subnet

    if subnet.lstrip().startswith(("{", "[")) and not os.path.isfile(subnet):
        return supernet.extract(parse_one_subnet(subnet, "--subnet", supernet.steps))
    return supernet.extract(read_one_subnet(Path(subnet), supernet.steps))
