"""Reads a folder for each class, with or without train, val and test folders above them."""

from __future__ import annotations

from collections.abc import Sequence

from s4ext.data.layouts.listing import Listing, Parts, is_image, split_called, split_in
from s4ext.data.shard import Shard, numbered, shard_of_files
from s4ext.errors import S4Error

_LOOSE = "not in a class folder"
_NOTES = (".txt", ".md", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".yml", ".xmp", ".aae")


def read_tree(listing: Listing) -> dict[str, list[Shard]]:
    listing = _unwrapped(listing)
    images = listing.images()
    if folders := _split_folders(listing, images):
        outside = [parts for parts in images if parts[0] not in folders.values()]
        listing.leave_out(outside, "not in a class folder of a split")
        splits = {
            split: class_folders(_undoubled(listing.below(name))) for split, name in folders.items()
        }
    else:
        splits = {split_called(listing.folder.name) or "train": class_folders(listing)}
    if "train" in splits and len(names := splits["train"].class_names or ()) < 2:
        raise S4Error(
            f"{splits['train'].name} has only one class folder, {names[0]}: "
            "put each class's images in a folder of its own"
        )
    return {split: [shard] for split, shard in splits.items()}


def class_folders(listing: Listing) -> Shard:
    """Each folder is a class, and owns the images at any depth below it."""
    images = listing.images()
    labelled = [parts for parts in images if len(parts) > 1]
    if not labelled or all(split_called(parts[0]) and len(parts) == 2 for parts in labelled):
        raise S4Error(
            f"{listing.folder} has no labelled images: put each class's images in a folder of "
            "its own, such as cat/1.jpg or train/cat/1.jpg"
        )
    listing.leave_out([parts for parts in images if len(parts) == 1], _LOOSE)
    _check_no_splits_inside(listing, labelled)
    classes = {parts[0] for parts in labelled}
    others = [p for p in listing.files if p[0] in classes and not is_image(p)]
    listing.leave_out(
        [parts for parts in others if not parts[-1].lower().endswith(_NOTES)],
        "the name does not end as an image's does",
    )
    labels, names = numbered([parts[0] for parts in labelled])
    return shard_of_files(str(listing.folder), list(map(listing.path, labelled)), labels, names)


def _check_no_splits_inside(listing: Listing, images: Sequence[Parts]) -> None:
    """Merging cat/train with cat/test would train on the user's test images."""
    inside: dict[str, str] = {}
    for top, folder in dict.fromkeys(parts[:2] for parts in images if len(parts) > 2):
        if split_called(folder) and inside.setdefault(top, folder) != folder:
            raise S4Error(
                f"{listing.folder / top} holds the splits {inside[top]} and {folder}: name it as "
                "the data or, if it is a class, put the splits above the classes, as in train/cat"
            )


def _unwrapped(listing: Listing) -> Listing:
    """Steps into the lone folder that unpacking an archive adds. A lone split stays a split."""
    images = [parts for parts in listing.images() if len(parts) > 1]
    if len({parts[0] for parts in images}) != 1 or all(len(parts) == 2 for parts in images):
        return listing
    holds_splits = all(split_in(parts[1]) for parts in images if len(parts) > 2)
    if split_called(images[0][0]) and not holds_splits:
        return listing
    listing.leave_out([parts for parts in listing.images() if len(parts) == 1], _LOOSE)
    return _unwrapped(listing.below(images[0][0]))


def _undoubled(split: Listing) -> Listing:
    """Steps into train/train, which an archive for each split unpacks to."""
    name, images = split.folder.name, split.images()
    return split.below(name) if all(p[0] == name and len(p) > 2 for p in images) else split


def _split_folders(listing: Listing, images: Sequence[Parts]) -> dict[str, str]:
    """A train folder that holds its images directly is a class, as it would be beside bus."""
    folders: dict[str, str] = {}
    for name in dict.fromkeys(parts[0] for parts in images if len(parts) > 2):
        if (split := split_in(name)) and folders.setdefault(split, name) != name:
            raise S4Error(
                f"both {folders[split]} and {name} in {listing.folder} are named as a {split} "
                "split: rename one, or put all class folders in one folder named train"
            )
    tops = dict.fromkeys(parts[0] for parts in images if len(parts) > 1)
    if len(folders) == 1 and (others := [name for name in tops if not split_in(name)]):
        (name,) = folders.values()
        raise S4Error(
            f"{listing.folder / name} could be a split, or a class like {others[0]} beside it: "
            "name that folder itself as the data, or put all class folders in one named train"
        )
    return folders
