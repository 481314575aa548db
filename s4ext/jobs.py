"""Whole jobs from Python, as the command line does them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from s4ext.config.reading import overridden, read_settings
from s4ext.errors import S4Error, S4Warning
from s4ext.pipeline import without_config
from s4ext.pipeline.job import run_job
from s4ext.pipeline.progress import Progress, Silent
from s4ext.pipeline.shrink_job import default_folder, shrink_job
from s4ext.ranks import joined
from s4ext.report import write_report


def run(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    params: float | str | None = None,
    macs: float | str | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Move a space within its budget, search it and retrain the winner, as `s4ext run` does.

    Calling it again resumes, or redoes only what a changed setting affects. Progress goes to the
    logger "s4ext". Under torchrun it makes its own process group, and every rank gets the result.

    Args:
        config: a YAML file, a preset's name, or a dict of the same settings. Without it, one is
            chosen for the data and the budget, and logged. With no budget either, the demo runs.
        data: anything that `load_data` takes. The default is the config's.
        params: the most parameters, such as "200k", in place of any config's.
        macs: the most multiply-adds for an image, likewise.
        out: the run's folder. The default is `runs/` and the config's name, or else the data's name
            and the budget. A dict has no name, and nor has data that is no path.
        seed: in place of the config's.
        device: in place of the config's: "auto", "cpu", "cuda" or "cuda:N".
        settings: what `--set` would change, as in `{"train.epochs": 3}`.

    Returns:
        The contents of `result.json`. If the final model is no better than chance, its "failure"
        says so, and so does an `S4Warning`.

    Raises:
        S4Error: for a mistake in the config, the data or the folder.

    Example:
        >>> result = s4ext.run(data="photos", params="200k", out="runs/photos")
        >>> model = s4ext.load_model("runs/photos")
    """
    if not isinstance(config, str | os.PathLike | Mapping | None):
        raise S4Error(f"config is a file, a preset's name or a dict, not {type(config).__name__}")
    _check_settings(settings)
    if config is None and params is None and macs is None:
        config = "demo"
    flags: dict[str, object] = {"budget.params": params, "budget.macs": macs, "seed": seed}
    flags["device"] = device and str(device)
    with joined() as ranks:
        progress = Progress() if ranks.is_first else Silent()
        with ranks.together():
            if isinstance(config, str | os.PathLike):
                given = read_settings(os.fspath(config))
            else:
                given = dict(config or {})
            given = overridden(overridden(given, (), settings or {}), (), flags)
            if isinstance(data := given.get("data") if data is None else data, str | os.PathLike):
                given["data"], data = os.fspath(data), None
            else:
                given["data"] = None
            if out is not None:
                folder = Path(out).expanduser()
            elif isinstance(config, str | os.PathLike):
                folder = Path("runs", Path(config).stem)
            elif config is None and data is None:
                folder = without_config.default_folder(given, params, macs)
            else:
                nameless = "data that is no path" if config is None else "a dict"
                raise S4Error(f"{nameless} has no name to call the run's folder by: pass out")
            if config is None:
                given = without_config.chosen_config(given, progress, data)
        result = run_job(given, folder, progress, ranks, data)
    if ranks.is_first:
        write_report(folder)
    if result.get("failure"):
        warnings.warn(result["failure"], S4Warning, stacklevel=2)
    return result


def shrink(
    model: Any,
    data: Any,
    *,
    params: float | str | None = None,
    macs: float | str | None = None,
    latency: str | None = None,
    image_size: int | None = None,
    out: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    labels: bool | None = None,
    architecture: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Find the best small model within a pretrained one, as `s4ext shrink` does.

    It resumes, reuses, logs and runs under torchrun as `run` does.

    Args:
        model: a name, a folder, a checkpoint, a state dict or a module, as for `Pretrained`.
        data: anything that `load_data` takes, with labels or without.
        params: the most parameters: a size such as "10M", or a share such as "50%" or 0.5.
        macs: the most multiply-adds for an image, in the same forms.
        latency: the most time, such as "20ms" or "50%", on the `target.*` of `settings`. Give at
            least one of these three limits.
        image_size: fixes the side of the model's input. By default it is the model's own, and
            under `macs` or `latency` the search may choose a smaller one.
        out: the run's folder. The default is `runs/NAME-shrunk`, where a module's name is "model".
        epochs: of distillation, by default some minutes' worth. 0 leaves it out.
        labels: False ignores any that the data has.
        architecture: the model that a checkpoint was trained from, if it does not record that.
        seed: picks the held-out images, and all else that is random. The default is 0.
        device: "auto", "cpu", "cuda" or "cuda:N".
        settings: those of docs/shrink.md, as in `{"explore.method": "fixed"}`.

    Returns:
        The contents of `result.json`.

    Raises:
        S4Error: if the model cannot be read, the images are too few, or a setting is wrong.
        BudgetError: if nothing meets the budget, or the original does.

    Example:
        >>> s4ext.shrink("facebook/dinov2-small", "photos", params="50%", out="small")
        >>> model = s4ext.load_model("small")
    """
    _check_settings(settings)
    given = {"model": model, "data": data, "architecture": architecture}
    named = {k: os.fspath(own) for k, own in given.items() if isinstance(own, str | os.PathLike)}
    flags = {"architecture": architecture, "budget.params": params, "budget.macs": macs} | named
    flags |= {"image_size": image_size, "epochs": epochs, "labels": labels, "seed": seed}
    flags |= {"budget.latency": latency, "device": device and str(device)}
    config = overridden(overridden({}, (), settings or {}), (), flags)
    folder = default_folder(named.get("model")) if out is None else Path(out).expanduser()
    with joined() as ranks:
        progress = Progress() if ranks.is_first else Silent()
        objects = (None if name in named else given[name] for name in ("model", "data"))
        result = shrink_job(config, folder, progress, ranks, *objects)
    if ranks.is_first:
        write_report(folder)
    return result


def _check_settings(settings: object) -> None:
    if not isinstance(settings, Mapping | None):
        raise S4Error(f"settings is a dict, not {type(settings).__name__}")
