"""Reads images whose labels are in tables, as Kaggle, Roboflow and Hugging Face lay them out."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from s4ext.data.layouts.image_index import ImageIndex, folder_split
from s4ext.data.layouts.listing import IMAGE_ENDING, Listing, Parts
from s4ext.data.layouts.split_folders import named_split_folders
from s4ext.data.layouts.split_names import (
    held_out_split,
    is_held_out,
    split_alone,
    splits_in,
    words_of,
)
from s4ext.data.layouts.table_columns import Table
from s4ext.data.layouts.table_files import ROWS_PROBED, Row, is_coco, is_label_table, read_rows
from s4ext.data.layouts.table_or_folders import Matched, folder_splits, outweigh_folders
from s4ext.data.layouts.tree import class_folders, split_listings
from s4ext.data.shard import Shard, numbered
from s4ext.errors import S4Error, S4Warning

_GUESSES = re.compile(r"submi|predict|(?<![a-z])preds?(?![a-z])", re.IGNORECASE)
_TABLE = re.compile("labels?|metadata|data|train|val|test", re.IGNORECASE)
_NAMES_AN_IMAGE = re.compile(
    rf"{IMAGE_ENDING.pattern}|^(id|(image|img|file)[ _]?(id|name|path)?)$", re.IGNORECASE
)
_LIST = re.compile("label|annot|train|val|test|list|truth", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class _Entry:
    label: str
    split: str | None
    table: Table
    row: Row

    def __str__(self) -> str:
        return self.table.place(self.row)


def read_tables(listing: Listing, only: Parts | None = None) -> dict[str, list[Shard]] | None:
    """None if no table says more about the images than their folders do.

    `only` is the table that the user named, which the folders have no say against.
    """
    if not (paths := [only] if only else table_paths(listing)):
        return None
    index = ImageIndex(listing.images)
    tables = [found for parts in paths if (found := _matched(listing, parts, index, bool(only)))]
    tables = [each for each in tables if not _withholds_labels(each, tables)]
    if not tables or not (only or outweigh_folders(listing, tables)):
        return None
    entries = _entries(listing, tables)
    splits = _by_split(listing, entries)
    shards = {
        split: listing.shard(
            str(entries[images[0]].table.file),
            images,
            *numbered([entries[image].label for image in images]),
        )
        for split, images in splits.items()
    }
    if not shards:
        return None
    sorted_splits = {} if only else _sorted_splits(listing, entries, taken=list(shards))
    shards |= {split: class_folders(own) for split, own in sorted_splits.items()}
    covered = tuple(os.path.join(own.folder, "") for own in sorted_splits.values())
    unlisted = [p for p in listing.images if p not in entries]
    listing.leave_out(
        [parts for parts in unlisted if not listing.path(parts).startswith(covered)],
        "no table gives it a label",
    )
    if "train" in shards and len(names := shards["train"].class_names or ()) < 2:
        raise S4Error(f"{shards['train'].name} gives every training image one class, {names[0]}")
    return {split: [shard] for split, shard in shards.items()}


def table_paths(listing: Listing) -> list[Parts]:
    """Not a competition's sample submission, nor the notes that go with single images."""
    tables = [
        parts
        for parts in (listing.files if listing.images else ())
        if is_label_table(parts[-1]) and not _GUESSES.search(parts[-1])
        if not parts[-1].lower().endswith(".txt") or _LIST.search(parts[-1])
    ]
    stems = {os.path.splitext(parts[-1])[0] for parts in (listing.images if tables else ())}
    names = {parts: os.path.splitext(parts[-1])[0] for parts in tables}
    return [parts for parts, name in names.items() if name not in stems or _TABLE.fullmatch(name)]


def unusable_tables(listing: Listing) -> Iterator[str]:
    """What is wrong with each file that seems meant to label these images, and cannot."""
    paths = table_paths(listing)
    index = ImageIndex(listing.images if paths else [])
    for file in map(listing.file, paths):
        with suppress(S4Error):
            if is_coco(file):
                yield f"{file} holds COCO annotations, which label objects and not images"
                continue
            rows = read_rows(file, lambda cell: bool(_NAMES_AN_IMAGE.search(cell)))[:ROWS_PROBED]
            columns = list(zip(*(row.cells for row in rows[1:]), strict=False))
            # Labels repeat, unlike the names in a key to class numbers.
            has_labels = any(len(set(column)) < len(column) for column in columns)
            names = (cell for own in columns if 2 * len(set(own)) > len(own) for cell in own)
            if has_labels and not any(map(index.has, names)):
                yield f"{file} names no image that is here, as with {', '.join(rows[1].cells):.80}"


def table_split(name: str) -> str | None:
    """The split that a table is named as, or "eval". One such as train_test has none."""
    stem = os.path.splitext(name)[0]
    roles = set(splits_in(stem)) or {"eval" for word in words_of(stem) if is_held_out(word)}
    return roles.pop() if len(roles) == 1 else None


def _matched(listing: Listing, parts: Parts, index: ImageIndex, is_named: bool) -> Matched | None:
    file = listing.file(parts)
    table = Table.of(file, read_rows(file, index.has), index)
    if not table or len(table.rows) < 2 or not table.readings:
        return None
    named = table_split(parts[-1])
    values = next(iter(table.readings.values()))
    if not (is_named or named or folder_split(parts[:-1])) and _lists_classes(values, listing):
        return None
    given = table.splits()
    images = [
        index.find(row.cell(table.image_column), parts[:-1], split or named, value)
        for row, split, value in zip(table.rows, given, values, strict=True)
    ]
    # Kaggle's train.csv is all that has labels, so a folder may still hold some of it out.
    default = None if named == "train" else named
    return (
        Matched(table, parts[:-1], images, [s or default for s in given]) if any(images) else None
    )


def _withholds_labels(matched: Matched, tables: Sequence[Matched]) -> bool:
    """Whether it lists test images with a stand-in for each label, or with other facts only."""
    others = [each.table for each in tables if each is not matched]
    rows = zip(matched.images, matched.splits, strict=True)
    is_test = all((split or folder_split(own[0][:-1])) == "test" for own, split in rows if own)
    is_constant = all(len(set(values)) == 1 for values in matched.table.readings.values())
    return any((is_test and is_constant) or matched.table.lacks_labels_of(each) for each in others)


def _lists_classes(values: Sequence[str], listing: Listing) -> bool:
    """As a key to class numbers does, whose 1 is not the image 1.jpg."""
    return len(set(values)) == len(values) and 2 * len(values) <= len(listing.images)


def _entries(listing: Listing, tables: Sequence[Matched]) -> dict[Parts, _Entry]:
    entries: dict[Parts, _Entry] = {}
    for image, entry in (pair for each in tables for pair in _labelled(listing, each)):
        first = entries.setdefault(image, entry)
        if first.label != entry.label:
            raise S4Error(
                f"{listing.file(image)} has the label {first.label!r} in {first}, and "
                f"{entry.label!r} in {entry}: keep one, or name one table as the data"
            )
        if first.split and entry.split and first.split != entry.split:
            raise S4Error(
                f"{listing.file(image)} is a {first.split} image in {first}, and a {entry.split} "
                f"image in {entry}: keep one, or name one table as the data"
            )
        if entry.split:
            entries[image] = entry
    spellings: dict[str, _Entry] = {}
    for entry in entries.values():
        first = spellings.setdefault(entry.label.casefold(), entry)
        # Single letters do differ by case, as in handwriting.
        if first.label != entry.label and len(entry.label) > 1:
            raise S4Error(
                f"{first.label!r} in {first} and {entry.label!r} in {entry} could be one class or "
                "two: spell them alike, or further apart"
            )
    return entries


def _labelled(listing: Listing, matched: Matched) -> Iterator[tuple[Parts, _Entry]]:
    table = matched.table
    columns = table.rows, matched.images, table.labels(), matched.splits
    for row, found, label, split in zip(*columns, strict=True):
        if not label:
            continue
        cell = row.cell(table.image_column)
        if not found:
            fix = "save the table as CSV UTF-8" if "\ufffd" in cell else "add it, or remove the row"
            raise S4Error(f"{table.place(row)}: there is no image {cell!r:.100}: {fix}")
        if len(found) > 1:
            raise S4Error(
                f"{table.place(row)}: {cell!r:.100} could be {listing.file(found[0])} or "
                f"{listing.file(found[1])}: give its path in the table, or move one away"
            )
        yield found[0], _Entry(label, split or folder_split(matched.folder), table, row)


def _by_split(listing: Listing, entries: dict[Parts, _Entry]) -> dict[str, list[Parts]]:
    """In the listing's order, so that sorting a table changes nothing."""
    images = [parts for parts in listing.images if parts in entries]
    splits = defaultdict[str, list[Parts]](list)
    for image, by_folder in zip(images, folder_splits(images), strict=True):
        split = entries[image].split or by_folder or split_alone(listing.name) or "train"
        splits[split].append(image)
    if "eval" in splits:
        splits[held_out_split(splits) or "test"] += splits.pop("eval")
    return splits


def _sorted_splits(
    listing: Listing, entries: dict[Parts, _Entry], taken: Sequence[str]
) -> dict[str, Listing]:
    """Those that no table lists, and that have class folders."""
    with warnings.catch_warnings(action="ignore", category=S4Warning), suppress(S4Error):
        found = split_listings(listing, named_split_folders)
        listed = {os.path.dirname(listing.path(image)) for image in entries}
        return {
            split: own
            for split, own in found.items()
            if split not in taken and len({p[0] for p in own.images if len(p) > 1}) > 1
            if not any(os.path.dirname(own.path(parts)) in listed for parts in own.images)
        }
    return {}
