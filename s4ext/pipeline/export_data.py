"""The data of `s4ext export --int8`: unseen images to score, and others to calibrate."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from s4ext.config.schema import CommonConfig
from s4ext.data import Data
from s4ext.data.division import Division
from s4ext.data.load import Undivided, decode_data
from s4ext.data.target import Target
from s4ext.errors import S4Error, S4Warning
from s4ext.export.images import CALIBRATING
from s4ext.pipeline import files
from s4ext.pipeline.files import Record
from s4ext.pipeline.final_model import UNRECORDED, read_final
from s4ext.pipeline.preparation import data_source
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.saved import Saved
from s4ext.seen import Seen
from s4ext.supernet import Model
from s4ext.validation import validated

_ONE_IN = 5


def export_data(
    model: Model, home: Path | Saved, given: str | None, labels: bool, progress: Progress
) -> Data | None:
    """`home` is the model's folder, or its supernet. Without `given` data it names its own."""
    own = _settings_of(home)
    if given is None and not _is_there(own.get("data")):
        return None
    config = validated(CommonConfig, {"data": own["data"] if given is None else given})
    source = data_source(config)
    if isinstance(home, Saved):
        if home.format_1:
            home.images_to_score(source, "test", progress)
        seen = home.supernet.seen
    else:
        seen = read_final(home, config, "test", progress)[1]
    labels &= not model.family.outputs_features
    labels &= source != own.get("data") or own.get("labels", True)
    decode, target = partial(progress.advance, "Decode images"), Target.of(model.preprocessing)
    found = decode_data(source, target, model.class_names, decode, False, None if labels else False)
    if not seen:
        warnings.warn(UNRECORDED, S4Warning, stacklevel=2)
    return _divided(found, seen or Seen(), source)


def _settings_of(home: Path | Saved) -> Record:
    if isinstance(home, Saved):
        return home.settings | {"labels": home.has_labels}
    header = files.read_header(home / files.JOURNAL)
    return dict(header["config"]) if header else {}


def _is_there(source: str | None) -> bool:
    """A folder records its data as an absolute path, or by a name such as the demo's."""
    if source and Path(source).is_absolute() and not Path(source).exists():
        warnings.warn(f"the model's data is no longer in {source}", S4Warning, stacklevel=3)
        return False
    return bool(source)


def _divided(found: Undivided, seen: Seen, name: str) -> Data:
    """The test images are those of `s4ext evaluate`. If there are no others, a few calibrate."""
    splits = np.repeat(list(found.labels), [len(own) for own in found.labels.values()])
    images = replace(found, labels={"test": np.concatenate(list(found.labels.values()))})
    every = images.divided(0).test
    identities = every.identities
    is_tested = (splits == "test") | ("test" not in found.labels)
    is_tested &= ~np.isin(identities, np.concatenate([seen.train, seen.val]))
    if not is_tested.any():
        raise S4Error(
            f"the model was trained or chosen on all the test images in {name}: pass other --data"
        )
    calibrates = (splits == "train") | np.isin(identities, seen.train)
    calibrates &= ~np.isin(identities, identities[is_tested])
    if not calibrates.any():
        # By their hashes, which is at random, and keeps copies together.
        distinct = np.unique(identities[is_tested])
        calibrates = np.isin(identities, distinct[: min(CALIBRATING, len(distinct) // _ONE_IN)])
    chosen = {"train": calibrates, "test": is_tested & ~calibrates}
    parts = {split: every.take(np.flatnonzero(own)) for split, own in chosen.items() if own.any()}
    return Data(name, parts, found.class_names, found.target.geometry, Division({}))
