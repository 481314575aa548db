"""Turns a PIL image or an array of any mode, orientation and size into uint8 pixels."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageOps

from s4ext.errors import S4Error

DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
"""What Pillow raises for a broken image."""

MAX_PIXELS = 178_956_970
"""In one stored image. It is Pillow's own limit, which it checks before it decodes."""

_MODE_OF_CHANNELS = {1: "L", 3: "RGB"}
_AS_32 = ("PPM", "PNG")
# Grey or colour, each with or without transparency.
_CHANNEL_COUNTS = (1, 2, 3, 4)
_ROUNDING = 1e-3
# Floats that stay below this were more likely divided by a deviation than left at 0 to 255.
_MAX_NORMALISED = 16


def too_large(name: object) -> S4Error:
    return S4Error(f"{name} is too large: an image has {MAX_PIXELS:,} pixels at most")


def is_grey(image: Image.Image) -> bool:
    """Whether the image's mode, or its palette, has no colour."""
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def to_pixels(image: Image.Image, channels: int | None, side: int | None) -> NDArray[np.uint8]:
    """[channels, height, width], upright. `side` crops to the central square and resizes it.

    With `channels=None`, a greyscale image gives one channel and any other three.
    """
    if channels is not None and channels not in _MODE_OF_CHANNELS:
        raise S4Error(f"image files give 1 or 3 channels, not {channels}")
    # Pillow opens 16-bit PGM files, and before 10.3 PNG files, as 32-bit.
    has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in _AS_32)
    image = ImageOps.exif_transpose(image)
    # Pillow would clip deep pixels to 255 instead of scaling them.
    if has_16_bits:
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        values = np.asarray(image)
        image = Image.fromarray(to_bytes(values, white_of(values.dtype, values, "its pixels")))
    mode = _MODE_OF_CHANNELS[channels or (1 if is_grey(image) else 3)]
    if image.has_transparency_data:
        image = image.convert("RGBA")
    image = image.convert(mode)
    if side is not None and image.size != (side, side):
        short = min(image.size)
        left, top = (image.width - short) // 2, (image.height - short) // 2
        square = image.crop((left, top, left + short, top + short))
        image = square.resize((side, side), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


def as_picture(pixels: NDArray[np.uint8]) -> Image.Image:
    """From [channels, height, width]."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def channels_first(image: NDArray[Any], name: str) -> NDArray[Any]:
    """[channels, height, width], from that, [height, width, channels] or [height, width]."""
    if image.size and image.ndim == 2:
        return image[None]
    if image.size and image.ndim == 3:
        for counts in ((1, 3), _CHANNEL_COUNTS):
            if image.shape[2] in counts:
                return image.transpose(2, 0, 1)
            if image.shape[0] in counts:
                return image
    raise S4Error(
        f"{name}: an image's shape must be [height, width], with 1 to 4 channels first or last "
        f"if it has any, not {list(image.shape)}"
    )


def white_of(dtype: np.dtype[Any], values: ArrayLike, name: str) -> int:
    """The value of white among pixels of this type, whose extremes are among `values`."""
    if dtype.kind not in "buif":
        raise S4Error(f"{name} must be numbers, not {dtype}")
    low, high = float(np.min(values)), float(np.max(values))
    # Resizing floats overshoots a little.
    if dtype.kind in "bf" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 1
    if low >= 0 and high <= 255 and (dtype.kind != "f" or high > _MAX_NORMALISED):
        return 255
    if dtype.kind == "u" and dtype.itemsize == 2:
        return 65535
    raise S4Error(
        f"{name} run from {low:.4g} to {high:.4g}, and must span 0 to 1 or 0 to 255: "
        "store them as uint8, without normalising"
    )


def to_bytes(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    if white == 65535:
        return (values >> 8).astype(np.uint8)
    return np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)
