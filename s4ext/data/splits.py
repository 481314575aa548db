"""A data set's training, validation and test images."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from s4ext.data.division import SPLITS, Division
from s4ext.data.split import Split
from s4ext.errors import S4Error
from s4ext.geometry import Geometry
from s4ext.seen import Seen


class Data:
    """Decoded splits that share one list of classes. Asking for a missing one raises `S4Error`.

    Attributes:
        train, val, test: each has `.images`, uint8 of shape [images, channels, side, side], int64
            `.labels`, `.class_names`, and `.read(positions)` for some images and their labels.
        splits: those that exist, by name.
        held_out: the names of those that were taken from the training images.
        class_names: what the labels count along. It is empty if there are no labels.
        channels: 1 or 3.
        geometry: how the images became squares.
    """

    def __init__(
        self,
        origin: str,
        splits: Mapping[str, Split],
        class_names: Sequence[str],
        geometry: Geometry,
        division: Division,
    ) -> None:
        self._origin, self._left_out, self.geometry = origin, division.left_out, geometry
        self.splits = {name: splits[name] for name in SPLITS if name in splits}
        self.class_names, self.held_out = tuple(class_names), tuple(division.held_out)
        self.channels = next(iter(splits.values())).shape[1]
        identities = {name: split.identities for name, split in self.splits.items()}
        for name, split in self.splits.items():
            held = {other: identities[other] for other in identities.keys() - {"train"}}
            split.seen = Seen(train=identities[name], **held)
            if name in self.held_out:
                split.drawn = np.setdiff1d(identities[name], identities.get("train", []))

    @property
    def train(self) -> Split:
        return self._split("train")

    @property
    def val(self) -> Split:
        return self._split("val")

    @property
    def test(self) -> Split:
        return self._split("test")

    def __repr__(self) -> str:
        sizes = ", ".join(
            f"{len(split):,} {name}" + (" (held out)" if name in self.held_out else "")
            for name, split in self.splits.items()
        )
        return f"<Data from {self._origin}: {len(self.class_names) or 'no'} classes, {sizes}>"

    def _split(self, name: str) -> Split:
        reasons = [reason for split, _, reason in self._left_out if split == name]
        if reasons and name not in self.splits:
            raise S4Error(
                f"{self._origin} has no {name} images left, since {reasons[-1]}: add other images"
            )
        check_split(self._origin, name, self.splits)
        return self.splits[name]


def check_split(origin: str, name: str, present: Collection[str]) -> None:
    if name in present:
        return
    if "train" in present:
        raise S4Error(
            f"{origin} has no labelled {name} split, and its training images are too few to hold "
            f"a tenth out, once copies and any that were trained on are set aside: add images, or "
            f"a {name} split"
        )
    raise S4Error(
        f"{origin} has no labelled {name} split, only {' and '.join(present)}: "
        f"add a {name} folder, or a file such as {name}.parquet"
    )
