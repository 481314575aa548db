"""Finds a data set's layout and loads it. Pillow and PyArrow are imported only for files."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from s4ext.data.demo import CLASS_NAMES, DEMO, demo_splits
from s4ext.data.encoded import Shard, aligned_labels, class_names_of
from s4ext.data.source import TensorSource
from s4ext.data.splits import Data, missing_split
from s4ext.errors import S4Error

SPLITS = ("train", "val", "test")


def load_data(
    path: str | PathLike[str],
    *,
    image_size: int | None = None,
    channels: int | None = None,
    seed: int = 0,
    on_progress: Callable[[int, int], object] | None = None,
) -> Data:
    """Decode a folder of Hugging Face Parquet files, or "builtin:demo", once and keep it.

    Images are cropped to their central square and share one side: `image_size`, unless all the
    training images are smaller, and by default their median. `channels` is 1 or 3, and by default
    1 only if all of them are greyscale. With no validation split, `seed` picks a stratified tenth
    of the training images, 10,000 at most. `on_progress(done, total)` counts decoded images.
    """
    if image_size is not None and not (isinstance(image_size, int) and image_size > 0):
        raise S4Error(f"image_size must be a positive whole number, not {image_size!r}")
    if channels not in (None, 1, 3):
        raise S4Error(f"images have 1 or 3 channels, not {channels!r}")
    if not (isinstance(seed, int | np.integer) and seed >= 0):
        raise S4Error(f"seed must be a whole number of at least 0, not {seed!r}")
    if path == DEMO:
        splits = demo_splits()
        for split in splits.values():
            split.images = split.images.expand(-1, channels or 1, -1, -1).contiguous()
        return Data(DEMO, splits, CLASS_NAMES, seed)

    from s4ext.data.decode import channels_of, decode, side_of

    shards = _shards(path)
    class_names, labels = _classes_and_labels(shards)
    leading = next(iter(shards.values()))
    channels, side = channels or channels_of(leading), side_of(leading, image_size)
    done, total = 0, sum(map(len, labels.values()))

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if on_progress:
            on_progress(done, total)

    splits = {
        name: TensorSource(decode(own, channels, side, advance), labels[name])
        for name, own in shards.items()
    }
    return Data(str(path), splits, class_names, seed)


def classes_and_channels(path: str | PathLike[str], needed: Iterable[str] = ()) -> tuple[int, int]:
    """How many of each `load_data` would find, without decoding. The `needed` splits must exist."""
    if path == DEMO:
        return len(CLASS_NAMES), 1

    from s4ext.data.decode import channels_of

    shards = _shards(path)
    for name in needed:
        if name not in shards:
            raise missing_split(str(path), name)
    return len(_classes_and_labels(shards)[0]), channels_of(next(iter(shards.values())))


def _shards(path: str | PathLike[str]) -> dict[str, list[Shard]]:
    """The splits that exist, training first."""
    from s4ext.data.parquet import read_parquet_folder

    folder = Path(path).expanduser()
    if not folder.is_dir():
        state = "is a file" if folder.exists() else "does not exist"
        raise S4Error(f"{folder} {state}: the data must be a folder of Parquet files, or {DEMO}")
    found = read_parquet_folder(folder)
    return {name: found[name] for name in SPLITS if name in found}


def _classes_and_labels(
    shards: dict[str, list[Shard]],
) -> tuple[tuple[str, ...], dict[str, torch.Tensor]]:
    leading = next(iter(shards.values()))
    names = class_names_of(leading)
    return names, {
        split: torch.from_numpy(np.concatenate([aligned_labels(s, names, leading[0]) for s in own]))
        for split, own in shards.items()
    }
