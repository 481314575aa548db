"""Tells from its files how a data set is laid out."""

from __future__ import annotations

from pathlib import Path

from s4ext.data.layouts.listing import Listing, split_in
from s4ext.data.layouts.parquet import read_parquet
from s4ext.data.layouts.tree import read_tree
from s4ext.data.shard import Shard
from s4ext.errors import S4Error

_EXPECTED = "a folder for each class, Parquet files or an .npz file"


def read_path(path: Path) -> dict[str, list[Shard]]:
    if not path.exists():
        raise S4Error(f"{path} does not exist: the data must be {_EXPECTED}")
    listing = Listing.of(path) if path.is_dir() else Listing(path.parent, [(path.name,)])
    has_images = path.is_dir() and bool(listing.images())
    tables = listing.ending(".parquet")
    if tables and (not has_images or any(split_in(table.name) for table in tables)):
        return read_parquet(listing.folder, tables)
    if has_images:
        return read_tree(listing)
    raise S4Error(f"{path} has no labelled images: the data must be {_EXPECTED}")
