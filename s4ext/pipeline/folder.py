"""Claims a folder for one run, and one process."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import s4ext
from s4ext.data import Data
from s4ext.data.statistics import data_digest
from s4ext.errors import S4Error
from s4ext.pipeline import files
from s4ext.pipeline.journal import Record, read_header, write_header
from s4ext.pipeline.migration import store_seen
from s4ext.ranks import Ranks
from s4ext.writing import UNFINISHED, remove_unfinished
from s4ext.yaml_text import as_yaml

_STRAYS = {files.LOCK, ".DS_Store", "Thumbs.db", "lost+found"}
# The data may move, and one GPU may stand in for another. Their content and type are compared.
_FREE_TO_CHANGE = ("data", "device")
# What a run did if its header lacks the setting. Unlike a default, this never changes.
_UNSTATED = {"explore.warm_start": False, "explore.move": "cosine", "search.metric": "accuracy"}
_FROM_THE_DATA = {"family.num_classes": "classes", "family.in_chans": "channels"}
_MOST_DIFFERENCES = 5


@contextmanager
def claimed(
    path: Path, config: dict[str, Any], device_type: str, ranks: Ranks
) -> Iterator[RunFolder]:
    """Lock a folder that is new, empty, or holds this very run. Only the first rank needs it."""
    folder = RunFolder(path, config, device_type, ranks)
    folder.check_ranks_agree()
    with ExitStack() as held:
        ranks.from_first(lambda: held.enter_context(_locked(path, folder.check)))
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
        remove_unfinished(path)
        yield
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path, config: dict[str, Any], device_type: str, ranks: Ranks) -> None:
        self.path, self._ranks = path, ranks
        self._config, self._device_type = config, device_type
        self._settings = _flat(config) | {"device": device_type}
        self._migrate: Callable[[], None] = lambda: None

    def check_ranks_agree(self) -> None:
        first = self._ranks.from_first(lambda: self._settings)
        with self._ranks.together():
            if changes := _differences(first, self._settings, "{} is {} on rank 0 and {} here"):
                raise S4Error(f"{changes}: give every machine the same command and config")

    def check(self) -> None:
        if header := read_header(self.path / files.JOURNAL):
            stored = _UNSTATED | _flat(header["config"]) | {"device": header["device"]}
            for key, noun in _FROM_THE_DATA.items():
                if stored.get(key) != self._settings.get(key):
                    raise self._another_run(
                        f"the number of {noun} was {stored.get(key)} and is now "
                        f"{self._settings.get(key)}, with the data in {self._config['data']}"
                    )
            if changes := _differences(stored, self._settings, "{} was {} and is now {}"):
                raise self._another_run(changes)
        else:
            _check_empty(self.path, "files that are not from an s4ext run")

    def begin(self, data: Data, weights: str | None, dtype: str) -> Record:
        """Begin the run, or take it up again if its inputs are the same. Returns its header.

        `weights` is the digest of the pretrained model or the backbone.
        """
        digest = data_digest(data)
        first_digest, first_weights = self._ranks.from_first(lambda: (digest, weights))
        with self._ranks.together():
            if (digest, weights) != (first_digest, first_weights):
                what = self._borrowed() if digest == first_digest else self._images()
                raise S4Error(f"{what} are not those of rank 0: give every machine the same copy")
        return self._ranks.from_first(partial(self._header, data, digest, weights, dtype))

    def stored_result(self) -> dict[str, Any] | None:
        """The result, if the run has finished and any model that it made is still there."""

        def read() -> dict[str, Any] | None:
            result = files.read_result(self.path)
            if result and result["best"] and not (self.path / files.MODEL).exists():
                # It must not pass for the result of the model that is trained next.
                (self.path / files.RESULT).unlink()
                return None
            if result:
                self._migrate()
            return result

        return self._ranks.from_first(read)

    def store_result(self, result: dict[str, Any]) -> None:
        text = json.dumps(result, indent=1) + "\n"
        self._ranks.from_first(partial(files.write_whole, self.path / files.RESULT, text))
        self._ranks.from_first(self._migrate)

    def _header(self, data: Data, digest: str, weights: str | None, dtype: str) -> Record:
        path = self.path / files.JOURNAL
        header = read_header(path) or write_header(
            path,
            {
                "version": s4ext.__version__,
                "device": self._device_type,
                "dtype": dtype,
                "data": digest,
                "weights": weights,
                "images": {split: len(getattr(data, split)) for split in ("train", "val", "test")},
                "class_names": list(data.class_names),
                "config": self._config,
            },
        )
        if header["data"] != digest:
            raise self._another_run(
                f"{self._images()} are not those it began with, "
                f"which came from {header['config']['data']}{_how_data_differs(header, data)}"
            )
        if header["weights"] != weights:
            raise self._another_run(f"{self._borrowed()} are not those it began with")
        if header["format"] == 1 and data.train.seen:
            self._migrate = partial(store_seen, self.path, digest, data.train.seen)
        if not (self.path / files.CONFIG).exists():
            files.write_whole(self.path / files.CONFIG, as_yaml(self._config))
        return header

    def _images(self) -> str:
        return f"the images or labels of {self._config['data']}"

    def _borrowed(self) -> str:
        return f"the weights of {self._config['pretrained'] or self._config['family']['backbone']}"

    def _another_run(self, difference: str) -> S4Error:
        return S4Error(
            f"{self.path} holds a different run: {difference}. Pass another --out, or undo the "
            "change to resume"
        )


def _check_empty(path: Path, held: str) -> None:
    names = {entry.name for entry in path.glob("*") if not entry.name.startswith(UNFINISHED)}
    if others := sorted(names - _STRAYS):
        raise S4Error(
            f"{path} holds {held}, such as {others[0]}: pass a new or empty folder as --out"
        )


def _differences(one: dict[Any, Any], other: dict[Any, Any], wording: str) -> str:
    changes = [
        wording.format(key, json.dumps(one.get(key)), json.dumps(other.get(key)))
        for key in one | other
        if one.get(key) != other.get(key)
    ]
    return "; ".join(changes[:_MOST_DIFFERENCES])


def _how_data_differs(header: Record, data: Data) -> str:
    now = {split: len(getattr(data, split)) for split in header["images"]}
    if counts := _differences(header["images"], now, "{} had {} images and has {}"):
        return f" ({counts})"
    before, after = dict(enumerate(header["class_names"])), dict(enumerate(data.class_names))
    renamed = _differences(before, after, "class {} was {} and is now {}")
    return f" ({renamed or 'the splits have the same sizes and classes'})"


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{name}": setting for name, setting in value.items()})
        elif key not in _FREE_TO_CHANGE:
            flat[key] = value
    return flat
