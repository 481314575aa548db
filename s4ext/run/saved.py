"""Opens a saved supernet for the stage commands, and loads images to go with it."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from s4ext.data import Data, load_data
from s4ext.data.statistics import data_digest
from s4ext.errors import S4Error, S4Warning, check_format
from s4ext.families import Family
from s4ext.run import files
from s4ext.run.config_file import read_settings
from s4ext.run.journal import read_header
from s4ext.run.progress import Progress
from s4ext.supernet import Supernet

_SUPERNET_FILE = Path(files.SUPERNET).name


@dataclass(frozen=True)
class Saved:
    supernet: Supernet
    settings: dict[str, Any]
    """The data, seed and budget that it was trained with, if an s4ext command trained it.

    The seed picks the validation images. Another would score on some that were trained on.
    """
    data_digest: str | None = None
    """Of the splits that it was trained with, if that is on record."""

    def warn_if_seen(self, data: Data, split: str) -> None:
        """One more image, or another seed, changes all that is held out."""
        if split not in data.held_out or self.data_digest == data_digest(data):
            return
        cause = (
            "the images or the seed are not those of the supernet's training"
            if self.data_digest
            else "there is no record of what the supernet's training held out"
        )
        warnings.warn(
            f"{cause}, so it may have trained on these {split} images, which are a tenth of the "
            f"training split. That would flatter its scores: give the data a {split} split",
            S4Warning,
            stacklevel=2,
        )


def open_supernet(path: Path, space_yaml: Path | None) -> Saved:
    """From its folder or file, from a run's folder, or from an AutoFormer checkpoint."""
    path = path.expanduser()
    if not path.exists():
        raise S4Error(f"{path} does not exist: pass a supernet's folder, or a run's")
    if space_yaml is not None:
        if path.is_dir():
            raise S4Error(f"--space goes with an AutoFormer checkpoint, and {path} is a folder")
        return Saved(Supernet.from_autoformer(path, space_yaml.expanduser()), {})
    if path.is_file() and path.name != _SUPERNET_FILE:
        raise S4Error(
            f"{path} is not a {_SUPERNET_FILE}: if it is an AutoFormer checkpoint, pass its YAML "
            "file as --space"
        )
    folder = path.parent if path.is_file() else path
    if (folder / files.JOURNAL).exists():
        folder = _searched(folder)
    run = folder.resolve().parent.parent
    is_the_runs = (run / files.JOURNAL).exists() and not (folder / files.TRAINING).exists()
    records = run if is_the_runs else folder
    return Saved(Supernet.load(folder), _settings(records), _data_digest(records))


def record_data(folder: Path, data: Data) -> None:
    """For a training on its own. A run has this in its journal."""
    record = {"format": files.TRAINING_FORMAT, "data": data_digest(data)}
    files.write_whole(folder / files.TRAINING, json.dumps(record) + "\n")


def load_for(
    family: Family,
    source: str,
    seed: int,
    progress: Progress,
    class_names: Sequence[str] | None = None,
) -> Data:
    """With a trained network's `class_names`, labels count along those."""
    data = load_data(
        source,
        image_size=family.image_size,
        channels=family.in_chans,
        class_names=class_names,
        seed=seed,
        on_progress=partial(progress.advance, "Decode images"),
    )
    if len(data.class_names) != family.num_classes:
        raise S4Error(
            f"the supernet has {family.num_classes} classes, and {source} has "
            f"{len(data.class_names)}: pass data with the classes that it was trained on"
        )
    return data


def _searched(run: Path) -> Path:
    result = files.read_result(run)
    if not (result and result["search"]):
        example = Path(files.SUPERNET.format(number=1)).parent
        raise S4Error(
            f"the run in {run} has searched no supernet: name one, such as {run / example}"
        )
    return Path(run, result["search"]["weights"]).parent


def _data_digest(folder: Path) -> str | None:
    if header := read_header(folder / files.JOURNAL):
        return header["data"]
    try:
        record = json.loads((folder / files.TRAINING).read_bytes())
        found, digest = int(record["format"]), str(record["data"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    check_format(folder / files.TRAINING, found, files.TRAINING_FORMAT)
    return digest


def _settings(folder: Path) -> dict[str, Any]:
    path = folder / files.CONFIG
    stored = read_settings(str(path)) if path.is_file() else {}
    if not {"format", "data", "seed", "budget"} <= stored.keys():
        return {}
    return {name: stored[name] for name in ("format", "data", "seed", "budget")}
