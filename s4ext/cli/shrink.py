"""`s4ext shrink`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from s4ext.cli import options

_MODEL_HELP = "A timm name, a Hugging Face repository, a model's folder or a checkpoint."
_SIZE_HELP = "The most {}: a size such as {}, or a share of the original's such as 50%."
_IMAGE_SIZE_HELP = (
    "Fix the images' side. Else it is the model's, or less under --macs or --latency."
)


def _option(metavar: str, text: str, default: str | bool = False) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=default)


def shrink(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    data: Annotated[str | None, _option("FOLDER", "The images, with labels or without.")] = None,
    params: Annotated[str | None, _option("SIZE", _SIZE_HELP.format("parameters", "10M"))] = None,
    macs: Annotated[str | None, _option("SIZE", _SIZE_HELP.format("multiply-adds", "2G"))] = None,
    latency: options.Latency = None,
    runtime: options.Runtime = None,
    latency_dtype: options.LatencyDtype = None,
    latency_table: options.LatencyTableFile = None,
    image_size: Annotated[int | None, _option("N", _IMAGE_SIZE_HELP)] = None,
    out: Annotated[Path | None, _option("DIR", "The run's folder.", "runs/MODEL-shrunk")] = None,
    epochs: Annotated[int | None, _option("N", "Of distillation, or 0.", "minutes' worth")] = None,
    no_labels: options.NoLabels = False,
    architecture: Annotated[
        str | None, _option("NAME", "The model that a checkpoint was trained from.")
    ] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    overrides: options.Overrides = None,
    rank_timeout: options.RankTimeout = options.RANK_TIMEOUT,
    json: options.Json = False,
) -> None:
    """Find the best small model within a pretrained one.

    Repeat the command to resume. Another budget in the same folder reuses the statistics.
    """
    from s4ext.cli.launch import launched
    from s4ext.cli.summary import conclude
    from s4ext.pipeline.shrink_job import default_folder, shrink_job

    folder = out.expanduser() if out else default_folder(model)
    flags: dict[str, object] = {"model": model, "architecture": architecture, "data": data}
    flags |= {"budget.params": params, "budget.macs": macs, "image_size": image_size}
    flags |= {"budget.latency": latency, "target.runtime": runtime, "target.table": latency_table}
    flags |= {"epochs": epochs, "seed": seed, "device": device, "evaluate.dtype": dtype}
    flags["target.dtype"] = latency_dtype
    flags["labels"] = False if no_labels else None
    with launched(rank_timeout, folder) as (ranks, progress):
        with ranks.together():
            settings = options.load_settings(None, overrides, flags, {})
            options.refuse_idle_target(settings, overrides, runtime, latency_dtype, latency_table)
        result = shrink_job(settings, folder, progress, ranks)
    if not ranks.is_first:
        return
    conclude(result, folder, json)
