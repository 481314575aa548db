"""Reads NumPy's .npz archives, a few images at a time."""

from __future__ import annotations

import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from s4ext.data.layouts.archive import File
from s4ext.data.layouts.split_names import SplitIn
from s4ext.data.pixels import MAX_PIXELS, as_integers, channels_first, too_large, white_of
from s4ext.data.shard import Shard, StoredImage, labels_and_names, no_labels
from s4ext.errors import NoLabelsError, S4Error, S4Warning

_ROLE_OF_WORD = {
    **dict.fromkeys(("x", "image", "images", "img", "imgs", "data"), "images"),
    **dict.fromkeys(("y", "label", "labels", "target", "targets"), "labels"),
}
_UNNAMED = {"arr_0": "images", "arr_1": "labels"}
_NAME_KEYS = ("class_names", "classes", "label_names")
_BYTES_AT_ONCE = 2**24


@dataclass(frozen=True)
class _Array:
    path: File
    key: str

    def __str__(self) -> str:
        return f"{self.path} ({self.key})"

    def whole(self) -> NDArray[Any]:
        with self._opened() as file:
            return npy.read_array(file, allow_pickle=False)

    def header(self) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        with self._opened() as file:
            return _header(file)

    def chunks(self) -> Iterator[NDArray[Any]]:
        with self._opened() as file:
            (count, *shape), is_transposed, dtype = _header(file)
            if is_transposed:
                yield self.whole()
                return
            size = math.prod(shape) * dtype.itemsize
            step = max(1, _BYTES_AT_ONCE // size)
            for start in range(0, count, step):
                rows = min(step, count - start)
                yield np.frombuffer(file.read(rows * size), dtype).reshape(rows, *shape)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with _archive(self.path) as archive, archive.open(f"{self.key}.npy") as file:
            yield file


def read_npz(paths: Sequence[File], split_in: SplitIn, labelled: bool) -> dict[str, list[Shard]]:
    """Keys such as x_train name the split, and else the file's name does."""
    pairs = [each for path in paths for each in _pairs(path, split_in, labelled).items()]
    if len(paths) > 1 and (unnamed := [pair[0].path for split, pair in pairs if split is None]):
        raise S4Error(
            f"{unnamed[0]} is one of {len(paths)} .npz files, and does not say train, val or "
            "test: rename it, or name one file as the data"
        )
    # One scale for all, so that a dark split is not brightened.
    white = max(_white(images) for _, (images, _) in pairs)
    declared = {path: names for path in paths if (names := _declared_names(path))}
    splits: dict[str, list[Shard]] = {}
    for split, (images, labels) in pairs:
        names = declared.get(images.path)
        splits.setdefault(split or "train", []).append(_shard(images, labels, names, white))
    return splits


def _pairs(
    path: File, split_in: SplitIn, labelled: bool
) -> dict[str | None, tuple[_Array, _Array | None]]:
    keys = _keys(path)
    found: dict[str | None, dict[str, _Array]] = {}
    for key in keys:
        words = [word for word in re.findall("[a-z]+", key.lower()) if not split_in(word)]
        if role := _UNNAMED.get(key) or _ROLE_OF_WORD.get("".join(words)):
            roles = found.setdefault(split_in(key) or split_in(PurePath(path.name).stem), {})
            if roles.setdefault(role, _Array(path, key)).key != key:
                raise S4Error(f"{path}: both {roles[role].key} and {key} could be the {role}")
    pairs = {
        split: (own["images"], own["labels"] if labelled else None)
        for split, own in found.items()
        if "images" in own and ("labels" in own or not labelled)
    }
    if not pairs or (None in pairs and "train" in pairs):
        is_bare = sum("images" in own for own in found.values()) == len(keys)
        raise (NoLabelsError if is_bare else S4Error)(
            f"{path} needs arrays named images and labels, or x_train, y_train, x_test and so on, "
            f"and has {', '.join(keys) or 'none'}"
        )
    for split in found.keys() - pairs.keys():
        (array,) = found[split].values()
        warnings.warn(f"{array} is left out: it is half of a split", S4Warning, stacklevel=2)
    return pairs


def _white(images: _Array) -> int:
    shape, _, dtype = images.header()
    if len(shape) not in (3, 4) or not all(shape):
        raise S4Error(
            f"{images} must have the shape [images, height, width], with channels second or last "
            f"if there are any, not {list(shape)}"
        )
    if math.prod(sorted(shape[1:])[-2:]) > MAX_PIXELS:
        raise too_large(f"{images}, of shape {list(shape)},")
    # These need no look at the pixels.
    if dtype == np.uint8 or dtype.kind not in "buif":
        return white_of(dtype, [0, 255], f"the pixels of {images}")
    extremes = [(chunk.min(), chunk.max()) for chunk in images.chunks()]
    return white_of(dtype, extremes, f"the pixels of {images}")


def _shard(
    images: _Array, labels: _Array | None, names: tuple[str, ...] | None, white: int
) -> Shard:
    name, count = str(images), images.header()[0][0]

    def stored() -> Iterator[StoredImage]:
        for chunk in images.chunks():
            yield from ((name, channels_first(image, name)) for image in as_integers(chunk, white))

    if labels is None:
        return Shard(name, no_labels(count), None, stored, images.path.version)
    numbers, names = labels_and_names(labels.whole(), names, str(labels))
    if count != len(numbers):
        raise S4Error(f"{images} has {count} images, but {labels.key} has {len(numbers)} labels")
    return Shard(str(labels), numbers, names, stored, images.path.version)


def _declared_names(path: File) -> tuple[str, ...] | None:
    for key in _NAME_KEYS:
        if key in _keys(path):
            return tuple(_Array(path, key).whole().ravel().astype(str).tolist())
    return None


def _keys(path: File) -> list[str]:
    with _archive(path) as archive:
        return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]


def _header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if is_first else npy.read_array_header_2_0(file)


@contextmanager
def _archive(path: File) -> Iterator[zipfile.ZipFile]:
    with path.open() as file, _explained(path), zipfile.ZipFile(file) as archive:
        yield archive


@contextmanager
def _explained(path: File) -> Iterator[None]:
    try:
        yield
    except S4Error:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise S4Error(
            f"{path} cannot be read as .npz: {error}. Save it with numpy.savez, from arrays of "
            "numbers or text and not of objects"
        ) from None
