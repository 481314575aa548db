"""`s4ext export`"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from s4ext.cli import options
from s4ext.cli.output import console, print_json, print_sections
from s4ext.errors import S4Error
from s4ext.pipeline import files

if TYPE_CHECKING:
    from s4ext.supernet import Model

_SOURCE_HELP = f"A run's folder, for its final model. With --subnet: {options.SUPERNET_HELP}"
_SUBNET_HELP = f"Export this subnet's inherited weights. {options.SUBNETS_HELP} Or JSON itself."
_FORMAT_HELP = "safetensors, pt2 (torch.export) or onnx. Repeatable."
_RESIZE_HELP = "Whether pt2 and onnx take images of any size, or only the model's own."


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
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files of the same names.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Write a model as safetensors, as a torch.export program and as ONNX."""
    from s4ext.export import export_model
    from s4ext.pipeline.folder import load_model

    source = source.expanduser()
    if subnet is not None:
        model = _extracted(source, space, subnet)
    elif space is not None or _is_supernet(source):
        raise S4Error(f"{source} is a supernet: name the subnet to export with --subnet")
    else:
        model = load_model(source)
    folder = out or (source if source.is_dir() else source.parent) / "export"
    with console(stderr=True).status("Tracing and checking the model"):
        paths = export_model(model, folder, formats or None, resize=resize, overwrite=overwrite)
    if json:
        print_json({name: str(path) for name, path in paths.items()})
    else:
        weights = "its trained weights" if subnet is None else "the weights that it inherits"
        print_sections(
            f"Exported {model.subnet} with {weights}:", "\n".join(map(str, paths.values()))
        )


def _is_supernet(source: Path) -> bool:
    if source.is_file():
        return source.name == files.SUPERNET or source.suffix == ".pth"
    return (source / files.SUPERNET).exists() and not (source / files.MODEL).exists()


def _extracted(source: Path, space: Path | None, subnet: str) -> "Model":
    from s4ext.config.subnet_file import parse_one_subnet, read_one_subnet
    from s4ext.pipeline.saved import open_supernet

    supernet = open_supernet(source, space).supernet
    if subnet.lstrip().startswith(("{", "[")) and not os.path.isfile(subnet):
        return supernet.extract(parse_one_subnet(subnet, "--subnet", supernet.steps))
    return supernet.extract(read_one_subnet(Path(subnet), supernet.steps))
