"""Loads a data set: decodes its images, and divides them into splits."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch

from s4ext.data.demo import CLASS_NAMES, DEMO, SIDE, demo_splits
from s4ext.data.division import HELD_ONE_IN, SPLITS, Division, Labels, by_content, by_position
from s4ext.data.identity import identity_of
from s4ext.data.origin import Origin, Shards
from s4ext.data.pool import ORIGINAL, Findings, Pool
from s4ext.data.shard import Shard, classes_and_labels, no_labels
from s4ext.data.split import Split
from s4ext.data.splits import Data, check_split
from s4ext.data.target import Target
from s4ext.errors import S4Error, S4Warning
from s4ext.preprocessing import Preprocessing
from s4ext.seen import Seen
from s4ext.space.values import checked_integer


def load_data(
    path: Any,
    *,
    image_size: int | None = None,
    channels: int | None = None,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    seen: Seen | None = None,
    seed: int = 0,
    labelled: bool | None = True,
    on_progress: Callable[[int, int], object] | None = None,
) -> Data:
    """Decode images once, into memory or, if they are many, into a mapped file.

    A missing val or test split is about a tenth of the training images, picked by their content.

    Args:
        path: a folder or a file in a layout of docs/data.md, "builtin:demo",
            "torchvision:cifar10" or "torchvision:cifar100" (which download), a `Dataset`, or a
            dict from "train", "val" and "test" to datasets.
        image_size: the side that whole images are resized to, unless all the training images
            are smaller. The default is the median of their shorter sides.
        channels: 1 or 3. The default is 1 only if all the training images are greyscale.
        preprocessing: a network's, in place of those two. Files are then read just as it needs.
        class_names: what labels count along, such as a trained network's. The default is the
            training split's.
        seen: a supernet's `seen`. What it trained on is not scored, and what it held out is not
            trained on.
        seed: picks the images that are held out.
        labelled: False takes every image and no labels, and None does so if there are none. The
            result then has no `class_names`, and every label is -1.
        on_progress: called with the images decoded so far, and their total.

    Returns:
        The splits, as `.train`, `.val` and `.test`.

    Raises:
        S4Error: the layout has no reading or two, or an image is broken.

    Example:
        >>> load_data("builtin:demo").train.images.shape
        torch.Size([9000, 1, 28, 28])
    """
    target = _target(image_size, channels, preprocessing)
    seed = checked_integer("seed", seed, 0)
    if class_names is not None and not _is_list_of_names(class_names):
        raise S4Error(f"class_names must be a list of names, not {class_names!r:.60}")
    if not isinstance(seen, Seen | None):
        raise S4Error(f"seen must be a supernet's .seen, not {seen!r:.60}")
    images = decode_data(path, target, class_names, on_progress, labelled=labelled)
    if seen is None and target.is_format_1 and images.class_names:
        seen = images.seen_by_format_1(seed)
    return images.divided(seed, seen)


@dataclass(frozen=True)
class Undivided:
    """Decoded images with their labels. Those with no `origin` are the demo's."""

    origin: Origin | None
    target: Target
    pool: Pool
    class_names: Sequence[str]
    labels: Labels

    def divided(
        self,
        seed: int,
        seen: Seen | None = None,
        as_format_1: bool = False,
        by_class: bool = True,
        val_share: float = 1 / HELD_ONE_IN,
    ) -> Data:
        """The demo never changes, so it keeps the exact tenth that format 1 held out.

        `by_class` gives each split an image of each class, training first.
        """
        identities = self.pool.identities
        division = by_position(self.labels, seed) if as_format_1 or not self.origin else None
        if division is None or (seen and self._goes_against(division, seen)):
            classes = {name: own * by_class for name, own in self.labels.items()}
            division = by_content(classes, identities, seed, seen or Seen(), val_share)
        name = str(self.origin or DEMO)
        if not division.rows:
            raise S4Error(f"{name} has no images left, since {division.left_out[-1][2]}")
        _warn(name, division, bool(self.class_names))
        labels = np.concatenate(list(self.labels.values()))
        if not self.class_names:
            labels.fill(-1)
        shared = self.class_names, self.target, self.origin
        splits = {
            split: Split(self.pool, rows, torch.from_numpy(labels[rows]), *shared)
            for split, rows in division.rows.items()
        }
        return Data(name, splits, self.class_names, self.target.geometry, division)

    def seen_by_format_1(self, seed: int) -> Seen | None:
        """For a network with no record: the splits that `load_data` then gave."""
        images = self
        with suppress(S4Error), warnings.catch_warnings(action="ignore", category=S4Warning):
            # It found other files, and one more or less moves all that it held out.
            if self.origin and self.origin.path:
                images = decode_data(self.origin.path, self.target, format_1=True)
            return images.divided(seed, as_format_1=True).train.seen
        return None

    def _goes_against(self, division: Division, seen: Seen) -> bool:
        held = seen.held_out
        return any(
            np.isin(self.pool.identities[rows], held if name == "train" else seen.train).any()
            for name, rows in division.rows.items()
        )


def decode_data(
    path: Any,
    target: Target,
    class_names: Sequence[str] | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    format_1: bool = False,
    labelled: bool | None = True,
) -> Undivided:
    """`format_1` finds the files as the runs of that format did."""
    if isinstance(path, str) and path == DEMO:
        demo = _demo(target, class_names)
        return replace(demo, class_names=()) if labelled is False else demo
    origin = Origin(path, on_progress, format_1, labelled)
    shards = origin.shards(target)
    if origin.labelled:
        names, labels = classes_and_labels(shards, class_names)
    else:
        counts = {name: sum(len(each.labels) for each in own) for name, own in shards.items()}
        names, labels = (), {name: no_labels(count) for name, count in counts.items()}
    return Undivided(origin, target, origin.decoded(shards, target), names, labels)


def _quietly_found(origin: Origin) -> Shards:
    """`load_data` gives the warnings."""
    with warnings.catch_warnings(action="ignore", category=S4Warning):
        return origin.shards(Target())


def class_names_in(path: Any) -> Sequence[str]:
    """Those that `load_data` would find, without decoding. Unlabelled images have none."""
    if isinstance(path, str) and path == DEMO:
        return CLASS_NAMES
    shards = _quietly_found(origin := Origin(path, labelled=None))
    return classes_and_labels(shards, None)[0] if origin.labelled else ()


def classes_and_channels(path: str | PathLike[str], needed: Iterable[str] = ()) -> tuple[int, int]:
    """How many of each `load_data` would find, without decoding.

    It must also find the `needed` splits, or enough images to hold them out. Train implies val.
    """
    if path == DEMO:
        return len(CLASS_NAMES), 1

    from s4ext.data.survey import channels_of

    shards = _quietly_found(Origin(path))
    names, labels = classes_and_labels(shards, None)
    present = SPLITS if len(labels.get("train", ())) >= HELD_ONE_IN else labels.keys()
    needed = list(needed)
    for name in needed + ["val"] * ("train" in needed):
        check_split(str(path), name, present)
    return len(names), channels_of(next(iter(shards.values())))


class DataShape(NamedTuple):
    classes: int
    channels: int
    side: int
    """The typical image's shorter one."""


def shape_of_data(path: Any) -> DataShape:
    """Without decoding."""
    if isinstance(path, str) and path == DEMO:
        return DataShape(len(CLASS_NAMES), 1, SIDE)

    from s4ext.data.survey import channels_of, typical_side

    shards = _quietly_found(Origin(path))
    names, leading = classes_and_labels(shards, None)[0], next(iter(shards.values()))
    return DataShape(len(names), channels_of(leading), typical_side(leading))


def _target(
    image_size: int | None, channels: int | None, preprocessing: Preprocessing | None
) -> Target:
    if preprocessing is None:
        size = None if image_size is None else checked_integer("image_size", image_size, 1)
        target = Target(channels, size)
    elif not isinstance(preprocessing, Preprocessing):
        raise S4Error(f"preprocessing must be a network's, not {type(preprocessing).__name__}")
    else:
        target = Target.of(preprocessing)
        if image_size not in (None, target.image_size) or channels not in (None, target.channels):
            raise S4Error("preprocessing sets image_size and channels: leave those out")
    if target.channels not in (None, 1, 3):
        raise S4Error(f"images have 1 or 3 channels, not {target.channels!r}")
    return target


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


def _warn(origin: str, division: Division, labelled: bool) -> None:
    messages = [
        f"{origin}: the {split} split leaves out {count:,} of its images, since {reason}"
        for split, count, reason in division.left_out
    ]
    if "test" in division.held_out and labelled:
        sizes = {name: len(division.rows.get(name, ())) for name in ("train", *division.held_out)}
        messages.append(
            f"{origin} has no labelled test split, so {sizes['test']:,} of its "
            f"{sum(sizes.values()):,} training images are held out as one"
        )
    for message in messages:
        warnings.warn(message, S4Warning, stacklevel=4)


def _demo(target: Target, class_names: Sequence[str] | None) -> Undivided:
    stored = demo_splits()
    shards = {
        name: [Shard(DEMO, split.labels.numpy(), CLASS_NAMES)] for name, split in stored.items()
    }
    pixels = np.concatenate([split.images for split in stored.values()])
    originals = np.array([(identity_of(image), *image.shape[1:]) for image in pixels], ORIGINAL)
    pool = Pool(pixels.repeat(target.channels or 1, axis=1), Findings(originals))
    return Undivided(None, target, pool, *classes_and_labels(shards, class_names))
