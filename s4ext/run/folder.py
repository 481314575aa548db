"""Claims a folder for one run, and one process."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import s4ext
from s4ext.errors import S4Error
from s4ext.run import files
from s4ext.run.config_file import as_yaml
from s4ext.run.journal import Journal, read_header, write_header

_STRAYS = {files.LOCK, files.PARTIAL, ".DS_Store", "Thumbs.db", "lost+found"}
# The data may move, and one GPU may stand in for another. Their content and type are compared.
_FREE_TO_CHANGE = ("data", "device")
_MOST_DIFFERENCES = 5


@contextmanager
def claimed(path: Path, config: dict[str, Any], device_type: str) -> Iterator[RunFolder]:
    """Lock a folder that is new, empty, or holds this very run."""
    folder = RunFolder(path, config, device_type)
    with _locked(path, folder.check):
        yield folder


def claimed_empty(path: Path) -> AbstractContextManager[None]:
    return _locked(path, partial(_check_empty, path, "files already"))


@contextmanager
def _locked(path: Path, check: Callable[[], None]) -> Iterator[None]:
    if path.is_file():
        raise S4Error(f"{path} is a file: --out takes a folder")
    lock = FileLock(path / files.LOCK)
    try:
        # Checked before the lock too, so that not even its file lands among someone else's.
        check()
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise S4Error(
            f"another s4ext process is using {path}: wait for it, or pass another --out"
        ) from None
    except OSError as error:
        raise S4Error(
            f"cannot use {path} for the run ({error.strerror}): pass another --out"
        ) from None
    try:
        check()
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path, config: dict[str, Any], device_type: str) -> None:
        self.path = path
        self._config, self._device_type = config, device_type

    def check(self) -> None:
        if header := read_header(self.path / files.JOURNAL):
            stored = _flat(header["config"]) | {"device": header["device"]}
            wanted = _flat(self._config) | {"device": self._device_type}
            changes = [
                f"{key} was {json.dumps(stored.get(key))} and is now {json.dumps(wanted.get(key))}"
                for key in stored | wanted
                if stored.get(key) != wanted.get(key)
            ]
            if changes:
                raise self._another_run("; ".join(changes[:_MOST_DIFFERENCES]))
        else:
            _check_empty(self.path, "files that are not from an s4ext run")

    def open_journal(self, data_digest: str) -> Journal:
        """Begin the run, or take it up again if the images are the same."""
        path = self.path / files.JOURNAL
        header = read_header(path)
        if header is None:
            identity = {"device": self._device_type, "data": data_digest, "config": self._config}
            write_header(path, {"version": s4ext.__version__, **identity})
        elif header["data"] != data_digest:
            raise self._another_run(
                f"the images or labels of {self._config['data']} are not those it began with, "
                f"which came from {header['config']['data']}"
            )
        if not (self.path / files.CONFIG).exists():
            files.write_whole(self.path / files.CONFIG, as_yaml(self._config))
        return Journal(path)

    def stored_result(self) -> dict[str, Any] | None:
        """The result, if the run has finished and any model that it made is still there."""
        result = files.read_result(self.path)
        lost = result and result["best"] and not (self.path / files.MODEL).exists()
        return None if lost else result

    def store_result(self, result: dict[str, Any]) -> None:
        files.write_whole(self.path / files.RESULT, json.dumps(result, indent=1) + "\n")

    def _another_run(self, difference: str) -> S4Error:
        return S4Error(
            f"{self.path} holds a different run: {difference}. Pass another --out, or undo the "
            "change to resume"
        )


def _check_empty(path: Path, held: str) -> None:
    if others := sorted({entry.name for entry in path.glob("*")} - _STRAYS):
        raise S4Error(
            f"{path} holds {held}, such as {others[0]}: pass a new or empty folder as --out"
        )


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{name}": setting for name, setting in value.items()})
        elif key not in _FREE_TO_CHANGE:
            flat[key] = value
    return flat
