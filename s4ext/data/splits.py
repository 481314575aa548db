"""A data set's training, validation and test images."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from s4ext.data.source import TensorSource
from s4ext.errors import S4Error

SPLITS = ("train", "val", "test")
_HELD_ONE_IN = 10
_MAX_HELD_IMAGES = 10_000

Positions = NDArray[np.int64]


class Data:
    """Decoded splits that share one list of classes. Asking for a missing one raises `S4Error`.

    Each split has `.images`, uint8 of shape [images, channels, side, side], and `.labels`.
    `splits` maps the names of those that exist to them, and `held_out` names those that were
    taken from the training images.
    """

    def __init__(
        self,
        origin: str,
        splits: Mapping[str, TensorSource],
        class_names: Sequence[str],
        held_out: Sequence[str] = (),
    ) -> None:
        self._origin = origin
        self.splits = {name: splits[name] for name in SPLITS if name in splits}
        self.class_names, self.held_out = tuple(class_names), tuple(held_out)
        self.channels = next(iter(splits.values())).images.shape[1]

    @property
    def train(self) -> TensorSource:
        return self._split("train")

    @property
    def val(self) -> TensorSource:
        return self._split("val")

    @property
    def test(self) -> TensorSource:
        return self._split("test")

    def __repr__(self) -> str:
        sizes = ", ".join(
            f"{len(split):,} {name}" + (" (held out)" if name in self.held_out else "")
            for name, split in self.splits.items()
        )
        return f"<Data from {self._origin}: {len(self.class_names)} classes, {sizes}>"

    def _split(self, name: str) -> TensorSource:
        check_split(self._origin, name, self.splits)
        return self.splits[name]


def check_split(origin: str, name: str, present: Collection[str]) -> None:
    if name in present:
        return
    if "train" in present:
        raise S4Error(
            f"{origin} has no labelled {name} split, and its training images are too few to hold "
            f"a tenth out: add images, or a {name} split"
        )
    raise S4Error(
        f"{origin} has no labelled {name} split, only {' and '.join(present)}: "
        f"add a {name} folder, or a file such as {name}.parquet"
    )


def divide(labels: Mapping[str, NDArray[np.int64]], seed: int) -> dict[str, Positions]:
    """Each split's positions among all these labels, joined in order, with training first.

    A missing val or test split is a tenth of the training images, with each class in proportion.
    """
    ends = np.cumsum([len(own) for own in labels.values()])
    splits = dict(zip(labels, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    count = min(len(labels.get("train", ())) // _HELD_ONE_IN, _MAX_HELD_IMAGES)
    for name in ("test", "val"):
        if count and name not in splits:
            pool = splits["train"]
            kept, held = _hold_out(labels["train"][pool], count, seed)
            splits["train"], splits[name] = pool[kept], pool[held]
    return splits


def _hold_out(labels: NDArray[np.int64], count: int, seed: int) -> tuple[Positions, Positions]:
    order = np.random.default_rng(seed).permutation(len(labels))
    labels = labels[order]
    sizes = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    rank = np.empty_like(order)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Taking the images that come earliest within their own class takes from all classes evenly.
    is_held = np.zeros(len(labels), dtype=bool)
    is_held[np.argsort((rank + 0.5) / sizes[labels], kind="stable")[:count]] = True
    return np.sort(order[~is_held]), order[is_held]
