"""Reads CIFAR-10 and CIFAR-100 through torchvision, which unpickles only the official files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from s4ext.data.cache import cache_folder
from s4ext.data.layouts.listing import Listing
from s4ext.data.shard import Shard, StoredImage
from s4ext.errors import S4Error

DOWNLOAD_PREFIX = "torchvision:"
_DOWNLOADS = {f"{DOWNLOAD_PREFIX}cifar10": "CIFAR10", f"{DOWNLOAD_PREFIX}cifar100": "CIFAR100"}
_DATASET_IN = {"cifar-10-batches-py": "CIFAR10", "cifar-100-python": "CIFAR100"}
_BATCH = re.compile(r"data_batch_[1-5]|test_batch|batches\.meta|train|test|meta")


def read_cifar(listing: Listing) -> dict[str, list[Shard]] | None:
    parents = {parts[:-1] for parts in listing.files if parts[-1] in ("batches.meta", "meta")}
    named = {listing.folder.absolute().joinpath(*parts): parts for parts in parents}
    if not (folders := sorted(folder for folder in named if _name(folder) in _DATASET_IN)):
        return None
    if len(folders) > 1:
        raise S4Error(f"both {folders[0]} and {folders[1]} hold a data set: name one of them")
    kind = _DATASET_IN[name := _name(folders[0])]
    try:
        if not listing.zipped:
            return _splits(kind, folders[0].parent, download=False)
        # torchvision reads only from disk, and keeps all that it needs in memory.
        own = listing.below(*named[folders[0]])
        with TemporaryDirectory() as root:
            Path(root, name).mkdir()
            for parts in own.files:
                if _BATCH.fullmatch("/".join(parts)):
                    Path(root, name, *parts).write_bytes(own.file(parts).read())
            return _splits(kind, Path(root), download=False)
    except (RuntimeError, OSError):
        raise S4Error(
            f"{folders[0]} lacks a file, or one differs from the official: unpack it again"
        ) from None


def _name(folder: Path) -> str:
    return folder.name.removesuffix(".zip")


def download_cifar(name: str) -> dict[str, list[Shard]]:
    if name not in _DOWNLOADS:
        raise S4Error(f"{name} is not known: use {' or '.join(_DOWNLOADS)}")
    try:
        return _splits(_DOWNLOADS[name], cache_folder(), download=True)
    except (RuntimeError, OSError) as error:
        raise S4Error(
            f"{name} could not be downloaded to {cache_folder()}: {error}. "
            "Unpack the archive's Python version by hand, and name its folder"
        ) from None


def _splits(kind: str, root: Path, download: bool) -> dict[str, list[Shard]]:
    from torchvision import datasets

    load = getattr(datasets, kind)
    return {
        "train": [_shard(f"{kind} train", load(root, train=True, download=download))],
        "test": [_shard(f"{kind} test", load(root, train=False))],
    }


def _shard(name: str, dataset: Any) -> Shard:
    def images() -> Iterator[StoredImage]:
        return ((name, image) for image in dataset.data.transpose(0, 3, 1, 2))

    labels = np.array(dataset.targets, dtype=np.int64)
    return Shard(name, labels, tuple(dataset.classes), images, lambda: [name])
