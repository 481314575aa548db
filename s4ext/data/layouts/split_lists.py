"""Reads the tables and lists that give images in class folders a split, as Food-101's do."""

from __future__ import annotations

from contextlib import suppress

from s4ext.data.layouts.image_index import ImageIndex
from s4ext.data.layouts.listing import Listing, Parts
from s4ext.data.layouts.table_columns import Table
from s4ext.data.layouts.table_files import read_rows
from s4ext.data.layouts.tables import table_paths, table_split
from s4ext.errors import S4Error


def listed_splits(listing: Listing) -> dict[str, str]:
    """By each image's path. Tables that disagree, as those of several folds do, give none."""
    if not (paths := table_paths(listing)):
        return {}
    index, splits = ImageIndex(listing.images), dict[str, str]()
    for parts in paths:
        for image, split in _listed(listing, parts, index):
            if splits.setdefault(listing.path(image), split) != split:
                return {}
    return splits


def _listed(listing: Listing, parts: Parts, index: ImageIndex) -> list[tuple[Parts, str]]:
    """Nothing unless most rows fit just one image."""
    file, named = listing.file(parts), table_split(parts[-1])
    given: list[tuple[str, str | None]] = []
    with suppress(S4Error):
        rows = read_rows(file, index.has, min_cells=1)
        if all(len(row.cells) == 1 for row in rows):
            given = [(row.cells[0], named) for row in rows]
        elif table := Table.of(file, rows, index):
            pairs = zip(table.rows, table.splits(), strict=True)
            given = [(row.cell(table.image_column), split or named) for row, split in pairs]
    # A bare number may as well count something else.
    found = [
        (images[0], split)
        for cell, split in given
        if split and not cell.isdecimal()
        if len(images := index.find(cell, parts[:-1], split, "")) == 1
    ]
    return found if 2 * len(found) > len(given) else []
