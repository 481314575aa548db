"""Finds the images of a run that was stored in format 1, which read fewer layouts.

It knew splits by whole words, images by their endings, and no tables of labels.
"""

from __future__ import annotations

import re

from s4ext.data.layouts.listing import Listing, Parts
from s4ext.data.layouts.split_names import SPLIT_OF_WORD
from s4ext.data.shard import Shard, numbered


def read_tree(listing: Listing) -> dict[str, list[Shard]]:
    """The run has read this folder before, so nothing here is refused."""
    images = [parts for parts in listing.images if len(parts) > 1]
    nested = [parts for parts in images if len(parts) > 2]
    if nested and len(tops := {parts[0] for parts in images}) == 1:
        (top,) = tops
        if not split_alone(top) or all(split_in(parts[1]) for parts in nested):
            return read_tree(listing.below(top))
    folders = {split: parts[0] for parts in nested if (split := split_in(parts[0]))}
    if not folders:
        return {split_alone(listing.name) or "train": _shards(listing, images)}
    splits = {}
    for split, name in folders.items():
        own = listing.below(name)
        if all(parts[0] == name and len(parts) > 2 for parts in own.images):
            own = own.below(name)
        splits[split] = _shards(own, [parts for parts in own.images if len(parts) > 1])
    return splits


def split_in(name: str) -> str | None:
    return next(filter(None, map(split_alone, re.findall("[a-z]+", name.lower())[::-1])), None)


def split_alone(name: str) -> str | None:
    return SPLIT_OF_WORD.get(name.lower())


def _shards(listing: Listing, images: list[Parts]) -> list[Shard]:
    return [listing.shard(str(listing.folder), images, *numbered([parts[0] for parts in images]))]
