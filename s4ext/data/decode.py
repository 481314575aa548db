"""Decodes stored images to one number of channels and one side."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from s4ext.data.cache import Pixels, Store
from s4ext.data.pixels import DAMAGE, as_picture, is_grey, to_pixels, too_large
from s4ext.data.shard import Shard, StoredImage
from s4ext.errors import S4Error

_IMAGES_AT_ONCE = 512
# Smaller files spend their time in Python, where threads only get in each other's way.
_MIN_BYTES_FOR_THREADS = 8192
_BROKEN_IMAGES_NAMED = 10


def channels_of(shards: Sequence[Shard]) -> int:
    """1 if every image is greyscale, else 3."""
    return 1 if all(grey for grey, _ in _headers(shards)) else 3


def side_of(shards: Sequence[Shard], image_size: int | None) -> int:
    """The side at which to keep the images. Enlarging is left to the device, batch by batch."""
    sides = []
    for _, side in _headers(shards):
        if image_size is not None and side >= image_size:
            return image_size
        sides.append(side)
    if image_size is None:
        return statistics.median_low(sides or [1])
    return max(sides, default=1)


def decode(
    shards: Sequence[Shard],
    rows: Sequence[int],
    channels: int,
    side: int,
    store: Store,
    on_progress: Callable[[int, int], object] | None,
) -> None:
    """Store each image in its row. All the broken ones are reported together, at the end."""

    def fill(job: tuple[StoredImage, int]) -> str | None:
        try:
            pixels = _pixels(job[0], channels, side)
        except S4Error as error:
            return str(error)
        store(job[1], pixels)
        return None

    done, broken, next_rows = 0, list[str](), iter(rows)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for shard in shards:
            pending = zip(shard.images(), next_rows, strict=False)
            while chunk := list(islice(pending, _IMAGES_AT_ONCE)):
                sample = [_work(image, side) for image, _ in chunk[::32]]
                each = map if statistics.fmean(sample) < _MIN_BYTES_FOR_THREADS else pool.map
                broken += filter(None, each(fill, chunk))
                done += len(chunk)
                if on_progress:
                    on_progress(done, len(rows))
    if len(broken) == 1:
        raise S4Error(f"{broken[0]}. Replace or remove it")
    if broken:
        named = "\n".join(broken[:_BROKEN_IMAGES_NAMED])
        raise S4Error(f"{len(broken):,} images are broken. Replace or remove them:\n{named}")


def _work(image: StoredImage, side: int) -> int:
    """About how many bytes Pillow has to go through."""
    name, contents = image
    if contents is None:
        return os.path.getsize(name) if os.path.isfile(name) else 0
    if isinstance(contents, bytes):
        return len(contents)
    return 0 if contents.shape[1:] == (side, side) else contents.size


def _pixels(image: StoredImage, channels: int, side: int) -> Pixels:
    if isinstance(image[1], np.ndarray) and image[1].shape == (channels, side, side):
        return image[1]
    with _opened(image) as picture:
        return to_pixels(picture, channels, side)


def _headers(shards: Sequence[Shard]) -> Iterator[tuple[bool, int]]:
    """Whether each image is grey, and its shorter side. `decode` reports the broken ones."""
    for shard in shards:
        for image in shard.images():
            if isinstance(image[1], np.ndarray):
                yield len(image[1]) < 3, min(image[1].shape[1:])
                continue
            with suppress(S4Error), _opened(image) as picture:
                yield is_grey(picture), min(picture.size)


@contextmanager
def _opened(image: StoredImage) -> Iterator[Image.Image]:
    name, contents = image
    try:
        if isinstance(contents, np.ndarray):
            yield as_picture(contents)
        else:
            with Image.open(name if contents is None else BytesIO(contents)) as picture:
                yield picture
    except Image.DecompressionBombError:
        raise too_large(name) from None
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnidentifiedImageError):
            cause = "it is in no format that Pillow reads"
        raise S4Error(f"{name} is a broken image: {cause}") from None
