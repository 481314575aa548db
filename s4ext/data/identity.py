"""Knows an image by its content, whatever its name, its format or the size that it is kept at."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL import Image

    from s4ext.data.levels import Deep


def identity_of(image: Image.Image | Deep) -> int:
    """A 64-bit hash of the upright pixels. Stored networks hold these, so it must never change."""
    if isinstance(image, np.ndarray):
        channels, height, width = image.shape
        pixels = np.broadcast_to(image, (3, height, width)) if channels == 1 else image
        kind = np.uint8 if image.dtype == np.uint8 else np.dtype("<i4")
        contents = pixels.transpose(1, 2, 0).astype(kind, copy=False).tobytes()
    else:
        width, height = image.size
        if image.has_transparency_data:
            image = image.convert("RGBA")
        is_clear = image.mode == "RGBA" and image.getchannel("A").getextrema()[0] != 255
        contents = (image if is_clear or image.mode == "RGB" else image.convert("RGB")).tobytes()
    digest = hashlib.sha256(b"%d %d " % (height, width))
    digest.update(contents)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)
