"""Decodes stored images to one number of channels and one side."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from s4ext.data.identity import identity_of
from s4ext.data.levels import EIGHT_BITS, FULL_RANGE, Deep, extremes, levels_for
from s4ext.data.pixels import DAMAGE, size_of, to_pixels, too_large, upright
from s4ext.data.pool import ORIGINAL, Findings, Originals, Pixels, Store
from s4ext.data.shard import Shard, StoredImage
from s4ext.data.target import Target
from s4ext.errors import S4Error
from s4ext.preprocessing import Levels

OnProgress = Callable[[int, int], object] | None

_IMAGES_AT_ONCE, _BYTES_AT_ONCE = 512, 2**28
# Smaller files spend their time in Python, where threads only get in each other's way.
_MIN_BYTES_FOR_THREADS = 8192
_BROKEN_IMAGES_NAMED = 10
# A JPEG is known by its smallest draft of at least this side, so this must never change.
_DRAFT_SIDE = 320


def decode(shards: Sequence[Shard], target: Target, store: Store, report: OnProgress) -> Findings:
    """Store each image in its row. All the broken ones are reported together, at the end."""
    count = sum(len(shard.labels) for shard in shards)
    originals = np.zeros(count, ORIGINAL)
    deep: dict[int, _Depth] = {}
    drafted = set[int]()

    def first_pass(row: int, image: StoredImage) -> None:
        given = image[1]
        if isinstance(given, np.ndarray) and _is_ready(given, target):
            originals[row] = identity_of(given), *size_of(given)
            store(row, given.view(np.uint8))
            return
        content, size = _content(image, _DRAFT_SIDE)
        originals[row] = identity_of(content), *size
        if isinstance(content, np.ndarray):
            deep[row] = _Depth(*extremes(content, not target.is_format_1), content.itemsize)
            return
        if content.size != size:
            drafted.add(row)
            needed = target.side if target.geometry.mode == "whole" else None
            if needed is None or needed > min(content.size):
                content, _ = _content(image, needed)
        with _blamed(image[0]):
            pixels = to_pixels(content, target)
        store(row, pixels)

    _for_each(shards, first_pass, target, report)
    _join_lossless_copies(shards, originals, drafted, target)
    first = 0
    for shard in shards:
        if shard.originals is not None:
            originals[first : first + len(shard.labels)] = shard.originals
        first += len(shard.labels)
    if not deep:
        return Findings(originals)
    return Findings(originals, *_decode_deep(shards, deep, target, store, report))


def pixels_of(image: StoredImage, target: Target) -> Pixels:
    """One image alone. If it has more than 8 bits, the target must give its levels."""
    least = max(target.side or 0, _DRAFT_SIDE) if target.geometry.mode == "whole" else None
    content, _ = _content(image, least)
    with _blamed(image[0]):
        return to_pixels(content, target)


class _Depth(NamedTuple):
    low: int
    high: int
    bytes: int


def _decode_deep(
    shards: Sequence[Shard],
    deep: dict[int, _Depth],
    target: Target,
    store: Store,
    report: OnProgress,
) -> tuple[Levels, Levels]:
    """Now that all their values are known. Gives their own levels, and those that were used."""
    lows, highs, widths = np.array(list(deep.values())).T
    own = levels_for(int(lows.min()), int(highs.max()))
    if target.is_format_1 and own != EIGHT_BITS:
        own = FULL_RANGE
    used, is_wide = target.levels or own, widths == 4
    # NumPy's integers end up in 32-bit files. Beside 16-bit ones, they are no dark part of those.
    are_bytes = not is_wide.all() and ((lows >= 0) & (highs <= 255))[is_wide].all()

    def second_pass(row: int, image: StoredImage) -> None:
        if row in deep:
            levels = EIGHT_BITS if are_bytes and deep[row].bytes == 4 else used
            store(row, to_pixels(_content(image, None)[0], replace(target, levels=levels)))

    _for_each(shards, second_pass, target, report)
    return own, used


@contextmanager
def opened(image: StoredImage) -> Iterator[Image.Image]:
    name, contents = image
    assert not isinstance(contents, np.ndarray)
    with _blamed(name), Image.open(name if contents is None else BytesIO(contents)) as picture:
        yield picture


def _is_ready(pixels: Deep, target: Target) -> bool:
    return pixels.dtype == np.uint8 and pixels.shape == (target.channels, target.side, target.side)


def _content(image: StoredImage, least: int | None) -> tuple[Image.Image | Deep, tuple[int, int]]:
    """With its full size, upright. A JPEG is decoded at as little as an eighth, down to `least`."""
    if isinstance(image[1], np.ndarray):
        return upright(image[1]), size_of(image[1])
    with opened(image) as picture:
        if least is None or not isinstance(picture, JpegImageFile):
            return (content := upright(picture)), size_of(content)
        full = picture.size
        picture.draft(None, (least, least))
        content = upright(picture)
        return content, full if size_of(content) == picture.size else full[::-1]


def _join_lossless_copies(
    shards: Sequence[Shard], originals: Originals, drafted: set[int], target: Target
) -> None:
    """A large JPEG is known by its draft. A PNG of its full pixels takes the same identity."""
    if not drafted:
        return
    is_drafted = np.zeros(len(originals), bool)
    is_drafted[list(drafted)] = True
    sizes = originals["width"].astype(np.int64) << 32 | originals["height"]
    suspects = is_drafted & np.isin(sizes, sizes[~is_drafted])
    if not suspects.any():
        return
    identities, by_full_pixels = originals["identity"], dict[int, int]()

    def look(row: int, image: StoredImage) -> None:
        if suspects[row]:
            by_full_pixels[identity_of(_content(image, None)[0])] = identities[row]

    _for_each(shards, look, target, None)
    identities[:] = [by_full_pixels.get(each, each) for each in identities.tolist()]


def _for_each(
    shards: Sequence[Shard],
    visit: Callable[[int, StoredImage], None],
    target: Target,
    report: OnProgress,
) -> None:
    def attempt(job: tuple[int, StoredImage]) -> str | None:
        try:
            visit(*job)
        except S4Error as error:
            return str(error)
        return None

    done, broken, total = 0, list[str](), sum(len(shard.labels) for shard in shards)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for shard in shards:
            for chunk in _chunks(shard.images()):
                work = np.mean([_work(image, target) for image in chunk[::32]])
                each = map if work < _MIN_BYTES_FOR_THREADS else pool.map
                broken += filter(None, each(attempt, enumerate(chunk, done)))
                done += len(chunk)
                if report:
                    report(done, total)
    if len(broken) == 1:
        raise S4Error(f"{broken[0]}. Replace or remove it")
    if broken:
        named = "\n".join(broken[:_BROKEN_IMAGES_NAMED])
        raise S4Error(f"{len(broken):,} images are broken. Replace or remove them:\n{named}")


def _chunks(images: Iterable[StoredImage]) -> Iterator[list[StoredImage]]:
    chunk, held = [], 0
    for image in images:
        chunk.append(image)
        contents = image[1]
        held += contents.nbytes if isinstance(contents, np.ndarray) else len(contents or b"")
        if len(chunk) == _IMAGES_AT_ONCE or held > _BYTES_AT_ONCE:
            yield chunk
            chunk, held = [], 0
    if chunk:
        yield chunk


def _work(image: StoredImage, target: Target) -> int:
    """About how many bytes Pillow has to go through."""
    name, contents = image
    if contents is None:
        return os.path.getsize(name) if os.path.isfile(name) else 0
    if isinstance(contents, bytes):
        return len(contents)
    return 0 if _is_ready(contents, target) else contents.size


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise too_large(name) from None
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            cause = "it is in no format that Pillow reads"
        raise S4Error(f"{name} is a broken image: {cause}") from None
