"""Lets the command that began a run resume it, though defaults have changed since."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from s4ext.pipeline import files
from s4ext.pipeline.journal import read_header

Sections = dict[str, dict[str, Any]]

_TRAINING = ("epochs", "warmup", "flip")
# The demo's preset named a back end.
_CHANGED = {"train": _TRAINING, "retrain": _TRAINING, "evaluate": ("backend",)}


def former_defaults(folder: Path) -> Sections:
    """What an older run in this folder used for the settings whose defaults have changed."""
    path = folder / files.JOURNAL
    if not (path.is_file() and (header := read_header(path))):
        return {}
    stored = header["config"]
    # Runs have recorded this setting since the change.
    if "min_steps" in stored["train"]:
        return {}
    return {name: {key: stored[name][key] for key in keys} for name, keys in _CHANGED.items()}


def on_top_of(defaults: Sections, settings: dict[str, Any]) -> dict[str, Any]:
    """A section that holds no settings is left for the schema to refuse."""
    return settings | {
        name: section | (settings.get(name) or {})
        for name, section in defaults.items()
        if isinstance(settings.get(name), dict | None)
    }
