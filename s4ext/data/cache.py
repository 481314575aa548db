"""Where decoded images live: in memory, or in a file that is mapped and kept for the next time."""

from __future__ import annotations

import hashlib
import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from s4ext.devices import total_bytes
from s4ext.errors import S4Error, S4Warning

Pixels = NDArray[np.uint8]
Store = Callable[[int, Pixels], object]
"""Puts one image's pixels in a row. Several threads may call it at once."""

CACHE_VARIABLE = "S4EXT_DATA_CACHE"
# Raise it whenever the same files would decode to other pixels.
_FORMAT = 1
# A container may be given far less than the machine has, and a mapped file reads as fast.
_MAX_BYTES_IN_MEMORY = 4 * 2**30


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or "~/.cache/s4ext").expanduser()


def stored_images(
    shape: tuple[int, ...], fill: Callable[[Store], None], version: Iterable[str]
) -> Pixels:
    """The array that `fill` makes, or made earlier for the same `version`."""
    size, asked_for = math.prod(shape), bool(os.environ.get(CACHE_VARIABLE))
    memory = total_bytes(torch.device("cpu"))
    if not asked_for and size <= min(_MAX_BYTES_IN_MEMORY, memory // 4):
        images = np.empty(shape, dtype=np.uint8)
        fill(images.__setitem__)
        return images

    digest = hashlib.sha256(repr(shape).encode())
    for text in version:
        digest.update(text.encode())
    path = cache_folder() / f"images-v{_FORMAT}-{digest.hexdigest()[:32]}.uint8"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not (path.exists() and path.stat().st_size == size):
                if not asked_for:
                    _announce(path, size)
                _write(path, size, fill)
        # Read-only, since the kernel refuses a private writable map that exceeds memory.
        return np.memmap(path, dtype=np.uint8, mode="r", shape=shape)
    except OSError as error:
        raise S4Error(
            f"the decoded images cannot be kept in {path.parent}: {error.strerror or error}. "
            f"Set {CACHE_VARIABLE} to another folder, or use a smaller image_size"
        ) from None


def _announce(path: Path, size: int) -> None:
    message = (
        f"the decoded images take {size / 2**30:.1f} GiB, so they are kept in {path} and read from "
        f"there. It stays for later runs, and can be deleted; {CACHE_VARIABLE} names another folder"
    )
    warnings.warn(message, S4Warning, stacklevel=2)


def _write(path: Path, size: int, fill: Callable[[Store], None]) -> None:
    unfinished = path.with_suffix(".partial")
    try:
        with unfinished.open("wb") as file:
            if size > (free := shutil.disk_usage(path.parent).free):
                raise OSError(f"they take {size / 2**30:.1f} GiB, and {free / 2**30:.1f} are free")

            # Not through a map, where a full disk would kill the process.
            def store(row: int, pixels: Pixels) -> None:
                if os.pwrite(file.fileno(), pixels.tobytes(), row * pixels.size) < pixels.size:
                    raise OSError("the disk is full")

            fill(store)
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
