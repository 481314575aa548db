"""What a reader of a data layout hands over: undecoded images, and labels as they are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from s4ext.errors import S4Error

MAX_CLASSES = 1_000_000

EncodedImage = tuple[str, bytes]
"""A name by which the user can find the image, and its file's contents."""


@dataclass(frozen=True)
class Shard:
    """Part of a split. Its labels count along its own `class_names`, if it has any."""

    name: str
    labels: NDArray[np.int64]
    class_names: tuple[str, ...] | None
    images: Callable[[], Iterator[EncodedImage]]

    def __post_init__(self) -> None:
        count = MAX_CLASSES if self.class_names is None else len(self.class_names)
        if len(rows := np.flatnonzero((self.labels < 0) | (self.labels >= count))):
            raise S4Error(
                f"{self.name}, row {rows[0]}: label {self.labels[rows[0]]} is out of range, "
                f"which is 0 to {count - 1}"
            )


def class_names_of(shards: Sequence[Shard]) -> tuple[str, ...]:
    """The classes of these shards, in the first one's order."""
    if shards[0].class_names is None:
        return tuple(map(str, range(max(shard.labels.max() for shard in shards) + 1)))
    names = shards[0].class_names
    for shard in shards[1:]:
        known = set(names)
        names += tuple(name for name in shard.class_names or () if name not in known)
    return names


def aligned_labels(shard: Shard, names: tuple[str, ...], first: Shard) -> NDArray[np.int64]:
    """The shard's labels, counted along `names`, which began with those of `first`."""
    if (shard.class_names is None) != (first.class_names is None):
        named, bare = (first, shard) if shard.class_names is None else (shard, first)
        raise S4Error(
            f"{named.name} names its classes and {bare.name} does not, so their labels cannot be "
            "matched: store the class names in both, or in neither"
        )
    own = shard.class_names or tuple(map(str, range(shard.labels.max() + 1)))
    if own == names[: len(own)]:
        return shard.labels
    positions = {name: position for position, name in enumerate(names)}
    if len(positions) < len(names) or len(set(own)) < len(own):
        raise S4Error(
            f"{shard.name} and {first.name} list their classes differently, and a name repeats, "
            "so their labels cannot be matched: give both the same list"
        )
    labels = np.array([positions.get(name, -1) for name in own], dtype=np.int64)[shard.labels]
    if len(unknown := shard.labels[labels < 0]):
        raise S4Error(
            f"{shard.name} has images of class {own[unknown[0]]!r}, which {first.name} lacks"
        )
    return labels
