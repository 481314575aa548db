"""`s4ext profile`"""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from s4ext.cli import options
from s4ext.cli.output import print_json, print_sections, table
from s4ext.errors import S4Error
from s4ext.pipeline import files
from s4ext.pipeline.wording import target_text
from s4ext.times import time_text

if TYPE_CHECKING:
    from s4ext.config.schema import TargetConfig
    from s4ext.space import SearchSpace

_SOURCE_HELP = "A config or a preset; a supernet's or a run's folder; or a model to shrink."
_INT8_HELP = "Time the int8 export, in ONNX Runtime."


def _option(metavar: str, text: str, default: str | bool = False) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=default)


def profile(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE_HELP)],
    out: Annotated[Path, _option("FILE", "Where the table goes.", True)] = Path("latency.json"),
    runtime: options.Runtime = None,
    int8: Annotated[bool, typer.Option("--int8", help=_INT8_HELP)] = False,
    device: Annotated[str | None, _option("NAME", "cpu, cuda or cuda:N.", "cpu")] = None,
    batch_size: Annotated[int | None, _option("N", "The images in a call.", "1")] = None,
    threads: Annotated[int | None, _option("N", "Those of a call.", "PyTorch's")] = None,
    data: Annotated[str | None, _option("FOLDER", "Gives a config its channels.")] = None,
    space: options.SpaceYaml = None,
    image_size: Annotated[int | None, _option("N", "A model's, as for shrink.")] = None,
    architecture: Annotated[str | None, _option("NAME", "A checkpoint's, as for shrink.")] = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Time a space's steps on this machine, for a search under --latency on any other."""
    from s4ext.cli.bars import Bars
    from s4ext.cli.origins import naming_origins
    from s4ext.pipeline.latency import new_table

    _check_writable(out := out.expanduser())
    flags: dict[str, object] = {"target.runtime": runtime, "target.device": device}
    flags |= {"target.batch_size": batch_size, "target.threads": threads}
    flags["target.dtype"] = "int8" if int8 else None
    kind = _kind_of(source, space)
    for name, given, owner in (
        ("--data", data, "config"),
        ("--image-size", image_size, "model"),
        ("--architecture", architecture, "model"),
    ):
        if given is not None and kind != owner:
            raise S4Error(f"{name} is for a {owner}, and {source} is a {kind}: leave it out")
    if kind == "config":
        with naming_origins(source, overrides, {"data": data}):
            target, searched, moves = _of_config(source, overrides, flags | {"data": data})
    elif kind == "supernet":
        from s4ext.pipeline.saved import open_supernet

        saved = open_supernet(Path(source), space)
        target, searched, moves = _target(overrides, flags, saved.settings), saved.supernet.space, 0
    else:
        from s4ext.pipeline.shrink_preparation import timed_space

        target, moves = _target(overrides, flags, {}), 0
        searched = timed_space(source, architecture, image_size)
    with Bars() as progress:
        made = new_table(target, searched, progress, moves)
    made.save(out)
    if json:
        print_json(made.to_dict())
    else:
        option = "--set target.table=" if kind == "config" else "--latency-table "
        _print(made.to_dict(), option + shlex.quote(str(out)))


def _kind_of(source: str, space: Path | None) -> str:
    from s4ext.config.presets import presets

    path = Path(source).expanduser()
    holds = any((path / name).exists() for name in (files.SUPERNET, files.JOURNAL))
    if space or holds or path.name == files.SUPERNET:
        return "supernet"
    return "config" if source in presets() or path.suffix.lower() in (".yaml", ".yml") else "model"


def _of_config(
    source: str, overrides: list[str] | None, flags: dict[str, object]
) -> tuple["TargetConfig", "SearchSpace", int]:
    from s4ext.cli.space import start_space
    from s4ext.pipeline.preparation import open_pretrained

    config = options.load_config(source, overrides, **flags)
    # One move at least, so that `s4ext space` can list the neighbours.
    return config.target, start_space(config, open_pretrained(config)), max(config.explore.moves, 1)


def _target(
    overrides: list[str] | None, flags: dict[str, object], saved: dict[str, Any]
) -> "TargetConfig":
    from s4ext.config.schema import CommonConfig
    from s4ext.validation import validated

    settings = options.load_settings(None, overrides, flags, {"target": saved.get("target", {})})
    options.refuse_unused(overrides, list(settings.keys() - {"target"}), "only target.* has any")
    return validated(CommonConfig, settings).target


def _check_writable(out: Path) -> None:
    """Before the minutes of timing."""
    from s4ext.latency import LatencyTable

    nearest = next(folder for folder in out.absolute().parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise S4Error(f"cannot write in {nearest}: pass another --out")
    if out.exists():
        try:
            LatencyTable.load(out)
        except S4Error:
            raise S4Error(
                f"{out} exists, and is no latency table that can be read: move it away, or pass "
                "another --out"
            ) from None


def _print(contents: dict[str, Any], argument: str) -> None:
    figures = ("Predicted", "Measured")
    models = table("Calibration", "Model", *figures, numeric=figures)
    for number, own in enumerate(contents["calibration"]):
        times = (time_text(own[figure.lower()]) for figure in figures)
        models.add_row("random" if number else "largest", *times)
    steps = sum(len(kind["timed"]) for kind in contents["steps"].values())
    target = target_text(contents["target"] | {"machine": contents["machine"]})
    print_sections(
        models,
        f"Timed {steps} steps in {target}.\nTo search with them, pass {argument}",
    )
