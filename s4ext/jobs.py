"""Whole jobs from Python, as the command line does them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from s4ext.config.reading import overridden, read_settings
from s4ext.errors import S4Error, S4Warning
from s4ext.pipeline.job import run_job
from s4ext.pipeline.progress import Progress, Silent
from s4ext.ranks import joined
from s4ext.report import write_report


def run(
    config: str | os.PathLike[str] | Mapping[str, Any] = "demo",
    *,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Move a space within its budget, search it and retrain the winner, as `s4ext run` does.

    Calling it again resumes, or redoes only what a changed setting affects. Progress goes to the
    logger "s4ext". Under torchrun it makes its own process group, and every rank gets the result.

    Args:
        config: a YAML file, a preset's name, or a dict of the same settings.
        data: anything that `load_data` takes. The default is the config's.
        out: the run's folder. The default is `runs/` and the config's name. A dict has none.
        seed: in place of the config's.
        device: in place of the config's: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        The contents of `result.json`. If the final model is no better than chance, its "failure"
        says so, and so does an `S4Warning`.

    Raises:
        S4Error: for a mistake in the config, the data or the folder.

    Example:
        >>> result = s4ext.run("small-vit", data="photos", out="runs/photos")
        >>> model = s4ext.load_model("runs/photos")
    """
    if not isinstance(config, str | os.PathLike | Mapping):
        raise S4Error(f"config is a file, a preset's name or a dict, not {type(config).__name__}")
    if out is None:
        if isinstance(config, Mapping):
            raise S4Error("a dict has no name to call the run's folder by: pass out")
        out = Path("runs", Path(config).stem)
    folder, flags = Path(out).expanduser(), {"seed": seed, "device": device and str(device)}
    with joined() as ranks:
        with ranks.together():
            settings = config if isinstance(config, Mapping) else read_settings(os.fspath(config))
        settings = overridden(dict(settings), (), flags)
        if isinstance(data := settings.get("data") if data is None else data, str | os.PathLike):
            settings["data"], data = os.fspath(data), None
        else:
            settings["data"] = None
        result = run_job(settings, folder, Progress() if ranks.is_first else Silent(), ranks, data)
    if ranks.is_first:
        write_report(folder)
    if result.get("failure"):
        warnings.warn(result["failure"], S4Warning, stacklevel=2)
    return result
