"""Turns a PIL image of any mode, orientation and size into uint8 pixels."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from s4ext.errors import S4Error

_MODE_OF_CHANNELS = {1: "L", 3: "RGB"}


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
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Pillow would clip these to 255 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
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
