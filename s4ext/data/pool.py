"""A data set's decoded images, in the order of their files. Splits are rows of it."""

from __future__ import annotations

import mmap
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from s4ext.errors import S4Error
from s4ext.preprocessing import Levels

Pixels = NDArray[np.uint8]
Rows = NDArray[np.int64]
Store = Callable[[int, Pixels], object]
"""Puts one image's pixels in a row. Several threads may call it at once."""

ORIGINAL = np.dtype([("identity", "<i8"), ("width", "<i4"), ("height", "<i4")])
Originals = NDArray[np.void]
"""An `ORIGINAL` for each image, as it was before any resizing."""

# Without it, Linux refuses a private map that exceeds memory. Python names it from 3.13 on.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Findings:
    """What decoding learns. Only images of more than 8 bits have levels."""

    originals: Originals
    own_levels: Levels | None = None
    levels_used: Levels | None = None


class Pool:
    def __init__(self, pixels: Pixels, findings: Findings) -> None:
        self.pixels, self.findings = pixels, findings
        self.identities = findings.originals["identity"]

    def is_original(self, rows: Rows) -> bool:
        """Whether these images were neither resized nor cropped."""
        originals, side = self.findings.originals[rows], self.pixels.shape[-1]
        return bool(((originals["width"] == side) & (originals["height"] == side)).all())

    def writable(self, rows: Rows) -> Pixels:
        """These rows as one array."""
        first, end = rows[0], rows[0] + len(rows)
        is_range = np.array_equal(rows, np.arange(first, end))
        return self.pixels[first:end] if is_range else self.pixels[rows]


class MappedPool(Pool):
    """It keeps its file open, so another process may replace that."""

    def __init__(self, path: Path, shape: tuple[int, ...], findings: Findings) -> None:
        self._folder, self._file = path.parent, path.open("rb")
        weakref.finalize(self, self._file.close)
        super().__init__(np.asarray(np.memmap(self._file, np.uint8, "r", shape=shape)), findings)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self.pixels, self.findings)

    def writable(self, rows: Rows) -> Pixels:
        """In a private map, where only the rows that are moved or written to take memory."""
        try:
            private = mmap.mmap(self._file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError:
            # `ulimit -d` and strict accounting count the whole map as memory.
            return self._copied(rows)
        first = rows.min() if rows.max() - rows.min() < len(rows) else 0
        pixels = np.frombuffer(private, np.uint8).reshape(self.pixels.shape)
        window = pixels[first : first + len(rows)]
        for place in np.flatnonzero(rows != first + np.arange(len(rows))):
            window[place] = self.pixels[rows[place]]
        return window

    def _copied(self, rows: Rows) -> Pixels:
        try:
            with TemporaryFile(dir=self._folder) as file:
                for start in range(0, len(rows), _ROWS_AT_ONCE):
                    file.write(self.pixels[rows[start : start + _ROWS_AT_ONCE]].data)
                file.flush()
                return np.memmap(file, np.uint8, "r+", shape=(len(rows), *self.pixels.shape[1:]))
        except OSError as error:
            raise S4Error(
                f"a split's images fit neither in memory nor in {self._folder} ({error.strerror}): "
                "take a part at a time with its read()"
            ) from None
