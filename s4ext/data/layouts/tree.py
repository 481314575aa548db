"""Reads a folder for each class, with or without train, val and test folders above them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from s4ext.data.layouts.listing import NOTE_ENDING, UNREAD, Listing, Parts
from s4ext.data.layouts.split_folders import split_folders
from s4ext.data.layouts.split_names import held_out_split, split_alone, split_called, split_in
from s4ext.data.shard import Shard, numbered
from s4ext.errors import NoLabelsError, S4Error

_LOOSE = "not in a class folder"


def read_tree(listing: Listing, listed: Mapping[str, str]) -> dict[str, list[Shard]]:
    """`listed` gives some images' paths a split, which takes them out of the training folder."""
    splits, found = {}, split_listings(listing)
    for split, own in (found | _listed_splits(found, listed)).items():
        splits[split] = class_folders(own)
    for own in found.values():
        _check_no_class_is_lost(own)
    if "train" in splits and len(names := splits["train"].class_names or ()) < 2:
        raise NoLabelsError(
            f"{splits['train'].name} has only one class folder, {names[0]}: "
            "put each class's images in a folder of its own, or add a table of labels"
        )
    return {split: [shard] for split, shard in splits.items()}


def _listed_splits(found: dict[str, Listing], listed: Mapping[str, str]) -> dict[str, Listing]:
    if not listed or "train" not in found:
        return {}
    train, files = found["train"], dict[str, list[Parts]]()
    for parts in train.files:
        split = listed.get(train.path(parts), "train")
        files.setdefault("train" if split in found else split, []).append(parts)
    if "eval" in files:
        files.setdefault(held_out_split({*found, *files}) or "train", []).extend(files.pop("eval"))
    splits = {split: replace(train, files=own) for split, own in files.items()}
    has_training = "train" in splits and any(len(parts) > 1 for parts in splits["train"].images)
    return splits if has_training else {}


def split_listings(
    listing: Listing, find_folders: Callable[[Listing], dict[str, str]] = split_folders
) -> dict[str, Listing]:
    """Of the folder that holds each split's class folders."""
    listing = unwrapped(listing)
    if not (folders := find_folders(listing)):
        return {split_alone(listing.name) or "train": listing}
    outside = [parts for parts in listing.images if parts[0] not in folders.values()]
    listing.leave_out(outside, "not in a class folder of a split")
    return {split: _undoubled(listing.below(name)) for split, name in folders.items()}


def class_folders(listing: Listing) -> Shard:
    """Each folder is a class, and owns the images at any depth below it."""
    labelled = [parts for parts in listing.images if len(parts) > 1]
    if not labelled or all(split_called(parts[0]) and len(parts) == 2 for parts in labelled):
        raise NoLabelsError(
            f"{listing.folder} has no labelled images: put each class's images in a folder of "
            "its own, such as cat/1.jpg or train/cat/1.jpg, or add a table of labels"
        )
    listing.leave_out([parts for parts in listing.images if len(parts) == 1], _LOOSE)
    _check_no_splits_inside(listing, labelled)
    others = [p for p in listing.files if len(p) > 1 and not listing.is_image(p)]
    listing.leave_out([parts for parts in others if not NOTE_ENDING.search(parts[-1])], UNREAD)
    labels, names = numbered([parts[0] for parts in labelled])
    return listing.shard(str(listing.folder), labelled, labels, names)


def unwrapped(listing: Listing) -> Listing:
    """Steps into the lone folder that unpacking an archive adds. A lone split stays a split."""
    images = [parts for parts in listing.images if len(parts) > 1]
    if len({parts[0] for parts in images}) != 1 or all(len(parts) == 2 for parts in images):
        return listing
    holds_splits = all(split_in(parts[1]) for parts in images if len(parts) > 2)
    if split_alone(images[0][0]) and not holds_splits:
        return listing
    listing.leave_out([parts for parts in listing.images if len(parts) == 1], _LOOSE)
    return unwrapped(listing.below(images[0][0]))


def _check_no_class_is_lost(listing: Listing) -> None:
    classes = {parts[0] for parts in listing.images}
    for parts in listing.unread_pictures:
        if len(parts) > 1 and parts[0] not in classes:
            raise S4Error(
                f"{listing.folder / parts[0]} has only pictures in formats that s4ext does not "
                f"read, such as {parts[-1]}: convert them or, if it is no class, move it away"
            )


def _check_no_splits_inside(listing: Listing, images: Sequence[Parts]) -> None:
    """Merging cat/train with cat/test would train on the user's test images."""
    inside: dict[str, str] = {}
    for top, folder in dict.fromkeys(parts[:2] for parts in images if len(parts) > 2):
        if split_called(folder) and inside.setdefault(top, folder) != folder:
            raise S4Error(
                f"{listing.folder / top} holds the splits {inside[top]} and {folder}: name it as "
                "the data or, if it is a class, put the splits above the classes, as in train/cat"
            )


def _undoubled(split: Listing) -> Listing:
    """Steps into train/train, which an archive for each split unpacks to."""
    name = split.folder.name
    return split.below(name) if all(p[0] == name and len(p) > 2 for p in split.images) else split
