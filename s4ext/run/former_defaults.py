"""Lets the command that began a run resume it, though training's defaults have changed since."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from s4ext.run import files
from s4ext.run.journal import read_header

_CHANGED = ("epochs", "warmup", "flip")


def with_former_defaults(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The settings, and for those that they leave out, what an older run in `folder` used."""
    path = folder / files.JOURNAL
    if not (path.is_file() and (header := read_header(path))):
        return settings
    for name in ("train", "retrain"):
        stored, section = header["config"][name], settings.get(name) or {}
        # Runs record `min_steps` since the defaults changed.
        if "min_steps" not in stored and isinstance(section, dict):
            settings = settings | {name: {key: stored[key] for key in _CHANGED} | section}
    return settings
