"""Claims a folder for one run, and one process."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import s4ext
from s4ext.errors import S4Error
from s4ext.run import files
from s4ext.run.config_file import as_yaml
from s4ext.run.journal import Journal, read_header, write_header
from s4ext.run.result import FORMAT as RESULT_FORMAT

_STRAYS = {files.LOCK, files.PARTIAL, ".DS_Store", "Thumbs.db", "lost+found"}
# The data may move, and one GPU may stand in for another. Their content and type are compared.
_FREE_TO_CHANGE = ("data", "device")
_MOST_DIFFERENCES = 5


@contextmanager
def claimed(path: Path, config: dict[str, Any], device_type: str) -> Iterator[RunFolder]:
    """Lock a folder that is new, empty, or holds this very run."""
    folder, lock = RunFolder(path, config, device_type), FileLock(path / files.LOCK)
    try:
        # Checked before the lock too, so that not even its file lands among someone else's.
        folder.check()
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
        folder.check()
        yield folder
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path, config: dict[str, Any], device_type: str) -> None:
        self.path = path
        self._config, self._device_type = config, device_type

    def check(self) -> None:
        if self.path.is_file():
            raise S4Error(f"{self.path} is a file: --out takes a folder")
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
        elif others := sorted({entry.name for entry in self.path.glob("*")} - _STRAYS):
            raise S4Error(
                f"{self.path} holds files that are not from an s4ext run, such as {others[0]}: "
                "pass a new or empty folder as --out"
            )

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
        """The result, if the run has finished and its model is still there."""
        path = self.path / files.RESULT
        if not (path.exists() and (self.path / files.MODEL).exists()):
            return None
        try:
            result = json.loads(path.read_bytes())
            found = int(result["format"])
        except (ValueError, KeyError, TypeError):
            raise S4Error(f"{path} is damaged: delete it, and the run writes it again") from None
        files.check_format(path, found, RESULT_FORMAT)
        return result

    def store_result(self, result: dict[str, Any]) -> None:
        files.write_whole(self.path / files.RESULT, json.dumps(result, indent=1) + "\n")

    def _another_run(self, difference: str) -> S4Error:
        return S4Error(
            f"{self.path} holds a different run: {difference}. Pass another --out, or undo the "
            "change to resume"
        )


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{name}": setting for name, setting in value.items()})
        elif key not in _FREE_TO_CHANGE:
            flat[key] = value
    return flat
