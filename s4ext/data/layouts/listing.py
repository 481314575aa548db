"""The files of a data folder or zip, without those that operating systems and tools leave there."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from s4ext.data.layouts.archive import File, members_of
from s4ext.data.shard import Shard, StoredImage, composed, file_versions
from s4ext.errors import S4Error, S4Warning

Parts = tuple[str, ...]
"""A file's path below a folder."""

IMAGE_ENDING = re.compile(
    r"\.(jpe?g|jpe|jfif|jp2|png|bmp|gif|tiff?|webp|avif|p[bgpn]m|tga|hei[cf])$", re.IGNORECASE
)
NOTE_ENDING = re.compile(r"\.(txt|md|jsonl?|xml|[ct]sv|ya?ml|xmp|aae)$", re.IGNORECASE)
UNREAD_PICTURE_ENDING = re.compile(
    r"\.(dcm|dicom|nii|nii\.gz|svs|ndpi|fits|exr|jxl|svg|psd|cr[23]|nef|arw|dng|orf|raf|rw2|pef)$",
    re.IGNORECASE,
)
UNREAD = "it is in no image format that s4ext reads"
# Some of these begin as images do: a backup, or a download that was cut short.
_OTHER_ENDING = re.compile(
    r"(\.(bak|orig|tmp|part|crdownload|np[yz]|pt|mat|parquet|zip|mov|mp4|thm)|~)$", re.IGNORECASE
)
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|P[1-6]\s+[\d#]"
    rb"|.{4}ftyp(?:hei[cxms]|hev[cx]|m[is]f1|avi[fs])|\0\0\0\x0cjP  |\xff\x4f\xff\x51|qoif",
    re.DOTALL,
)
_STRAY_NAME = re.compile(
    r"\..*|__macosx|__pycache__|thumbs\.db|desktop\.ini|icon\r|@eadir|\$recycle\.bin|lost\+found"
    r"|system volume information",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    """Every file below `folder`, in an order that no file system changes.

    `zipped` and `recognised` go by a file's `path`. The latter are images by their contents alone.
    """

    folder: Path
    files: Sequence[Parts]
    zipped: Mapping[str, File] = field(default_factory=dict)
    recognised: frozenset[str] = frozenset()

    @classmethod
    def of(cls, folder: Path) -> Listing:
        try:
            return cls(folder, list(_walk(str(folder), (), (os.path.realpath(folder),))))
        except OSError as error:
            raise S4Error(f"{error.filename} cannot be listed: {error.strerror}") from None

    @classmethod
    def of_zip(cls, path: Path) -> Listing:
        return cls(path, [])._with(members_of(path))

    def unzipped(self) -> Listing:
        """With each zip on disk as a folder of its name."""
        zips = [p for p in self.ending(".zip") if self.path(p) not in self.zipped]
        members = {
            (*parts[:-1], parts[-1][:-4], *inside): file
            for parts in zips
            for inside, file in members_of(Path(self.path(parts))).items()
        }
        return replace(self, files=list(set(self.files) - set(zips)))._with(members)

    def with_recognised_images(self) -> Listing:
        """Looks into each file whose name does not say what it is."""
        known = (IMAGE_ENDING, NOTE_ENDING, UNREAD_PICTURE_ENDING, _OTHER_ENDING)
        unknown = (p for p in self.files if not any(ending.search(p[-1]) for ending in known))
        found = frozenset(self.path(parts) for parts in unknown if self._starts_as_image(parts))
        return replace(self, recognised=found)

    @property
    def name(self) -> str:
        name = self.folder.name
        return name[:-4] if name.lower().endswith(".zip") else name

    @cached_property
    def images(self) -> list[Parts]:
        return [parts for parts in self.files if self.is_image(parts)]

    @property
    def unread_pictures(self) -> list[Parts]:
        return [parts for parts in self.files if UNREAD_PICTURE_ENDING.search(parts[-1])]

    def is_image(self, parts: Parts) -> bool:
        return bool(IMAGE_ENDING.search(parts[-1])) or self.path(parts) in self.recognised

    def path(self, parts: Parts) -> str:
        return os.path.join(self.folder, *parts)

    def file(self, parts: Parts) -> File:
        return self.zipped.get(path := self.path(parts)) or File(Path(path))

    def named(self, name: str) -> list[Parts]:
        return [parts for parts in self.files if parts[-1] == name]

    def ending(self, *suffixes: str) -> list[Parts]:
        return [parts for parts in self.files if parts[-1].lower().endswith(suffixes)]

    def below(self, *folders: str) -> Listing:
        depth = len(folders)
        inside = [p[depth:] for p in self.files if len(p) > depth and p[:depth] == folders]
        return replace(self, folder=self.folder.joinpath(*folders), files=inside)

    def shard(
        self,
        name: str,
        images: Sequence[Parts],
        labels: NDArray[np.int64],
        names: tuple[str, ...] | None,
    ) -> Shard:
        def version() -> Iterator[str]:
            if not self.zipped:
                return file_versions(*map(self.path, images))
            return (line for parts in images for line in self.file(parts).version())

        return Shard(name, labels, names, partial(map, self.stored, images), version)

    def stored(self, image: Parts) -> StoredImage:
        file = self.zipped.get(path := self.path(image))
        return (str(file), file.read()) if file else (path, None)

    def leave_out(self, files: Sequence[Parts], reason: str) -> None:
        if files:
            more = f" and {len(files) - 1:,} more are" if len(files) > 1 else " is"
            warnings.warn(f"{self.file(files[0])}{more} left out: {reason}", S4Warning, 2)

    def _with(self, members: Mapping[Parts, File]) -> Listing:
        kept = [parts for parts in members if not any(map(_STRAY_NAME.fullmatch, parts))]
        files = sorted({*self.files, *kept}, key=lambda parts: list(map(_order, parts)))
        zipped = {self.path(parts): members[parts] for parts in kept}
        return replace(self, files=files, zipped={**self.zipped, **zipped})

    def _starts_as_image(self, parts: Parts) -> bool:
        file = self.file(parts)
        # Opening a pipe would wait for ever.
        if file.member or file.path.is_file():
            with suppress(S4Error), file.open() as contents:
                return bool(_IMAGE_START.match(contents.read(16)))
        return False


def _order(name: str) -> tuple[str, str]:
    return composed(name), name


def _walk(folder: str, above: Parts, ancestors: tuple[str, ...]) -> Iterator[Parts]:
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: _order(entry.name))
    for entry in entries:
        if _STRAY_NAME.fullmatch(entry.name):
            continue
        if not entry.is_dir():
            yield (*above, entry.name)
        elif (real := os.path.realpath(entry)) not in ancestors:
            yield from _walk(entry.path, (*above, entry.name), (*ancestors, real))
