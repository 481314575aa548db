"""Lets the command that began a run resume it, though training's defaults have changed since."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from s4ext.run import files
from s4ext.run.journal import read_header

Sections = dict[str, dict[str, Any]]

_CHANGED = ("epochs", "warmup", "flip")


def former_defaults(folder: Path) -> Sections:
    """What an older run in this folder used for the settings whose defaults have changed."""
    path = folder / files.JOURNAL
    if not (path.is_file() and (header := read_header(path))):
        return {}
    stored = {name: header["config"][name] for name in ("train", "retrain")}
    return {
        name: {key: section[key] for key in _CHANGED}
        for name, section in stored.items()
        # Runs have recorded this setting since the change.
        if "min_steps" not in section
    }


def on_top_of(defaults: Sections, settings: dict[str, Any]) -> dict[str, Any]:
    """A section that holds no settings is left for the schema to refuse."""
    return settings | {
        name: section | (settings.get(name) or {})
        for name, section in defaults.items()
        if isinstance(settings.get(name), dict | None)
    }
