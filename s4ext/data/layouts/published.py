"""Reads Tiny ImageNet and SUN397 as their archives unpack."""

from __future__ import annotations

import numpy as np

from s4ext.data.layouts.archive import File
from s4ext.data.layouts.listing import Listing, Parts
from s4ext.data.layouts.tree import class_folders
from s4ext.data.shard import Shard, composed, numbered
from s4ext.errors import S4Error

_ANNOTATIONS = "val_annotations.txt"
_SUN_PARTITION = {"train": "Training_01.txt", "test": "Testing_01.txt"}


def read_tiny_imagenet(listing: Listing) -> dict[str, list[Shard]] | None:
    """Its test images have no labels, so its val split is the test split, as in papers."""
    roots = [parts[:-1] for parts in listing.named("wnids.txt")]
    roots += [parts[:-2] for parts in listing.named(_ANNOTATIONS) if parts[-2:-1] == ("val",)]
    for root in (listing.below(*parts) for parts in roots):
        train, val = root.below("train"), root.below("val")
        if train.images and val.images:
            splits = {"train": [class_folders(train)], "test": [_tiny_val(val)]}
            if _is_sorted(test := root.below("test")):
                splits |= {"val": splits["test"], "test": [class_folders(test)]}
            return splits
    if (_ANNOTATIONS,) in listing.files:
        return {"test": [_tiny_val(listing)]}
    return None


def _is_sorted(split: Listing) -> bool:
    """Whether its images were moved into class folders, as many do for torchvision's sake."""
    return any(len(parts) > 1 and parts[0] != "images" for parts in split.images)


def _tiny_val(val: Listing) -> Shard:
    if _is_sorted(val):
        return class_folders(val)
    path = val.file((_ANNOTATIONS,))
    classes: dict[str, str] = {}
    for number, line in _lines(path):
        if len(fields := line.split()) < 2:
            raise S4Error(f"{path}, line {number}: expected a file and its class, not {line!r:.60}")
        name, wnid = map(composed, fields[:2])
        if classes.setdefault(name, wnid) != wnid:
            raise S4Error(f"{path}, line {number}: {name} already has the class {classes[name]}")
    files = {composed(parts[-1]): parts for parts in val.images}
    if unlisted := sorted(files.keys() - classes.keys()):
        raise S4Error(f"{path} has no line for {unlisted[0]}: add one, or remove the image")
    if missing := sorted(classes.keys() - files.keys()):
        raise S4Error(f"{path} lists {missing[0]}, which is missing: unpack the archive again")
    return val.shard(str(path), [*files.values()], *numbered([classes[f] for f in files]))


def read_sun397(listing: Listing) -> dict[str, list[Shard]] | None:
    """Classes lie at two depths, as a/abbey and a/apartment_building/outdoor do."""
    # The archive of partitions has a copy of the list, with no images beside it.
    for parts in listing.named("ClassName.txt"):
        root = listing.below(*parts[:-1])
        images = root.images
        if any(len(image) > 2 and len(image[0]) == 1 for image in images):
            break
    else:
        return None
    class_list = root.file(("ClassName.txt",))
    folders = list(dict.fromkeys(_parts(line) for _, line in _lines(class_list)))
    positions = {folder: position for position, folder in enumerate(folders)}
    names = tuple("/".join(folder[1:]) for folder in folders)
    paths = {tuple(map(composed, image)): image for image in images}

    def shard(name: str, chosen: list[Parts]) -> list[Shard]:
        if not chosen:
            raise S4Error(f"{name} lists no images")
        for image in chosen:
            if image[:-1] not in positions:
                raise S4Error(f"{root.file(paths[image])} is in no class that {class_list} lists")
        labels = np.array([positions[image[:-1]] for image in chosen], dtype=np.int64)
        return [root.shard(name, [paths[image] for image in chosen], labels, names)]

    lists = {split: listing.named(name) for split, name in _SUN_PARTITION.items()}
    if not any(lists.values()):
        return {"train": shard(str(root.folder), list(paths))}
    if not all(lists.values()):
        raise S4Error(
            f"{listing.folder} needs both {' and '.join(_SUN_PARTITION.values())}, or neither"
        )
    files = {split: listing.file(found[0]) for split, found in lists.items()}
    return {split: shard(str(file), _listed(file, paths)) for split, file in files.items()}


def _listed(partition: File, paths: dict[Parts, Parts]) -> list[Parts]:
    lines = _lines(partition)
    for number, line in lines:
        if _parts(line) not in paths:
            raise S4Error(f"{partition}, line {number}: there is no image {line!r:.100}")
    return list(dict.fromkeys(_parts(line) for _, line in lines))


def _parts(line: str) -> Parts:
    return tuple(composed(line).replace("\\", "/").strip("/").split("/"))


def _lines(path: File) -> list[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    try:
        text = path.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise S4Error(f"{path} is not UTF-8 text: save it as UTF-8") from None
    return [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
