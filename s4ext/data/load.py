"""Loads a data set. Pillow and PyArrow are imported only when it needs them."""

from __future__ import annotations

import hashlib
import reprlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from s4ext.data.cache import stored_images
from s4ext.data.demo import CLASS_NAMES, DEMO, demo_splits
from s4ext.data.layouts.cifar import DOWNLOAD_PREFIX, download_cifar
from s4ext.data.shard import Shard, aligned_labels, check_named_alike, class_names_of
from s4ext.data.source import TensorSource, as_tensor
from s4ext.data.splits import SPLITS, Data, Positions, check_split, divide
from s4ext.errors import S4Error, S4Warning
from s4ext.space.values import checked_integer

Shards = dict[str, list[Shard]]
Labels = dict[str, NDArray[np.int64]]


def load_data(
    path: Any,
    *,
    image_size: int | None = None,
    channels: int | None = None,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    on_progress: Callable[[int, int], object] | None = None,
) -> Data:
    """Decode labelled images once, into memory or, if they are many, into a mapped file.

    `path` is a folder or a file in a layout of docs/data.md, "builtin:demo",
    "torchvision:cifar10" or "torchvision:cifar100" (which download), a `Dataset`, or a dict from
    "train", "val" and "test" to datasets.

    Images are cropped to their central square and share one side: `image_size`, unless all the
    training images are smaller, and by default their median. `channels` is 1 or 3, and by default
    1 only if all of them are greyscale. Labels count along `class_names`, such as a trained
    network's, and by default along the training split's. A missing val or test split is a
    stratified tenth of the training images, 10,000 at most, picked by `seed`.
    `on_progress(done, total)` counts decoded images.
    """
    image_size = None if image_size is None else checked_integer("image_size", image_size, 1)
    if channels not in (None, 1, 3):
        raise S4Error(f"images have 1 or 3 channels, not {channels!r}")
    seed = checked_integer("seed", seed, 0)
    if class_names is not None and not _is_list_of_names(class_names):
        raise S4Error(f"class_names must be a list of names, not {class_names!r:.60}")
    if isinstance(path, str) and path == DEMO:
        return _demo(channels, class_names, seed)

    from s4ext.data.decode import channels_of, side_of

    origin = str(path) if isinstance(path, str | PathLike) else "the data"
    shards = _shards(path, channels, image_size)
    names, labels = _classes_and_labels(shards, class_names)
    positions = divide(labels, seed)
    held_out = [name for name in SPLITS if name in positions and name not in shards]
    if "test" in held_out:
        message = (
            f"{origin} has no labelled test split, so {len(positions['test']):,} of its "
            f"{len(labels['train']):,} training images are held out as one"
        )
        warnings.warn(message, S4Warning, stacklevel=2)
    leading = next(iter(shards.values()))
    channels, side = channels or channels_of(leading), side_of(leading, image_size)
    images = _decoded(list(chain(*shards.values())), positions, channels, side, on_progress)
    joined = np.concatenate(list(labels.values()))
    parts = images.split([len(own) for own in positions.values()])
    splits = {
        name: TensorSource(part, torch.from_numpy(joined[own]))
        for (name, own), part in zip(positions.items(), parts, strict=True)
    }
    return Data(origin, splits, names, held_out)


def classes_and_channels(path: str | PathLike[str], needed: Iterable[str] = ()) -> tuple[int, int]:
    """How many of each `load_data` would find, without decoding.

    It must also find the `needed` splits, or be able to hold them out. Train implies val.
    """
    if path == DEMO:
        return len(CLASS_NAMES), 1

    from s4ext.data.decode import channels_of

    with warnings.catch_warnings():
        # `load_data` gives them.
        warnings.simplefilter("ignore", S4Warning)
        shards = _shards(path, None, None)
    names, labels = _classes_and_labels(shards, None)
    present, needed = divide(labels, seed=0), list(needed)
    for name in needed + ["val"] * ("train" in needed):
        check_split(str(path), name, present)
    return len(names), channels_of(next(iter(shards.values())))


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


def _shards(path: Any, channels: int | None, image_size: int | None) -> Shards:
    """The splits that exist, training first."""
    from s4ext.data.layouts.dataset import read_datasets
    from s4ext.data.layouts.detect import read_path

    if not isinstance(path, str | PathLike):
        found = read_datasets(path, channels, image_size)
    elif str(path).startswith(DOWNLOAD_PREFIX):
        found = download_cifar(str(path))
    else:
        found = read_path(Path(path).expanduser())
    return {name: found[name] for name in SPLITS if name in found}


def _classes_and_labels(
    shards: Shards, given: Sequence[str] | None
) -> tuple[Sequence[str], Labels]:
    check_named_alike(list(chain(*shards.values())))
    leading = next(iter(shards.values()))
    names = given or class_names_of(leading)
    owner = f"the class list {reprlib.repr(list(given))}" if given else leading[0].name
    return names, {
        split: np.concatenate([aligned_labels(shard, names, owner) for shard in own])
        for split, own in shards.items()
    }


def _decoded(
    shards: Sequence[Shard],
    positions: Mapping[str, Positions],
    channels: int,
    side: int,
    on_progress: Callable[[int, int], object] | None,
) -> torch.Tensor:
    """The splits' images end to end. Each goes straight to its row, so holding out copies none."""
    from s4ext.data.decode import decode

    rows = np.argsort(np.concatenate(list(positions.values())))
    images = stored_images(
        (len(rows), channels, side, side),
        lambda store: decode(shards, rows.tolist(), channels, side, store, on_progress),
        chain([hashlib.sha256(rows.data).hexdigest()], *(shard.version() for shard in shards)),
    )
    return as_tensor(images, "images")


def _demo(channels: int | None, class_names: Sequence[str] | None, seed: int) -> Data:
    stored = demo_splits()
    shards = {
        name: [Shard(DEMO, split.labels.numpy(), CLASS_NAMES)] for name, split in stored.items()
    }
    names, labels = _classes_and_labels(shards, class_names)
    whole = TensorSource(
        torch.cat([split.images for split in stored.values()]).expand(-1, channels or 1, -1, -1),
        torch.from_numpy(np.concatenate(list(labels.values()))),
    )
    splits = {
        name: TensorSource(*whole.read(torch.from_numpy(own)))
        for name, own in divide(labels, seed).items()
    }
    return Data(DEMO, splits, names, held_out=["val"])
