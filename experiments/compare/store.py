"""Keeps finished work under a digest of all that decides it, for any process to use."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from s4ext.pipeline import files
from s4ext.pipeline.journal import Record
from s4ext.writing import remove_unfinished

_OUTCOME = "outcome.json"


@dataclass(frozen=True)
class Work:
    """One piece of work. Equal inputs give one folder, whichever method asks."""

    root: Path
    kind: str
    inputs: Record

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.inputs, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def folder(self) -> Path:
        return self.root / self.kind / self.key

    @contextmanager
    def held(self, wait: bool = True) -> Iterator[None]:
        """Without `wait`, raises filelock's `Timeout` if another process is at it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / files.LOCK, blocking=wait):
            remove_unfinished(self.folder)
            yield

    def outcome(self, compute: Callable[[], Record]) -> Record:
        """What `compute` returned, now or at any time before, as JSON holds it."""
        path = self.folder / _OUTCOME
        with self.held():
            if not path.exists():
                files.write_whole(path, json.dumps({"inputs": self.inputs, "outcome": compute()}))
        return json.loads(path.read_bytes())["outcome"]
