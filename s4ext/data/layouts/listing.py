"""The files under a data folder, without those that operating systems and tools leave there."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from s4ext.data.shard import composed
from s4ext.errors import S4Error, S4Warning

Parts = tuple[str, ...]
"""A file's path below a folder."""

# HEIC is here so that such photos are reported as unreadable, and not passed over.
_IMAGE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|jp2|png|bmp|gif|tiff?|webp|avif|p[bgpn]m|tga|hei[cf])$", re.IGNORECASE
)
_STRAY_NAME = re.compile(
    r"\..*|__macosx|__pycache__|thumbs\.db|desktop\.ini|icon\r|@eadir|\$recycle\.bin|lost\+found"
    r"|system volume information",
    re.IGNORECASE,
)
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Listing:
    """Every file below `folder`, in an order that no file system changes."""

    folder: Path
    files: Sequence[Parts]

    @classmethod
    def of(cls, folder: Path) -> Listing:
        try:
            return cls(folder, list(_walk(str(folder), (), (os.path.realpath(folder),))))
        except OSError as error:
            raise S4Error(f"{error.filename} cannot be listed: {error.strerror}") from None

    def path(self, parts: Parts) -> str:
        return os.path.join(self.folder, *parts)

    def images(self) -> list[Parts]:
        return [parts for parts in self.files if is_image(parts)]

    def named(self, name: str) -> list[Parts]:
        return [parts for parts in self.files if parts[-1] == name]

    def ending(self, suffix: str) -> list[Path]:
        return [Path(self.path(p)) for p in self.files if p[-1].lower().endswith(suffix)]

    def below(self, *folders: str) -> Listing:
        depth = len(folders)
        inside = [p[depth:] for p in self.files if len(p) > depth and p[:depth] == folders]
        return Listing(self.folder.joinpath(*folders), inside)

    def leave_out(self, files: Sequence[Parts], reason: str) -> None:
        if files:
            more = f" and {len(files) - 1:,} more are" if len(files) > 1 else " is"
            warnings.warn(f"{self.path(files[0])}{more} left out: {reason}", S4Warning, 2)


def is_image(parts: Parts) -> bool:
    return bool(_IMAGE_NAME.search(parts[-1]))


def split_in(name: str) -> str | None:
    """The split that the last such word of a name such as seg_train stands for."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_OF_WORD[word] for word in words[::-1] if word in _SPLIT_OF_WORD), None)


def split_called(name: str) -> str | None:
    return _SPLIT_OF_WORD.get(name.lower())


def _walk(folder: str, above: Parts, ancestors: tuple[str, ...]) -> Iterator[Parts]:
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: (composed(entry.name), entry.name))
    for entry in entries:
        if _STRAY_NAME.fullmatch(entry.name):
            continue
        if not entry.is_dir():
            yield (*above, entry.name)
        elif (real := os.path.realpath(entry)) not in ancestors:
            yield from _walk(entry.path, (*above, entry.name), (*ancestors, real))
