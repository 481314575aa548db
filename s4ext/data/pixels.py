"""Turns a PIL image or an array of any mode, orientation and size into uint8 pixels."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pi_heif import register_heif_opener
from PIL import Image, ImageOps

from s4ext.data.levels import FULL_RANGE, Deep, deep_values, is_deep, scaled
from s4ext.data.target import Target
from s4ext.data.transparency import flattened
from s4ext.errors import S4Error
from s4ext.geometry import Geometry

register_heif_opener()

DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
"""What Pillow raises for a broken image."""

MAX_PIXELS = 178_956_970
"""In one stored image. It is Pillow's own limit, which it checks before it decodes."""

_MODE_OF_CHANNELS = {1: "L", 3: "RGB"}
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


def upright(image: Image.Image | Deep) -> Image.Image | Deep:
    """The decoded content: a picture of 8 bits, or the values of a deeper one."""
    if isinstance(image, np.ndarray):
        return as_picture(image) if image.dtype == np.uint8 else image
    if (deep := deep_values(image)) is not None:
        return deep
    image = ImageOps.exif_transpose(image)
    if image.mode != "F":
        return image
    values = np.asarray(image)
    return Image.fromarray(as_integers(values, white_of(values.dtype, values, "its pixels")))


def size_of(content: Image.Image | Deep) -> tuple[int, int]:
    """Width and height."""
    return (content.shape[2], content.shape[1]) if isinstance(content, np.ndarray) else content.size


def to_pixels(content: Image.Image | Deep, target: Target) -> NDArray[np.uint8]:
    """[channels, side, side] from what `upright` gave, or at its own size if the target has none.

    If the target leaves the channels open, a greyscale image gives one and any other three.
    """
    if target.channels is not None and target.channels not in _MODE_OF_CHANNELS:
        raise S4Error(f"image files give 1 or 3 channels, not {target.channels}")
    image = _eight_bits(content, target) if isinstance(content, np.ndarray) else content
    mode = _MODE_OF_CHANNELS[target.channels or (1 if is_grey(image) else 3)]
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = image if target.is_format_1 else flattened(image)
    image = image if image.mode == mode else image.convert(mode)
    if target.image_size and image.size != (target.side, target.side):
        image = _fitted(image, target.geometry, target.image_size)
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


def _eight_bits(values: Deep, target: Target) -> Image.Image:
    levels = target.levels or (FULL_RANGE if target.is_format_1 else None)
    if levels is None:
        raise S4Error(
            "images of more than 8 bits need one black and one white for them all: save them with "
            "8 bits. In Python, load_data finds those, or give the network's Preprocessing levels"
        )
    pixels = scaled(values, levels)
    if len(values) in (2, 4):
        pixels[-1] = scaled(values[-1], levels if values[-1].max() <= levels[1] else FULL_RANGE)
    return as_picture(pixels)


def _fitted(image: Image.Image, geometry: Geometry, image_size: int) -> Image.Image:
    side, short = geometry.resized_side(image_size), min(image.size)
    resampling = Image.Resampling[geometry.interpolation.upper()]
    if geometry.mode == "square":
        left, top = ((length - short) // 2 for length in image.size)
        image = image.crop((left, top, left + short, top + short))
    if geometry.mode != "center":
        return image.resize((side, side), resampling)
    width, height = (side * length // short for length in image.size)
    # The square whose own centre crop is that of the whole resized image.
    margin = geometry.crop_start(side, image_size)
    left, top = (geometry.crop_start(length, image_size) - margin for length in (width, height))
    return image.resize((width, height), resampling).crop((left, top, left + side, top + side))


def as_picture(pixels: NDArray[Any]) -> Image.Image:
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
    if is_deep(dtype):
        return FULL_RANGE[1]
    low, high = float(np.min(values)), float(np.max(values))
    # Resizing floats overshoots a little.
    if dtype.kind in "bf" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 1
    if low >= 0 and high <= 255 and (dtype.kind != "f" or high > _MAX_NORMALISED):
        return 255
    raise S4Error(
        f"{name} run from {low:.4g} to {high:.4g}, and must span 0 to 1 or 0 to 255: "
        "store them as uint8, without normalising"
    )


def as_integers(values: NDArray[Any], white: int) -> NDArray[Any]:
    """uint8, except that 16 bits stay: their scale depends on the whole data set."""
    if values.dtype == np.uint8 or is_deep(values.dtype):
        return values
    return np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)
