"""A config as YAML: read from a file or a preset, with `--set` overrides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from s4ext.config.presets import presets
from s4ext.errors import S4Error, did_you_mean
from s4ext.yaml_text import MAX_NESTING, parse_yaml, read_yaml


def read_settings(source: str) -> dict[str, Any]:
    """The settings of a file, or else of the preset with that name."""
    settings = _document(source)
    if not isinstance(settings, dict):
        raise S4Error(f"{source} has no settings: write lines such as 'budget: {{params: 150k}}'")
    return settings


def overridden(
    settings: dict[str, Any], overrides: Iterable[str], flags: Mapping[str, object]
) -> dict[str, Any]:
    """A copy with each `key=value` set, and then each flag that was given."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (equals and key.strip() and key.count(".") < MAX_NESTING):
            raise S4Error(f"--set takes key=value, such as train.epochs=3, not {override!r:.60}")
        value = parse_yaml(text, f"--set {override:.60}")
        settings = _with(settings, key.strip().split("."), value)
    for key, flag in flags.items():
        if flag is not None:
            settings = _with(settings, key.split("."), flag)
    return settings


def _document(source: str) -> Any:
    path, known = Path(source).expanduser(), presets()
    if source in known and not path.is_file():
        return parse_yaml(known[source].text, source)
    if path.is_dir():
        raise S4Error(f"{source} is a folder: the config is a YAML file, and images go in --data")
    if not path.exists():
        hint = did_you_mean(source, known, "'s4ext presets' lists those")
        raise S4Error(f"{source} is neither a file nor a preset: {hint}")
    return read_yaml(path)


def _with(settings: Any, keys: list[str], value: Any) -> dict[str, Any]:
    """A copy with one value set. A YAML alias may share the original with another section."""
    settings = settings if isinstance(settings, dict) else {}
    first, *rest = keys
    return {**settings, first: _with(settings.get(first), rest, value) if rest else value}
