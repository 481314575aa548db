"""Opens a saved supernet for the stage commands, and loads images to go with it."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from s4ext.config.reading import read_settings
from s4ext.data import Data
from s4ext.data.target import Target
from s4ext.errors import S4Error, S4Warning
from s4ext.pipeline import files
from s4ext.pipeline.migration import Format1Record, format_1_record
from s4ext.pipeline.preparation import decoded
from s4ext.pipeline.progress import Progress
from s4ext.pretrained.autoformer_checkpoint import read_supernet
from s4ext.supernet import Supernet


@dataclass(frozen=True)
class Saved:
    supernet: Supernet
    settings: dict[str, Any]
    """The data, seed, budget, target and search metric that it was trained with, if known."""
    sha256: str
    store: Path | None = None
    """That of the command that trained it, if it can be written to."""
    format_1: Format1Record | None = None
    is_autoformers: bool = False
    has_labels: bool = True
    """False after a shrink that took no labels from its data."""

    def images_to_score(self, source: str, split: str, progress: Progress) -> Data:
        """None that the supernet has trained on is in a val or test split."""
        target = Target.of(self.supernet.preprocessing)
        data, is_known = self._load(source, target, split, self._own_seed, progress)
        if split in data.held_out and not is_known:
            warnings.warn(
                "there is no record of the supernet's training, so it may have trained on these "
                f"{split} images, which are a tenth of the training split. That would flatter its "
                f"scores: give the data a {split} split",
                S4Warning,
                stacklevel=2,
            )
        return data

    def images_to_train(self, source: str, seed: int, progress: Progress) -> Data:
        """What the supernet held out stays held out. The seed only places new images.

        For an AutoFormer checkpoint the classes are the data's own, and else the supernet's.
        """
        target = replace(Target.of(self.supernet.preprocessing), levels=None)
        if self.is_autoformers:
            return decoded(None, target, None, progress, source).divided(seed)
        return self._load(source, target, "val", seed, progress)[0]

    @property
    def _own_seed(self) -> int:
        return int(self.settings.get("seed", 0))

    def _load(
        self, source: str, target: Target, split: str, seed: int, progress: Progress
    ) -> tuple[Data, bool]:
        """With whether it is known what the supernet has seen."""
        supernet = self.supernet
        decode = partial(decoded, supernet.family, target, supernet.class_names, progress)
        if self.format_1:
            data, found = self.format_1.load(decode, source, split, seed, supernet.seen)
            supernet.record_training(found, None)
            return data, True
        images, seen = decode(source), supernet.seen
        if seen is None and target.is_format_1:
            return images.divided(seed, images.seen_by_format_1(seed)), False
        return images.divided(seed, seen), seen is not None


def open_supernet(path: Path, space_yaml: Path | None) -> Saved:
    """From its folder or file, from a run's folder, or from an AutoFormer checkpoint."""
    path = path.expanduser()
    if not path.exists():
        raise S4Error(f"{path} does not exist: pass a supernet's folder, or a run's")
    if space_yaml is not None:
        if path.is_dir():
            raise S4Error(f"--space goes with an AutoFormer checkpoint, and {path} is a folder")
        supernet = read_supernet(Supernet, path, space_yaml.expanduser(), None)
        digests = files.digest(path) + files.digest(space_yaml.expanduser())
        return Saved(supernet, {}, digests, is_autoformers=True)
    if path.is_file() and path.name != files.SUPERNET:
        raise S4Error(
            f"{path} is not a {files.SUPERNET}: if it is an AutoFormer checkpoint, pass its YAML "
            "file as --space"
        )
    folder = path.parent if path.is_file() else path
    header = files.read_header(folder / files.JOURNAL)
    if header and not header["command"].startswith("train"):
        folder = _searched(folder)
    run = folder.resolve().parent.parent
    is_the_runs = (run / files.JOURNAL).exists() and not (folder / files.CONFIG).exists()
    home = run if is_the_runs else folder
    supernet, header = Supernet.load(folder), files.read_header(home / files.JOURNAL) or {}
    settings = _settings(home, header)
    has_store = (home / files.JOURNAL).exists() and os.access(home / files.STORE, os.W_OK)
    return Saved(
        supernet,
        settings,
        files.digest(folder / files.SUPERNET),
        home / files.STORE if has_store else None,
        format_1_record(home, settings),
        has_labels=header.get("config", {}).get("labels", True),
    )


def _searched(run: Path) -> Path:
    result = files.read_result(run)
    if not (result and result["search"]):
        example = Path(files.NTH_SUPERNET.format(1)).parent
        raise S4Error(
            f"the run in {run} has searched no supernet: name one, such as {run / example}"
            + ("" if result else ", or repeat its command to finish it")
        )
    return Path(run, result["search"]["weights"]).parent


def _settings(folder: Path, header: files.Record) -> dict[str, Any]:
    path = folder / files.CONFIG
    stored = read_settings(str(path)) if path.is_file() else {}
    if not {"format", "data", "seed", "budget"} <= stored.keys():
        return {}
    settings = {name: stored[name] for name in ("format", "data", "seed", "budget")}
    # A shrink's config may give shares, and its journal has the sizes.
    settings["budget"] = header.get("budget", settings["budget"])
    if isinstance(stored["budget"], dict) and isinstance(stored["budget"].get("latency"), str):
        # A share of the time stays a share, on whichever machine searches.
        settings["budget"] = settings["budget"] | {"latency": stored["budget"]["latency"]}
    if isinstance(target := stored.get("target"), dict) and any(target.values()):
        settings["target"] = target
    search = stored.get("search")
    metric = search.get("metric", "accuracy") if isinstance(search, dict) else "accuracy"
    return settings if metric == "accuracy" else settings | {"search": {"metric": metric}}
