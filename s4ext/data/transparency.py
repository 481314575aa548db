"""Puts a transparent image on a background that it shows on."""

from __future__ import annotations

import numpy as np
from PIL import Image

_BACKGROUNDS = (255, 0, 128)
# Ink within this many levels of the background counts as lost, and this share of it may be.
_LEAST_CONTRAST, _MOST_LOST = 48, 0.25
_PIXELS_LOOKED_AT = 2**18


def flattened(image: Image.Image) -> Image.Image:
    """RGB from RGBA: on white, unless that hides much of it, and then on black or on grey."""
    lowest, highest = image.getchannel("A").getextrema()
    # Some programs leave a channel that they do not use at 0.
    if lowest == 255 or highest == 0:
        return image.convert("RGB")
    background = Image.new("RGBA", image.size, (*[_background(image)] * 3, 255))
    return Image.alpha_composite(background, image).convert("RGB")


def _background(image: Image.Image) -> int:
    pixels = np.asarray(image).reshape(-1, 4)
    ink = pixels[pixels[:, 3] > 0]
    ink = ink[:: 1 + len(ink) // _PIXELS_LOOKED_AT].astype(np.int16)
    lost = {}
    for level in _BACKGROUNDS:
        is_lost = np.abs(ink[:, :3] - level).max(1) < _LEAST_CONTRAST
        lost[level] = ink[is_lost, 3].sum() / ink[:, 3].sum()
        if lost[level] < _MOST_LOST:
            return level
    return min(lost, key=lost.__getitem__)
