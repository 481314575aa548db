"""Tells folders of splits from folders of classes, by their names and by what they hold."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from s4ext.data.layouts.listing import Listing, Parts
from s4ext.data.layouts.split_names import (
    held_out_split,
    is_held_out,
    split_alone,
    split_called,
    split_in,
)
from s4ext.errors import NoLabelsError, S4Error

_AS_SPLITS = "call them train, val and test"
_AS_CLASSES = "put all class folders in one named train"
_NO_SPLIT = re.compile(
    "extra|add|more|new|old|aug|synth|mask|annot|seg|unlab|back|bak|cop|orig|raw|crop|resiz|sampl",
    re.IGNORECASE,
)
_NO_CLASS = re.compile(
    r"(jpeg)?(images|imgs)[\W_]*((part)?[\W_]*\d+)?|(unlabell?ed|unsorted)([\W_]*(images|data))?",
    re.IGNORECASE,
)
# These are as likely to be classes, as in valid and invalid.
_CLASS_OR_SPLIT = ("train", "training", "valid", "dev")


@dataclass(frozen=True)
class _Folder:
    """`inside` names its folders of images, past the repeat of its own name that unzipping adds."""

    name: str
    count: int
    inside: frozenset[str]

    def mirrors(self, other: _Folder) -> bool:
        """Whether most of its folders are also in the other, as the classes of splits are."""
        return len(other.inside) > 1 and 2 * len(self.inside & other.inside) > len(self.inside)


def split_folders(listing: Listing) -> dict[str, str]:
    """The folder of each split, or nothing if the folders are classes.

    A train folder that holds its images directly is a class, as it would be beside bus.
    """
    folders = _folders(listing.images)
    found = named_split_folders(listing)
    unnamed = [each for each in folders if each.inside and each.name not in found.values()]
    for each in unnamed:
        if is_held_out(each.name) and (split := held_out_split(found)):
            found[split] = each.name
    if not found:
        if not split_alone(listing.name):
            _check_are_classes(listing, folders)
        return found
    leading = max((f for f in folders if f.name in found.values()), key=lambda f: f.count)
    others = [f for f in folders if f.name not in found.values() and not split_in(f.name)]
    alike = [each for each in others if each.mirrors(leading) or leading.mirrors(each)]
    if len(alike) == 1 and not _NO_SPLIT.search(name := alike[0].name):
        is_larger = alike[0].count > leading.count
        if "train" not in found and is_larger:
            return found | {"train": name}
        if found.keys() == {"train"} and alike[0].count < leading.count:
            return found | {"test": name}
    if len(found) == 1 and alike:
        raise S4Error(
            f"{listing.folder / alike[0].name} has the class folders of {leading.name}, and could "
            f"be a split of its own or part of that one: {_AS_SPLITS}, or move it inside or away"
        )
    if len(found) == 1 and (others := [f for f in others if not is_held_out(f.name)]):
        raise S4Error(
            f"{listing.folder / leading.name} could be a split, or a class like {others[0].name} "
            f"beside it: name that folder itself as the data, or {_AS_CLASSES}"
        )
    return found


def named_split_folders(listing: Listing) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in dict.fromkeys(parts[0] for parts in listing.images if len(parts) > 2):
        if (split := split_in(name)) and found.setdefault(split, name) != name:
            raise S4Error(
                f"both {found[split]} and {name} in {listing.folder} are named as a {split} "
                f"split: rename one, or {_AS_CLASSES}"
            )
    return found


def _folders(images: list[Parts]) -> list[_Folder]:
    counts, inside = Counter[str](), defaultdict[str, set[str]](set)
    for parts, count in Counter(parts[:-1] for parts in images if len(parts) > 1).items():
        counts[parts[0]] += count
        inside[parts[0]].update(parts[2:3] if parts[1:2] == parts[:1] else parts[1:2])
    return [_Folder(name, count, frozenset(inside[name])) for name, count in counts.items()]


def _check_are_classes(listing: Listing, folders: list[_Folder]) -> None:
    if len(folders) < 2:
        return
    largest = max(folders, key=lambda folder: (len(folder.inside), folder.count))
    alike = [each for each in folders if each is not largest and each.mirrors(largest)]
    inside = " and ".join(sorted(largest.inside)[:2])
    # The reader of class folders has a better message for splits inside them.
    if len(set(map(split_called, largest.inside)) - {None}) > 1:
        return
    if 2 * (len(alike) + 1) > len(folders) and alike:
        raise S4Error(
            f"{largest.name} and {alike[0].name} in {listing.folder} could be splits, with "
            f"classes such as {inside}, or classes themselves: {_AS_SPLITS}, or {_AS_CLASSES}"
        )
    names = {each.name for each in folders}
    for each in folders:
        if 2 * len(repeated := sorted(each.inside & names)) > max(len(each.inside), 2):
            raise S4Error(
                f"{listing.folder / each.name} has {repeated[0]} and {repeated[1]} again, so it "
                f"could be a copy of the data, or a class: move it away, or {_AS_CLASSES}"
            )
    is_alone = sum(bool(each.inside) for each in folders) == 1
    if is_alone and len(largest.inside) > 1 and 2 * largest.count > len(listing.images):
        other = next(each for each in folders if each is not largest)
        raise S4Error(
            f"{listing.folder / largest.name} could be the data, with classes such as {inside}, "
            f"or a class like {other.name} beside it: name that folder itself, or {_AS_CLASSES}"
        )
    roles = [split_in(each.name) or is_held_out(each.name) for each in folders]
    if all(roles) and len(set(roles)) > 1:
        raise NoLabelsError(
            f"{listing.folder} has no labelled images, since {folders[0].name} and "
            f"{folders[1].name} are named as splits: give each a folder for each class, or a "
            f"table of labels. If they are classes, {_AS_CLASSES}"
        )
    for name in (each.name for each in folders):
        is_split = split_called(name) or is_held_out(name)
        if (is_split and name.lower() not in _CLASS_OR_SPLIT) or _NO_CLASS.fullmatch(name):
            raise S4Error(
                f"{listing.folder / name} could hold images without labels, or be a class: move "
                f"it away or add a table of labels, or else {_AS_CLASSES}"
            )
