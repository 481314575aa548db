"""What a reader of a data layout hands over: images and labels as they are stored."""

from __future__ import annotations

import math
import os
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext.data.classes import match_classes
from s4ext.data.pool import Originals
from s4ext.errors import S4Error

MAX_CLASSES = 1_000_000
# What Hugging Face data sets call their columns.
IMAGE_KEYS = ("img", "image")
LABEL_KEYS = ("label", "fine_label", "labels")

StoredImage = tuple[str, bytes | NDArray[np.integer[Any]] | None]
"""A name by which the user can find the image, and a file's contents, or pixels of 8 or 16 bits and
shape [channels, height, width], or None if the name is the path of a file."""


@dataclass(frozen=True)
class Shard:
    """Part of a split. Its labels count along its own `class_names`, if it has any.

    `version()` gives text that changes whenever the images do. `originals` describes images that
    the reader has already resized.
    """

    name: str
    labels: NDArray[np.int64]
    class_names: tuple[str, ...] | None
    images: Callable[[], Iterable[StoredImage]] = tuple
    version: Callable[[], Iterable[str]] = tuple
    originals: Originals | None = None

    def __post_init__(self) -> None:
        count = math.inf if self.class_names is None else len(self.class_names)
        if len(rows := np.flatnonzero((self.labels < 0) | (self.labels >= count))):
            raise S4Error(
                f"{self.name}, row {rows[0]}: label {self.labels[rows[0]]} is out of range, "
                f"which is {'0 or more' if self.class_names is None else f'0 to {count - 1}'}"
            )


def no_labels(count: int) -> NDArray[np.int64]:
    """One nameless class, so that the images are divided as any others are."""
    return np.zeros(count, np.int64)


def file_versions(*paths: str | Path) -> Iterator[str]:
    for path in paths:
        try:
            status = os.stat(path)
        except OSError as error:
            raise S4Error(f"{path} cannot be read: {error.strerror}") from None
        yield repr((os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def composed(name: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name)


def numbered(classes: Sequence[str]) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Labels for these class names, and the distinct names: sorted, by value if all are numbers."""
    spelling = {name: composed(name) for name in set(classes)}
    names = sorted(set(spelling.values()))
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    positions = {name: position for position, name in enumerate(names)}
    return np.array([positions[spelling[name]] for name in classes], dtype=np.int64), tuple(names)


def labels_and_names(
    values: NDArray[Any], declared: tuple[str, ...] | None, name: str
) -> tuple[NDArray[np.int64], tuple[str, ...] | None]:
    """From whole numbers, class names or one-hot rows."""
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.ndim != 1:
        raise S4Error(f"{name} must give one class for each image, not {list(values.shape)} values")
    if values.dtype.kind in "SU":
        labels, names = numbered([os.fsdecode(value) for value in values.tolist()])
        if not declared:
            return labels, names
        return aligned_labels(Shard(name, labels, names), declared, "its class list"), declared
    if values.dtype.kind not in "buif":
        raise S4Error(f"{name}: labels must be integers or names, not {values.dtype}")
    if len(odd := np.flatnonzero(~np.isfinite(values) | (values != np.rint(values)))):
        raise S4Error(
            f"{name}, row {odd[0]}: labels must be integers or names, not {values[odd[0]]}"
        )
    return values.astype(np.int64), declared


def classes_and_labels(
    splits: Mapping[str, Sequence[Shard]], given: Sequence[str] | None
) -> tuple[Sequence[str], dict[str, NDArray[np.int64]]]:
    """The classes, which are `given` or those of the first split, and each split's labels."""
    shards = [shard for own in splits.values() for shard in own]
    check_named_alike(shards)
    leading = next(iter(splits.values()))
    names = given or class_names_of(leading)
    if len(names) > MAX_CLASSES:
        raise S4Error(
            f"{leading[0].name} has {len(names):,} classes, and {MAX_CLASSES:,} is the limit"
        )
    owner = f"the class list {reprlib.repr(list(given))}" if given else leading[0].name
    if given and shards[0].class_names is None and _count_along(shards, given):
        return names, {
            s: np.concatenate([each.labels for each in own]) for s, own in splits.items()
        }
    return names, {
        split: np.concatenate([aligned_labels(shard, names, owner, bool(given)) for shard in own])
        for split, own in splits.items()
    }


def class_names_of(shards: Sequence[Shard]) -> tuple[str, ...]:
    """The classes of these shards, in the first one's order. Bare numbers name their classes."""
    if shards[0].class_names is None:
        return tuple(map(str, np.unique(np.concatenate([shard.labels for shard in shards]))))
    names = tuple(map(composed, shards[0].class_names))
    for shard in shards[1:]:
        known = set(names)
        names += tuple(name for name in map(composed, shard.class_names or ()) if name not in known)
    return names


def check_named_alike(shards: Sequence[Shard]) -> None:
    named = [shard for shard in shards if shard.class_names is not None]
    bare = [shard for shard in shards if shard.class_names is None]
    if named and bare:
        raise S4Error(
            f"{named[0].name} names its classes and {bare[0].name} does not, so their labels "
            "cannot be matched: store the class names in both, or in neither"
        )


def positions_among(own: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Where each of the data's classes is among a network's. Numbers are positions among words."""
    if tuple(own) == tuple(names[: len(own)]):
        return list(range(len(own)))
    if _are_numbers(own) and not _are_numbers(names) and not set(own) <= set(names):
        return [int(name) if int(name) < len(names) else None for name in own]
    return match_classes(own, names)


def aligned_labels(
    shard: Shard, names: Sequence[str], owner: str, by_position: bool = True
) -> NDArray[np.int64]:
    """The shard's labels, counted along `names`, which are those of `owner`.

    `by_position` lets numbers on one side stand for the names on the other.
    """
    if shard.class_names is None:
        values, labels = np.unique(shard.labels, return_inverse=True)
        shard = replace(shard, labels=labels, class_names=tuple(map(str, values)))
    own, names = (tuple(map(composed, each or ())) for each in (shard.class_names, names))
    if own != names[: len(own)] and len(set(own)) < len(own) and set(own) == set(names):
        raise S4Error(
            f"{shard.name} and {owner} list their classes differently, and a name repeats, "
            "so their labels cannot be matched: give both the same list"
        )
    if by_position or not (_are_numbers(own) or _are_numbers(names)):
        positions = positions_among(own, names)
    else:
        places = {name: position for position, name in enumerate(names)}
        positions = [places.get(name) for name in own]
    labels = np.array([-1 if each is None else each for each in positions], np.int64)[shard.labels]
    if len(unknown := shard.labels[labels < 0]):
        raise S4Error(
            f"{shard.name} has images of class {own[unknown[0]]!r}, which {owner} lacks: "
            "name the class alike in both, or remove those images"
        )
    return labels


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _count_along(shards: Sequence[Shard], names: Sequence[str]) -> bool:
    """Whether bare numbers are positions among `names`, and not those names themselves."""
    values = class_names_of(shards)
    return int(values[-1]) < len(names) and set(values).isdisjoint(names)
