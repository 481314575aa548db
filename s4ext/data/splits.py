"""A data set's training, validation and test images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from s4ext.data.source import TensorSource
from s4ext.errors import S4Error

_VAL_ONE_IN = 10
_MAX_VAL_IMAGES = 10_000


class Data:
    """Decoded splits that share one list of classes. Asking for a missing one raises `S4Error`.

    Each split has `.images`, uint8 of shape [images, channels, side, side], and `.labels`.
    """

    def __init__(
        self, origin: str, splits: Mapping[str, TensorSource], class_names: Sequence[str], seed: int
    ) -> None:
        self._origin, self._splits = origin, dict(splits)
        self.class_names = tuple(class_names)
        self.channels = next(iter(splits.values())).images.shape[1]
        if "train" in splits and "val" not in splits:
            self._splits["train"], self._splits["val"] = _hold_out(splits["train"], seed)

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
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in self._splits.items())
        return f"<Data from {self._origin}: {len(self.class_names)} classes, {sizes}>"

    def _split(self, name: str) -> TensorSource:
        if name not in self._splits:
            raise missing_split(self._origin, name)
        return self._splits[name]


def missing_split(origin: str, name: str) -> S4Error:
    return S4Error(f"{origin} has no labelled {name} split: add a file such as {name}.parquet")


def _hold_out(split: TensorSource, seed: int) -> tuple[TensorSource, TensorSource]:
    """Set aside a tenth, with each class in proportion."""
    count = min(len(split) // _VAL_ONE_IN, _MAX_VAL_IMAGES)
    if not count:
        raise S4Error(
            f"{len(split)} training images are too few to hold a tenth out for validation: "
            "add images, or a val split"
        )
    order = np.random.default_rng(seed).permutation(len(split))
    labels = split.labels.numpy()[order]
    sizes = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    rank = np.empty_like(order)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Taking the images that come earliest within their own class takes from all classes evenly.
    is_held = np.zeros(len(labels), dtype=bool)
    is_held[np.argsort((rank + 0.5) / sizes[labels], kind="stable")[:count]] = True
    kept, held = torch.from_numpy(np.sort(order[~is_held])), torch.from_numpy(order[is_held])
    return TensorSource(*split.read(kept)), TensorSource(*split.read(held))
