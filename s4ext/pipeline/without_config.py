"""What the command line and Python share of a run that has a budget and no config."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from numbers import Number
from pathlib import Path
from typing import Any

from s4ext.config.choosing import chosen_settings
from s4ext.config.schema import CommonConfig
from s4ext.data.load import shape_of_data
from s4ext.pipeline.files import Record
from s4ext.pipeline.preparation import data_source
from s4ext.pipeline.progress import Progress
from s4ext.space.values import is_collection
from s4ext.validation import validated
from s4ext.yaml_text import as_yaml


def chosen_config(settings: Record, progress: Progress, source: Any = None) -> Record:
    """The `settings`, completed for the data and shown as YAML. `source` is as for `run_job`."""
    data = shape_of_data(_named_data(settings) if source is None else source)
    chosen = chosen_settings(settings, data)
    shown = {key: own if key == "data" else _plain(own) for key, own in chosen.items()}
    colour = "grey" if data.channels == 1 else "colour"
    about = f"{data.classes:,} classes of {colour} images, typically {data.side:,} px"
    progress.say(f"# The config, chosen for {about}\n{as_yaml(shown)}")
    return chosen


def default_folder(settings: Record, params: object, macs: object) -> Path:
    """Such as runs/photos-200k. Another budget has another family, so it could reuse nothing."""
    path = Path(_named_data(settings))
    name = (path.stem if path.is_file() else path.name).rpartition(":")[2]
    limits = [f"{params}"] * (params is not None) + [f"{macs}-macs"] * (macs is not None)
    return Path("runs", "-".join([name, *limits]))


def _named_data(settings: Record) -> str:
    return data_source(validated(CommonConfig, {"data": settings.get("data")}))


def _plain(value: Any) -> Any:
    """As a user would write it. `--set` gives numbers as text, and Python may give NumPy's."""
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    if is_collection(value):
        return list(map(_plain, value))
    if value is None or isinstance(value, bool):
        return value
    with suppress(ValueError):
        if isinstance(number := json.loads(str(value)), Number):
            return number
    return str(value)
