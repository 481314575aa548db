"""Keeps a `Dataset`'s images from its one reading until they are all decoded to one size."""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Iterator
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
from PIL import Image

from s4ext.data.identity import identity_of
from s4ext.data.levels import Deep
from s4ext.data.pixels import size_of, to_pixels, upright
from s4ext.data.pool import ORIGINAL, Originals
from s4ext.data.shard import StoredImage
from s4ext.data.target import Target

_MAX_BYTES_IN_MEMORY = 2**28


class Spool:
    """Images of any sizes, in memory while they are few, and else in a nameless file."""

    def __init__(self, name: str, target: Target) -> None:
        self._name, self._target, self._digest = name, target, hashlib.sha256()
        self._forms: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        self._originals: list[tuple[int, int, int]] = []
        self._file = SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, image: Image.Image | Deep) -> None:
        content, target = upright(image), self._target
        self._originals.append((identity_of(content), *size_of(content)))
        # Deep images wait for the levels of the whole set, and small ones for its side.
        if not isinstance(content, np.ndarray):
            is_small = min(content.size) < (target.side or 0)
            content = to_pixels(content, replace(target, image_size=None) if is_small else target)
        self._file.write(content.tobytes())
        self._forms.append((content.shape, content.dtype))
        self._digest.update(repr(self._originals[-1]).encode())

    def images(self) -> Iterator[StoredImage]:
        self._file.seek(0)
        for shape, dtype in self._forms:
            contents = self._file.read(math.prod(shape) * dtype.itemsize)
            yield self._name, np.frombuffer(contents, dtype).reshape(shape)

    def originals(self) -> Originals:
        return np.array(self._originals, ORIGINAL)

    def version(self) -> list[str]:
        return [self._digest.hexdigest(), repr(replace(self._target, levels=None))]
