"""Loads what a run was for."""

from __future__ import annotations

import warnings
from contextlib import suppress
from os import PathLike
from pathlib import Path

from s4ext.errors import S4Error, S4Warning
from s4ext.pipeline.files import JOURNAL, MODEL, read_result
from s4ext.supernet import Model


def load_model(run_folder: str | PathLike[str]) -> Model:
    """A run's final model: a plain `nn.Module`, on the CPU and in evaluation mode."""
    folder = Path(run_folder).expanduser()
    if folder.is_file():
        raise S4Error(f"{folder} is a file: pass the run's folder")
    if (folder / JOURNAL).exists() and not (folder / MODEL).exists():
        if (result := read_result(folder)) and result["best"] is None:
            raise S4Error(
                f"the run in {folder} has no final model, since nothing in its last space fits the "
                "budget: run with explore.method s3-backtrack or s4"
            )
        raise S4Error(
            f"the run in {folder} has no final model yet: repeat its command to finish it"
        )
    result = None
    # A damaged result takes nothing from the model.
    with suppress(S4Error):
        result = read_result(folder)
    if result and result.get("failure"):
        message = f"the run in {folder} failed: its final model is no better than chance"
        warnings.warn(message, S4Warning, stacklevel=2)
    return Model.load(folder)
