"""Files on disk and in zip archives, which are read in place."""

from __future__ import annotations

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from s4ext.data.shard import file_versions
from s4ext.errors import S4Error

MAX_MEMBER_BYTES = 2**30
"""Of a zipped file that is read whole."""

_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


@dataclass(frozen=True, slots=True)
class File:
    """`path` is the file's own or, if it is a `member` of an `archive`, that archive's."""

    path: Path
    archive: zipfile.ZipFile | None = None
    member: zipfile.ZipInfo | None = None

    def __str__(self) -> str:
        return f"{self.path}/{self.member.filename}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        return re.split(r"[/\\]", self.member.filename)[-1] if self.member else self.path.name

    def version(self) -> Iterator[str]:
        yield from file_versions(self.path)
        if self.member:
            yield self.member.filename

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self._opened() as file:
                yield file
        except _DAMAGE as error:
            cause = getattr(error, "strerror", None) or error
            raise S4Error(f"{self} cannot be read: {cause}") from None

    def read(self) -> bytes:
        self.check_size()
        with self.open() as file:
            return file.read()

    def check_size(self) -> None:
        if self.member and self.member.file_size > MAX_MEMBER_BYTES:
            raise S4Error(f"{self} unpacks to more than 1 GiB, the most for one image or table")

    def _opened(self) -> IO[bytes]:
        if not (self.archive and self.member):
            return self.path.open("rb")
        if self.member.flag_bits & 1:
            raise S4Error(f"{self.path} needs a password: unpack it first")
        try:
            return self.archive.open(self.member)
        except NotImplementedError as error:
            raise S4Error(f"{self} cannot be read ({error}): unpack the archive first") from None


def members_of(path: Path) -> dict[tuple[str, ...], File]:
    """The files of a zip archive, by their paths within it."""
    try:
        try:
            # macOS writes UTF-8 names without saying so.
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(path)
    except (*_DAMAGE, ValueError, NotImplementedError) as error:
        raise S4Error(f"{path} cannot be read as a zip archive: {error}") from None
    members = {}
    for member in archive.infolist():
        *folders, name = re.split(r"[/\\]", member.filename)
        if name:
            members[*(f for f in folders if f not in ("", ".")), name] = File(path, archive, member)
    return members
