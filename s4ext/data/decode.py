"""Decodes a split's image files into one uint8 tensor."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from itertools import islice

import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from s4ext.data.encoded import EncodedImage, Shard
from s4ext.data.pixels import is_grey, to_pixels
from s4ext.errors import S4Error

_IMAGES_AT_ONCE = 1024
# Smaller files spend their time in Python, where threads only get in each other's way.
_MIN_BYTES_FOR_THREADS = 8192


def channels_of(shards: Sequence[Shard]) -> int:
    """1 if every image is greyscale, else 3."""
    for encoded in _all_images(shards):
        with _opened(encoded) as image:
            if not is_grey(image):
                return 3
    return 1


def side_of(shards: Sequence[Shard], image_size: int | None) -> int:
    """The side at which to keep the images. Enlarging is left to the device, batch by batch."""
    sides = []
    for encoded in _all_images(shards):
        with _opened(encoded) as image:
            sides.append(min(image.size))
        if image_size is not None and sides[-1] >= image_size:
            return image_size
    return statistics.median_low(sides) if image_size is None else max(sides)


def decode(
    shards: Sequence[Shard], channels: int, side: int, advance: Callable[[int], object]
) -> Tensor:
    """[images, channels, side, side]. `advance` hears how many more images are done."""
    count = sum(len(shard.labels) for shard in shards)
    _check_memory(count, channels, side)
    images = torch.empty((count, channels, side, side), dtype=torch.uint8)
    rows = images.numpy()

    def fill(numbered: tuple[int, EncodedImage]) -> None:
        with _opened(numbered[1]) as image:
            rows[numbered[0]] = to_pixels(image, channels, side)

    pending = enumerate(_all_images(shards))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while chunk := list(islice(pending, _IMAGES_AT_ONCE)):
            mean_bytes = statistics.fmean(len(contents) for _, (_, contents) in chunk)
            done = (
                map(fill, chunk) if mean_bytes < _MIN_BYTES_FOR_THREADS else pool.map(fill, chunk)
            )
            advance(len(list(done)))
    return images


def _all_images(shards: Sequence[Shard]) -> Iterator[EncodedImage]:
    for shard in shards:
        yield from shard.images()


@contextmanager
def _opened(encoded: EncodedImage) -> Iterator[Image.Image]:
    name, contents = encoded
    try:
        with Image.open(BytesIO(contents)) as image:
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else error
        raise S4Error(f"{name} is a broken image: {cause}. Replace or remove it") from None


def _check_memory(count: int, channels: int, side: int) -> None:
    needed = count * channels * side**2
    if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise S4Error(
            f"{count:,} images of {side} px take {needed / 2**30:.1f} GiB, and this machine has "
            f"{memory / 2**30:.1f} GiB: use a smaller image_size or fewer images"
        )
