"""Tells from its files how a data set is laid out."""

from __future__ import annotations

import warnings
from pathlib import Path

from s4ext.data.layouts import format_1 as old_rules
from s4ext.data.layouts import split_names
from s4ext.data.layouts.cifar import read_cifar
from s4ext.data.layouts.listing import UNREAD, Listing, Parts
from s4ext.data.layouts.npz import read_npz
from s4ext.data.layouts.parquet import read_parquet
from s4ext.data.layouts.published import read_sun397, read_tiny_imagenet
from s4ext.data.layouts.split_lists import listed_splits
from s4ext.data.layouts.table_files import is_label_table
from s4ext.data.layouts.table_or_folders import folder_splits
from s4ext.data.layouts.tables import read_tables, unusable_tables
from s4ext.data.layouts.tree import read_tree
from s4ext.data.shard import Shard, no_labels
from s4ext.errors import S4Error, S4Warning

_EXPECTED = (
    "the data must be a folder or a zip with a folder for each class, images and a table of "
    "labels, Parquet files or .npz files"
)
_SHEETS = (".csv", ".tsv", ".jsonl", ".xlsx", ".xls", ".ods")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")


def read_path(path: Path, format_1: bool = False, labelled: bool = True) -> dict[str, list[Shard]]:
    """`format_1` finds the images that a run stored in that format found."""
    if not path.exists():
        raise S4Error(f"{path} does not exist: {_EXPECTED}")
    if path.is_file() and is_label_table(path.name):
        listing = unpacked(Listing.of(path.parent))
        if splits := read_tables(listing, (path.name,)):
            return splits
        raise S4Error(f"{path} labels none of the images in its folder, or below it")
    if path.is_file() and path.suffix.lower() != ".zip":
        return _read(Listing(path.parent, [(path.name,)]), path, format_1, labelled)
    listing = Listing.of(path) if path.is_dir() else Listing.of_zip(path)
    return _read(listing if format_1 else unpacked(listing), path, format_1, labelled)


def unpacked(listing: Listing) -> Listing:
    """A zip beside other data is most likely the one that this data came in."""
    listing = listing.with_recognised_images()
    arrays = [p for p in listing.ending(".parquet", ".npz") if not is_label_table(p[-1])]
    is_unpacked = listing.images or arrays or listing.named("batches.meta") or listing.named("meta")
    return listing if is_unpacked else listing.unzipped().with_recognised_images()


def _read(listing: Listing, path: Path, format_1: bool, labelled: bool) -> dict[str, list[Shard]]:
    is_folder = listing.folder == path
    published = (read_cifar, read_tiny_imagenet, read_sun397) if labelled else (read_cifar,)
    for reader in published if is_folder else ():
        if splits := reader(listing):
            return splits
    in_folders = any(len(parts) > 1 for parts in listing.images)
    names = old_rules if format_1 else split_names
    unnamed = names.split_alone(listing.name) or "train"
    parquet = listing.ending(".parquet")
    # A folder of images may have a metadata.parquet, and Parquet files a folder of pictures.
    if any(names.split_in(name) for name in map("/".join, parquet) if "metadata" not in name):
        return read_parquet(listing, parquet, names.split_in, unnamed, labelled)
    if not labelled and is_folder and listing.images:
        return _read_unlabelled(listing)
    if not format_1 and (splits := read_tables(listing)):
        return splits
    if parquet and not in_folders:
        return read_parquet(listing, parquet, names.split_in, unnamed, labelled)
    if not in_folders and (arrays := listing.ending(".npz")):
        return read_npz(list(map(listing.file, arrays)), names.split_in, labelled)
    if is_folder and listing.images:
        return old_rules.read_tree(listing) if format_1 else _read_folders(listing)
    archives = listing.ending(*_ARCHIVES)
    fix = f"unpack {archives[0][-1]} first" if archives else _EXPECTED
    raise S4Error(f"{path} has no {'labelled ' * labelled}images: {fix}")


def _read_unlabelled(listing: Listing) -> dict[str, list[Shard]]:
    """Every image, at any depth. Folders that are named as splits stay splits."""
    listing.leave_out(listing.unread_pictures, UNREAD)
    named = folder_splits(listing.images)
    names = {None: "train", "eval": split_names.held_out_split(named) or "test"}
    splits: dict[str, list[Parts]] = {}
    for image, split in zip(listing.images, named, strict=True):
        splits.setdefault(names.get(split) or str(split), []).append(image)
    return {
        split: [listing.shard(str(listing.folder), own, no_labels(len(own)), None)]
        for split, own in splits.items()
    }


def _read_folders(listing: Listing) -> dict[str, list[Shard]]:
    unusable = list(unusable_tables(listing))
    try:
        splits = read_tree(listing, listed_splits(listing))
    except S4Error as error:
        if unusable:
            raise S4Error(f"{error}. {unusable[0]}: mend it, or move it away") from None
        if not (tables := listing.ending(*_SHEETS)):
            raise
        raise type(error)(
            f"{error}. {listing.file(tables[0])} gave no labels: a table needs a column of the "
            "images' names, and one headed label"
        ) from None
    for problem in unusable:
        warnings.warn(f"{problem}, so the folders are the classes", S4Warning, stacklevel=2)
    return splits
