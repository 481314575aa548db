"""Settles from the files' headers what a caller left open: the channels and the stored side."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from s4ext.data.decode import opened
from s4ext.data.pixels import is_grey, size_of
from s4ext.data.shard import Shard
from s4ext.data.target import Target
from s4ext.errors import S4Error
from s4ext.geometry import WHOLE

_SAMPLE = 1000


def channels_of(shards: Sequence[Shard]) -> int:
    """1 if every image is greyscale, else 3."""
    return 1 if all(grey for grey, _ in _headers(shards)) else 3


def typical_side(shards: Sequence[Shard]) -> int:
    """The median of the shorter sides, over a sample that is spread evenly."""
    every = max(sum(len(shard.labels) for shard in shards) // _SAMPLE, 1)
    return statistics.median_low([min(size) for _, size in _headers(shards, every)] or [1])


def settled(splits: Mapping[str, Sequence[Shard]], target: Target) -> Target:
    """Small images stay small where they can. The device enlarges them, batch by batch."""
    leading = next(iter(splits.values()))
    target = replace(target, channels=target.channels or channels_of(leading))
    if target.side is None:
        sides = [min(size) for _, size in _headers(leading)]
        return replace(target, image_size=statistics.median_low(sides or [1]))
    if target.geometry.is_exact:
        # Only images that need no resizing to share a square: two resizes are not the one.
        lengths = set[int]()
        for _, size in _headers(list(chain(*splits.values()))):
            lengths.update(size)
            if len(lengths) > 1 or max(lengths) >= target.side:
                return target
        return replace(target, image_size=max(lengths, default=1), geometry=WHOLE)
    longest, used = 1, min if target.is_format_1 else max
    for _, size in _headers(leading):
        if (longest := max(longest, used(size))) >= target.side:
            return target
    return replace(target, image_size=longest)


def _headers(shards: Sequence[Shard], every: int = 1) -> Iterator[tuple[bool, tuple[int, int]]]:
    """Whether each image is grey, and its size. `decode` reports the broken ones."""
    for shard in shards:
        for image in islice(shard.images(), 0, None, every):
            if isinstance(image[1], np.ndarray):
                yield len(image[1]) < 3, size_of(image[1])
                continue
            with suppress(S4Error), opened(image) as picture:
                yield is_grey(picture), picture.size
