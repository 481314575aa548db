"""Keeps each stage's result under a digest of all that decides it.

Resuming, reuse after a changed setting, and sharing between commands are then one thing: asking
for a stage whose result is already there.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from s4ext.errors import S4Error
from s4ext.pipeline import files
from s4ext.pipeline.files import Record
from s4ext.pipeline.progress import Clock, Progress
from s4ext.ranks import ALONE, Ranks
from s4ext.supernet import Model, Supernet
from s4ext.writing import remove_unfinished

FORMAT = 1
_RECORD = "record.json"

NetworkT = TypeVar("NetworkT", Supernet, Model)


@dataclass(frozen=True)
class Artefact:
    """A stage's result. Only the first rank may read its folder."""

    folder: Path
    record: Record
    seconds: float
    """What it took when it was made."""
    digests: dict[str, str]
    """The SHA-256 of each safetensors file that the stage wrote."""

    @property
    def file(self) -> Path:
        """Its only file."""
        (name,) = self.digests
        return self.folder / name

    @property
    def sha256(self) -> str:
        """Of its only file. Later stages name it by this among their inputs."""
        return self.digests[self.file.name]


class Store:
    """Processes may share one. All the ranks of a job call it alike, and the first has the disk."""

    def __init__(self, root: Path, progress: Progress, ranks: Ranks = ALONE) -> None:
        self._root, self.progress, self.ranks, self.clock = root, progress, ranks, Clock()
        self._kept: set[str] = set()
        self._timed: set[Path] = set()

    def stage(
        self, kind: str, inputs: Record, compute: Callable[[Path], Record], task: str | None = None
    ) -> Artefact:
        """What `compute` gave for these inputs, now or at any time before.

        Args:
            kind: what the stage makes, such as "supernet".
            inputs: all that decides the result, as JSON.
            compute: runs on every rank. It gets the artefact's folder, where the first rank may
                write safetensors files and `files.CHECKPOINT`, and returns JSON.
            task: how to name the stage when it is reused. Without it, nothing is said.
        """
        with self.locked(kind, inputs) as folder:
            if artefact := self.ranks.from_first(partial(_read, folder)):
                self.clock.add(0 if folder in self._timed else artefact.seconds)
                if task:
                    self.progress.reused(task)
            else:
                earlier = self.clock.spent()
                record = compute(folder)
                write = partial(put, folder, inputs, record, self.clock.spent() - earlier)
                artefact = self.ranks.from_first(write)
        self._timed.add(folder)
        self._kept.update(artefact.digests.values())
        return artefact

    def network(self, kind: str, inputs: Record, build: Callable[[], Supernet | Model]) -> Artefact:
        """A stage that only makes a network."""

        def compute(folder: Path) -> Record:
            self.ranks.from_first(partial(build().save, folder))
            return {}

        return self.stage(kind, inputs, compute)

    def load(self, kind: type[NetworkT], artefact: Artefact) -> NetworkT:
        """Networks are always read back, so that a fresh run and a resumed one score the same."""
        return self.ranks.from_first(partial(kind.load, artefact.folder))

    @contextmanager
    def locked(self, kind: str, inputs: Record) -> Iterator[Path]:
        """The artefact's folder, once any other process has finished with it."""
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
        folder = self._root / kind / key[:20]
        with ExitStack() as held:

            def lock() -> None:
                folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(folder / files.LOCK))
                remove_unfinished(folder)

            self.ranks.from_first(lock)
            yield folder

    # A `Folder` shows its user what the stages do. A bare store has nobody to show.

    def log(self, kind: str, key: str, fields: Record) -> None:
        """Add a line to the journal."""

    def latest(self, field: str) -> Any:
        """The last value that the journal gives this field, or None."""

    def publish(self, artefact: Artefact, name: str) -> None:
        """Show an artefact's file under a name of the folder's."""


def put(folder: Path, inputs: Record, record: Record, seconds: float) -> Artefact:
    """Declare an artefact whole. Until then its files count for nothing."""
    made = (path for path in folder.glob("*.safetensors") if path.name != files.CHECKPOINT)
    digests = {path.name: files.digest(path) for path in made}
    stored = {"inputs": inputs, "seconds": seconds, "digests": digests, "record": record}
    text = json.dumps({"format": FORMAT} | stored)
    files.write_whole(folder / _RECORD, text)
    (folder / files.CHECKPOINT).unlink(missing_ok=True)
    return Artefact(folder, json.loads(text)["record"], seconds, digests)


def _read(folder: Path) -> Artefact | None:
    stored = files.read_json(folder / _RECORD, FORMAT)
    if not (stored and all((folder / name).exists() for name in stored["digests"])):
        return None
    for name, digest in stored["digests"].items():
        if files.digest(folder / name) != digest:
            raise S4Error(
                f"{folder / name} has changed since the run wrote it: move it away, and the run "
                "writes its own"
            )
    (folder / files.CHECKPOINT).unlink(missing_ok=True)
    return Artefact(folder, stored["record"], stored["seconds"], stored["digests"])
