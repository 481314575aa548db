"""Weighs what tables say about the images against what their folders say."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile

from s4ext.data.layouts.image_index import folder_split, shared_depth
from s4ext.data.layouts.listing import Listing, Parts
from s4ext.data.layouts.split_names import split_called
from s4ext.data.layouts.table_columns import Table, agree
from s4ext.errors import S4Error

_STORAGE = re.compile(
    r"images?|imgs?|photos?|pictures?|pics|data|files|jpe?g|jpegimages|png"
    r"|.*(images?|imgs?|part|batch|shard|chunk|fold|folder|archive)[\W_]*\d+",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Matched:
    """A table, with the images that could be each row's, and the split that it gives the row."""

    table: Table
    folder: Parts
    images: list[list[Parts]]
    splits: list[str | None]


def outweigh_folders(listing: Listing, tables: Sequence[Matched]) -> bool:
    """Whether to go by the tables. Raises if they and the folders are two readings."""
    adds_something = False
    # Without them, the class folders are still needed for the training images.
    lists_training = any(split in (None, "train") for each in tables for split in each.splits)
    for each in tables:
        rows = [row for row, found in enumerate(each.images) if found]
        images = [each.images[row][0] for row in rows]
        readings = [[values[row] for row in rows] for values in each.table.readings.values()]
        folders, names = _class_folders(listing, images)
        is_storage = all(map(_STORAGE.fullmatch, names)) and names.isdisjoint(chain(*readings))
        is_whole_set = len(set(folders)) == 1 and 2 * len(images) > len(listing.images)
        if len(names) < 2 or is_storage:
            adds_something = True
        elif any(_same(folders, values) for values in readings):
            given = zip((each.splits[row] for row in rows), folder_splits(images), strict=True)
            moves = any(own and own != (split or "train") for own, split in given)
            adds_something |= moves and (lists_training or _covers(images, listing))
        elif is_whole_set and each.table.heads_a_label:
            adds_something = True
        elif not each.table.heads_a_label and all(len(set(own)) == 1 for own in readings):
            continue
        elif _could_be_classes(names, each.table):
            first, second = sorted(names)[:2]
            raise S4Error(
                f"the classes could be folders such as {first} and {second}, or be given by "
                f"{' or '.join(each.table.readings)} in {each.table.file}, which sorts the "
                "images differently: name the table as the data, or move it away"
            )
        else:
            adds_something = True
    return adds_something


def _covers(images: Sequence[Parts], listing: Listing) -> bool:
    return len(set(images)) == len(listing.images)


def _same(folders: Sequence[str], values: Sequence[str]) -> bool:
    """A table may number the folders, but not call one by another's name."""
    pairs = {(folder, value) for folder, value in zip(folders, values, strict=True) if value}
    names = {folder for folder, _ in pairs}
    is_swapped = any(value != name and value in names for name, value in pairs)
    return bool(pairs) and agree(*zip(*pairs, strict=True)) and not is_swapped


def _could_be_classes(folders: set[str], table: Table) -> bool:
    """Beside a column headed as labels, folders such as p01 and 3fa9 only store the images."""
    if any(folders <= set(values) for values in table.readings.values()):
        return True
    is_serial = len({re.sub(r"\d+", "", name) for name in folders}) == 1
    is_hashed = all(re.fullmatch("[0-9a-f-]+", name) for name in folders)
    is_coded = is_serial or (is_hashed and not "".join(folders).isalpha())
    return not (is_coded and table.heads_a_label)


def _class_folders(listing: Listing, images: Sequence[Parts]) -> tuple[list[str], set[str]]:
    """Each image's class if there were no table, or "" for none, and all such classes."""
    inside = {folder: folder for folder in {image[:-1] for image in images}}
    if all(map(folder_split, inside)):
        inside = {folder: _below_split(folder) for folder in inside}
    if len(set(inside.values())) > 1:
        shared = shared_depth(*inside.values())
        classes = ["".join(inside[image[:-1]][shared:][:1]) for image in images]
        return classes, set(classes) - {""}
    folder = images[0][:-1]
    if not inside[folder] or _STORAGE.fullmatch(folder[-1]):
        return [""] * len(images), set()
    # The table may be about one class.
    beside = {parts[0] for parts in listing.below(*folder[:-1]).images if len(parts) > 1}
    return [folder[-1]] * len(images), {name for name in beside if not folder_split((name,))}


def _below_split(folder: Parts) -> Parts:
    name, *below = dropwhile(lambda name: not folder_split((name,)), folder)
    return tuple(below[1:] if below[:1] == [name] else below)


def folder_splits(images: Sequence[Parts]) -> list[str | None]:
    """Among folders that are not all splits, one called "test tube" is none."""
    splits = {folder: folder_split(folder) for folder in {image[:-1] for image in images}}
    if not all(splits.values()):
        splits = {f: folder_split(tuple(filter(split_called, f))) for f in splits}
    return [splits[image[:-1]] for image in images]
