"""Tells from its files how a data set is laid out."""

from __future__ import annotations

from pathlib import Path

from s4ext.data.layouts.cifar import read_cifar
from s4ext.data.layouts.listing import Listing, split_in
from s4ext.data.layouts.npz import read_npz
from s4ext.data.layouts.parquet import read_parquet
from s4ext.data.layouts.published import read_sun397, read_tiny_imagenet
from s4ext.data.layouts.tree import read_tree
from s4ext.data.shard import Shard
from s4ext.errors import S4Error

_EXPECTED = "the data must be a folder with a folder for each class, Parquet files or .npz files"
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")


def read_path(path: Path) -> dict[str, list[Shard]]:
    if not path.exists():
        raise S4Error(f"{path} does not exist: {_EXPECTED}")
    listing = Listing.of(path) if path.is_dir() else Listing(path.parent, [(path.name,)])
    for reader in (read_cifar, read_tiny_imagenet, read_sun397) if path.is_dir() else ():
        if splits := reader(listing):
            return splits
    in_folders = any(len(parts) > 1 for parts in listing.images())
    if tables := listing.ending(".parquet"):
        # A folder of images may have a metadata.parquet, and Parquet files a folder of pictures.
        names = (str(table.relative_to(listing.folder)) for table in tables)
        if not in_folders or any(split_in(name) for name in names if "metadata" not in name):
            return read_parquet(listing.folder, tables)
    if not in_folders and (arrays := listing.ending(".npz")):
        return read_npz(arrays)
    if path.is_dir() and listing.images():
        return read_tree(listing)
    archives = [archive for suffix in _ARCHIVES for archive in listing.ending(suffix)]
    fix = f"unpack {archives[0].name} first" if archives else _EXPECTED
    raise S4Error(f"{path} has no labelled images: {fix}")
