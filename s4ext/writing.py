"""Writes files whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNFINISHED = ".s4ext.partial."
"""Begins the name of a folder that holds a file until it is whole. A kill leaves one behind."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the path that this gives. It then takes the place of `path`, even after a crash."""
    with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=path.parent) as folder:
        unfinished = Path(folder, path.name)
        # safetensors would leave the file to its owner alone, whatever the umask.
        unfinished.touch()
        mode = unfinished.stat().st_mode
        yield unfinished
        unfinished.chmod(mode)
        flush(unfinished)
        unfinished.replace(path)
    flush(path.parent)


def remove_unfinished(folder: Path, skip: Path | None = None) -> None:
    for left in list(folder.rglob(f"{UNFINISHED}*")):
        if skip not in left.parents:
            shutil.rmtree(left, ignore_errors=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
