"""Finds the images that a supernet of format 1 has seen, since its file does not list them.

Its record has a digest of the splits, which a seed drew by position. Only the very same images
give those splits again, so the list is then written beside the record, for when they have changed.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import catch_warnings, simplefilter

from s4ext.data import Data
from s4ext.data.load import Undivided
from s4ext.data.statistics import data_digest
from s4ext.errors import S4Error, S4Warning, check_format
from s4ext.pipeline import files
from s4ext.pipeline.journal import Record, read_header
from s4ext.seen import Seen
from s4ext.supernet.storage import DAMAGE, FORMAT, load_tensors, save_tensors

Decode = Callable[..., Undivided]
"""Takes the data's path, and `format_1` to find its files as that format did."""


def format_1_header(run: Path) -> Record | None:
    path = run / files.JOURNAL
    header = read_header(path) if path.is_file() else None
    return header if header and header["format"] == 1 else None


def format_1_record(folder: Path, settings: dict[str, Any]) -> Format1Record | None:
    """Of a run, or of a training on its own."""
    if header := read_header(folder / files.JOURNAL):
        found, digest, settings = header["format"], header["data"], header["config"] | settings
    else:
        try:
            record = json.loads((folder / files.TRAINING).read_bytes())
            found, digest = int(record["format"]), str(record["data"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        check_format(folder / files.TRAINING, found, files.TRAINING_FORMAT)
    if found > 1:
        return None
    return Format1Record(folder, digest, int(settings.get("seed", 0)), settings.get("data"))


@dataclass(frozen=True)
class Format1Record:
    folder: Path
    digest: str
    seed: int
    source: str | None

    def load(
        self, decode: Decode, source: str, split: str, seed: int, seen: Seen | None
    ) -> tuple[Data, Seen]:
        """The images, with `split` free of any that the supernet has trained on.

        A supernet has its own `seen` if its run trained it after resuming.
        """
        seen = seen or self._stored_seen()
        if (seen is None or source == self.source) and (same := self._match(decode, source)):
            return same[0].divided(self.seed, same[1], as_format_1=True), same[1]
        if seen is None and self.source and self.source != source:
            _, seen = self._match(decode, self.source) or (None, None)
        images = decode(source)
        if seen is None and "train" in images.labels:
            if split not in images.labels:
                raise S4Error(
                    f"{self.folder} has format 1, which does not list the images that it trained "
                    f"on, and {source} is not the data that it had, so a {split} split drawn from "
                    "that may hold some. Run 's4ext evaluate' on it once with the images as they "
                    f"were, which writes the list, or give the data a {split} split of new images"
                )
            seen = Seen(train=images.pool.identities[: len(images.labels["train"])])
        return images.divided(seed, seen), seen or Seen()

    def _match(self, decode: Decode, source: str) -> tuple[Undivided, Seen] | None:
        """The images there, if they are those on record."""
        with suppress(S4Error), catch_warnings():
            simplefilter("ignore", S4Warning)
            images = decode(source, format_1=True)
            data = images.divided(self.seed, as_format_1=True)
            if data_digest(data) == self.digest and (seen := data.train.seen):
                store_seen(self.folder, self.digest, seen)
                return images, seen
        return None

    def _stored_seen(self) -> Seen | None:
        with suppress(FileNotFoundError, *DAMAGE):
            tensors, header = load_tensors(self.folder / files.SEEN, FORMAT)
            return Seen.take_from(tensors) if header["data"] == self.digest else None
        return None


def store_seen(folder: Path, digest: str, seen: Seen) -> None:
    # A folder that cannot be written to is matched anew each time.
    with suppress(OSError):
        save_tensors(seen.tensors(), folder / files.SEEN, {"format": FORMAT, "data": digest})
