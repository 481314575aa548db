"""Images of more than 8 bits: their true values, and one scale to 8 bits for a whole data set."""

from __future__ import annotations

import re
import sys
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from s4ext.preprocessing import Levels

Deep = NDArray[np.integer[Any]]
"""Whole numbers of any range, of shape [channels, height, width]."""

EIGHT_BITS, FULL_RANGE = (0, 255), (0, 65535)
_MAX_FAULTY, _FAR_FROM_ZERO = 0.01, 2
_SAMPLE_FORMAT, _SIGNED = 339, 2  # A TIFF tag, and its value.
_BIG_ENDIAN = {"B": True, "L": False, "N": sys.byteorder == "big"}


def is_deep(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 2


def deep_values(image: Image.Image) -> Deep | None:
    """Upright. None for an image that Pillow's own 8 bits do justice to."""
    if image.mode.startswith("I"):
        # Pillow opens 16-bit PGM files as 32-bit.
        return _upright(image).astype(np.uint16) if image.format == "PPM" else _upright(image)
    if image.mode == "L" and _SIGNED in getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, ()):
        return _upright(image).view(np.int8)
    if (low := _low_bytes(image)) is not None:
        return _upright(image).astype(np.uint16) << 8 | low
    return None


def extremes(values: Deep, skip_faults: bool) -> Levels:
    """A few pixels of 65,535 stand for faults or missing data, and may be skipped."""
    colours = values[: 1 if len(values) < 3 else 3]
    if skip_faults and (is_faulty := colours == FULL_RANGE[1]).mean() < _MAX_FAULTY:
        colours = colours[~is_faulty]
    return int(colours.min()), int(colours.max())


def levels_for(low: int, high: int) -> Levels:
    """The fewest bits that hold these values, from 8 up. Black is 0, or else the lowest."""
    is_offset = high - low > EIGHT_BITS[1] and low > _FAR_FROM_ZERO * (high - low)
    black = low if is_offset or low < 0 else 0
    return black, black + 2 ** max((high - black).bit_length(), 8) - 1


def scaled(values: Deep, levels: Levels) -> NDArray[np.uint8]:
    black, white = levels
    pixels = (values.astype(np.int64) - black) * 256 // (white - black + 1)
    return pixels.clip(0, 255).astype(np.uint8)


def _upright(image: Image.Image) -> NDArray[Any]:
    return np.atleast_3d(np.asarray(ImageOps.exif_transpose(image))).transpose(2, 0, 1)


def _low_bytes(image: Image.Image) -> NDArray[np.uint8] | None:
    """Pillow keeps the high bytes of 16-bit colour. Told the other byte order, it keeps the low."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF"):
        return None
    arguments = tiles[0].args
    layout = arguments if isinstance(arguments, str) else arguments[0]
    if not (match := re.fullmatch("(RGB[AX]?|LA);16([BLN])", layout)):
        return None
    # Grey with alpha has no other order, but its four bytes can be read as four channels.
    is_grey = match[1] == "LA"
    other = "RGBA" if is_grey else f"{match[1]};16{'L' if _BIG_ENDIAN[match[2]] else 'B'}"
    file = getattr(image, "fp")  # noqa: B009
    file.seek(0)
    with Image.open(BytesIO(file.read())) as twin:
        changed = other if isinstance(arguments, str) else (other, *arguments[1:])
        twin.tile = [tile._replace(args=changed) for tile in twin.tile]
        return _upright(twin)[[1, 1, 1, 3] if is_grey else slice(None)]
