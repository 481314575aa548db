"""Where decoded images live: in memory, or in a file that is mapped and kept for the next time."""

from __future__ import annotations

import hashlib
import math
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray

from s4ext.data.pool import Findings, MappedPool, Pixels, Pool, Store
from s4ext.data.shard import Shard
from s4ext.data.target import Target
from s4ext.devices import total_bytes
from s4ext.errors import S4Error, S4Warning

Fill = Callable[[Store], Findings]

CACHE_VARIABLE = "S4EXT_DATA_CACHE"
# Raise it whenever the same files would decode to other pixels.
_FORMAT = 2
# A container may be given far less than the machine has, and a mapped file reads as fast.
_MAX_BYTES_IN_MEMORY = 4 * 2**30


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or "~/.cache/s4ext").expanduser()


def pool_of(origin: str | None, shards: Sequence[Shard], target: Target, fill: Fill) -> Pool:
    """The images that `fill` decodes, or decoded earlier from the same contents.

    An `origin` has one file for each size and geometry, which new contents replace.
    """
    assert target.channels and target.side
    count = sum(len(shard.labels) for shard in shards)
    shape = (count, target.channels, target.side, target.side)
    size, asked_for = math.prod(shape), bool(os.environ.get(CACHE_VARIABLE))
    memory = total_bytes(torch.device("cpu"))
    if not asked_for and size <= min(_MAX_BYTES_IN_MEMORY, memory // 4):
        pixels = np.empty(shape, dtype=np.uint8)
        return Pool(pixels, fill(pixels.__setitem__))

    version = _digest(chain.from_iterable(shard.version() for shard in shards))
    name = _digest([origin or version, repr(replace(target, levels=None))])
    path = cache_folder() / f"images-v{_FORMAT}-{name}.uint8"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            index = _current_index(path, size, version, shards, target)
            if index is None:
                _make_room(path, size)
                if not asked_for:
                    _announce(path, size)
                # First, so that a file which changes meanwhile is decoded again the next time.
                checksums = np.fromiter(_checksums(shards), np.uint32)
                index = _Index(version, checksums, _write(path, fill))
                index.save(path)
            return MappedPool(path, shape, index.findings)
    except OSError as error:
        raise S4Error(
            f"the decoded images cannot be kept in {path.parent}: {error.strerror or error}. "
            f"Set {CACHE_VARIABLE} to another folder, or use a smaller image_size"
        ) from None


@dataclass(frozen=True)
class _Index:
    """Beside a file of pixels: what they were decoded from."""

    version: str
    checksums: NDArray[np.uint32]
    findings: Findings

    def save(self, pixels: Path) -> None:
        found = self.findings
        levels = np.array([found.own_levels, found.levels_used] if found.own_levels else [])
        np.savez(pixels.with_suffix(".npz"), self.version, self.checksums, found.originals, levels)

    @classmethod
    def load(cls, pixels: Path) -> _Index | None:
        damage = (FileNotFoundError, EOFError, ValueError, BadZipFile)
        with suppress(*damage), pixels.with_suffix(".npz").open("rb") as file:
            version, checksums, originals, levels = np.load(file).values()
            return cls(str(version), checksums, Findings(originals, *map(tuple, levels.tolist())))
        return None


def _current_index(
    path: Path, size: int, version: str, shards: Sequence[Shard], target: Target
) -> _Index | None:
    if not (path.exists() and path.stat().st_size == size and (index := _Index.load(path))):
        return None
    own, used = index.findings.own_levels, index.findings.levels_used
    if own and used != (target.levels or own):
        return None
    if index.version != version:
        # A chmod, a touch or a fresh copy changes the files' status and nothing in them.
        if any(map(np.not_equal, index.checksums, _checksums(shards))):
            return None
        index = replace(index, version=version)
        index.save(path)
    return index


def _checksums(shards: Sequence[Shard]) -> Iterator[int]:
    for name, contents in chain.from_iterable(shard.images() for shard in shards):
        if isinstance(contents, np.ndarray):
            yield zlib.crc32(contents.tobytes() + f"{contents.shape} {contents.dtype}".encode())
            continue
        try:
            yield zlib.crc32(Path(name).read_bytes() if contents is None else contents)
        except OSError:
            yield 0  # Decoding reports it.


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(os.fsencode(text))
    return digest.hexdigest()[:32]


def _make_room(path: Path, size: int) -> None:
    for suffix in (".npz", ".uint8", ".partial"):
        path.with_suffix(suffix).unlink(missing_ok=True)
    if size > (free := shutil.disk_usage(path.parent).free):
        raise OSError(f"they take {size / 2**30:.1f} GiB, and {free / 2**30:.1f} are free")


def _announce(path: Path, size: int) -> None:
    message = (
        f"the decoded images take {size / 2**30:.1f} GiB, so they are kept in {path} and read from "
        f"there. It stays for later runs, and can be deleted; {CACHE_VARIABLE} names another folder"
    )
    warnings.warn(message, S4Warning, stacklevel=2)


def _write(path: Path, fill: Fill) -> Findings:
    unfinished = path.with_suffix(".partial")
    try:
        with unfinished.open("wb") as file:
            # Not through a map, where a full disk would kill the process.
            def store(row: int, pixels: Pixels) -> None:
                if os.pwrite(file.fileno(), pixels.tobytes(), row * pixels.size) < pixels.size:
                    raise OSError("the disk is full")

            findings = fill(store)
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return findings
