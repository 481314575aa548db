"""A command's folder: a store, with the results of the latest settings beside it."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import MISSING, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

import s4ext
from s4ext.data import Data
from s4ext.data.statistics import data_digest
from s4ext.devices import dtype_name
from s4ext.errors import S4Error, S4Warning
from s4ext.families import FAMILIES, Family
from s4ext.pipeline import files
from s4ext.pipeline.files import Record
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.store import Artefact, Store
from s4ext.ranks import Ranks
from s4ext.supernet import Model
from s4ext.training.recipe import UNSTATED
from s4ext.writing import UNFINISHED, remove_unfinished
from s4ext.yaml_text import as_yaml

_STRAYS = {files.LOCK, ".DS_Store", "Thumbs.db", "lost+found"}
# The result goes first, so that it never describes files that have gone.
_RECORDS = (files.RESULT, files.TRAINING, "report.html")
_RESULTS = (*_RECORDS, "export", files.MODEL, files.SUPERNET, "retrained", "supernets")
# The data may move, and one GPU may stand in for another. Their content and type are compared.
_FREE_TO_CHANGE = ("data", "device")
_INPUTS = {
    "data": "the images or labels",
    "weights": "the starting weights or their settings",
    "subnet": "the sizes",
    "latency_table": "the times in the latency table",
}
_MOST_DIFFERENCES = 5


@contextmanager
def claimed(
    path: Path, command: str, config: Record, progress: Progress, ranks: Ranks
) -> Iterator[Folder]:
    """Lock a folder that is new, empty or this command's own. `config` has every setting."""
    check_ranks_agree(ranks, config)
    with ExitStack() as held:
        ranks.from_first(partial(_lock, path, command, held))
        yield Folder(path, command, config, progress, ranks)


class Folder(Store):
    """Call `begin`, ask for stages and `publish` their files, then call `finish`."""

    header: Record
    """The journal's first line, from `begin` on."""

    def __init__(
        self, path: Path, command: str, config: Record, progress: Progress, ranks: Ranks
    ) -> None:
        super().__init__(path / files.STORE, progress, ranks)
        self.path, self._journal = path, path / files.JOURNAL
        self._command, self._config = command, config
        self._records: dict[str, Record] = {}

    def begin(
        self,
        data: Data,
        weights: str | None,
        device: torch.device,
        dtype: torch.dtype | None = None,
        **more: Any,
    ) -> None:
        """Carry on with the folder's run or, if anything has changed, move it to `earlier`.

        `weights` is the digest of any that the run starts from. `more` goes into the header.
        An unfinished run is also moved if its "revision" is another.
        """
        header = {
            "kind": "s4ext-run",
            "format": files.JOURNAL_FORMAT,
            "version": s4ext.__version__,
            "command": self._command,
            "number": 1,
            "device": device.type,
            "dtype": dtype and dtype_name(dtype),
            "data": data_digest(data),
            "weights": weights,
            "images": {name: len(split) for name, split in data.splits.items()},
            "class_names": list(data.class_names),
            **more,
            "config": self._config,
        }
        check_ranks_agree(self.ranks, self._config, header)
        self.header = self.ranks.from_first(partial(self._begin, json.loads(json.dumps(header))))

    def result(self) -> Record | None:
        """The result, if the run has finished and any model that it made is still there."""

        def read() -> Record | None:
            result = files.read_result(self.path)
            if result and result["best"] and not (self.path / files.MODEL).exists():
                # It must not pass for the result of whatever model comes next.
                (self.path / files.RESULT).unlink()
                return None
            return result

        if result := self.ranks.from_first(read):
            self.progress.reused("The whole run")
        return result

    def finish(self, result: Record, name: str = files.RESULT) -> Record:
        """Write the result. Every rank gets it back as the file holds it."""

        def write() -> Record:
            files.write_whole(self.path / name, text := json.dumps(result, indent=1) + "\n")
            return dict(json.loads(text))

        return self.ranks.from_first(write)

    def log(self, kind: str, key: str, fields: Record) -> None:
        self.ranks.from_first(partial(self._append, {"kind": kind, "key": key, **fields}))

    def latest(self, field: str) -> Any:
        values = (record.get(field) for record in reversed(self._records.values()))
        return self.ranks.from_first(lambda: next(filter(None, values), None))

    def publish(self, artefact: Artefact, name: str) -> None:
        def place(path: Path) -> None:
            found = files.digest(path) if path.exists() else None
            if found and found not in self._kept:
                raise S4Error(f"{path} is not from this run: move it away, and repeat the command")
            if found != artefact.sha256:
                files.link(artefact.file, path)

        self.ranks.from_first(partial(place, self.path / name))

    def _begin(self, header: Record) -> Record:
        if not (before := files.read_header(self._journal)):
            # Only here: a folder keeps its first defaults through every change of a setting.
            header |= {"defaults": files.DEFAULTS}
            files.write_journal(self._journal, header)
        elif changes := _changes(before, header, "{} was {} and is now {}", "{} have changed"):
            header = self._set_aside(before, header, changes)
        elif before.get("revision") != header.get("revision") and not self._has_finished():
            header = self._set_aside(before, header, "this release does the work in another way")
        else:
            header, self._records = before, files.read_records(self._journal)
            os.truncate(self._journal, self._journal.read_bytes().rindex(b"\n") + 1)
        if not (self.path / files.CONFIG).exists():
            files.write_whole(self.path / files.CONFIG, as_yaml(self._config))
        return header

    def _has_finished(self) -> bool:
        return all((self.path / name).exists() for name in (files.RESULT, files.MODEL))

    def _set_aside(self, before: Record, header: Record, changes: str) -> Record:
        """The header changes last, so after a kill all this is simply done again."""
        kept = self.path / files.EARLIER / str(before["number"])
        for name in (files.JOURNAL, files.SEEN):
            if (self.path / name).exists():
                files.link(self.path / name, kept / name)
        # The user may have made the change in config.yaml itself.
        files.write_whole(kept / files.CONFIG, as_yaml(before["config"]))
        for name in _RESULTS:
            if (self.path / name).exists():
                _move(self.path / name, kept / name)
        # The user may have moved an earlier run back, and its number with it.
        numbers = [int(each.name) for each in kept.parent.iterdir() if each.name.isdecimal()]
        header = before | header | {"number": max(numbers) + 1}
        asked = {(each["device"], _flat(each).get("evaluate.dtype")) for each in (before, header)}
        if len(asked) == 1:
            # Scores are compared with each other, so another machine keeps to the first one's type.
            header["dtype"] = before["dtype"]
        files.write_whole(self.path / files.CONFIG, as_yaml(self._config))
        files.write_journal(self._journal, header)
        self.progress.say(f"Changed: {changes}. The earlier run is kept in {kept}")
        return header

    def _append(self, record: Record) -> None:
        line = json.dumps(record, separators=(",", ":"))
        record = json.loads(line)
        # A resumed run comes to the same conclusions again.
        if record.items() <= self._records.get(record["key"], {}).items():
            return
        try:
            with self._journal.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(f"cannot write {self._journal}: {error.strerror}") from None
        self._records[record["key"]] = record


def check_ranks_agree(ranks: Ranks, config: Record, inputs: Record | None = None) -> None:
    """`inputs` may have the "device", and digests of the "data" and the "weights"."""
    own = (inputs or {}) | {"config": config}
    first = ranks.from_first(lambda: own)
    with ranks.together():
        wordings = "{} is {} on rank 0 and {} here", "{} are not those of rank 0"
        if changes := _changes(first, own, *wordings):
            raise S4Error(f"{changes}: give every machine the same command and files")


def load_model(run_folder: str | os.PathLike[str]) -> Model:
    """Load a run's final model.

    Args:
        run_folder: the `--out` of `s4ext run`, `s4ext train --subnet` or `s4ext export`.

    Returns:
        A plain `nn.Module`, on the CPU and in evaluation mode. If the run found it no better than
        chance, there is also an `S4Warning`.

    Raises:
        S4Error: if the folder has no model, with the reason.
    """
    folder = Path(run_folder).expanduser()
    if folder.is_file():
        raise S4Error(f"{folder} is a file: pass the run's folder")
    header, result = None, None
    # A damaged record takes nothing from the model.
    with suppress(S4Error):
        header = files.read_header(folder / files.JOURNAL)
        training = files.read_json(folder / files.TRAINING, files.TRAINING_FORMAT)
        result = training or files.read_result(folder)
    if header and header["command"] != "train" and not (folder / files.MODEL).exists():
        if result and result.get("fits") is False:
            raise S4Error(
                f"the run in {folder} has no final model, since nothing in its last space fits the "
                "budget: run with explore.method s3-backtrack or s4"
            )
        others = (
            f". Earlier ones are in {kept}" if (kept := folder / files.EARLIER).exists() else ""
        )
        raise S4Error(
            f"the run in {folder} has no final model yet: repeat its command to finish it{others}"
        )
    if result and result.get("failure"):
        message = f"the run in {folder} failed: its final model is no better than chance"
        warnings.warn(message, S4Warning, stacklevel=2)
    return Model.load(folder)


def stated_options(family: Family) -> Record:
    """A release may add an option, and that must not make a stored run another one."""
    defaults = _family_defaults(family.name)
    return {k: v for k, v in family.to_dict().items() if k not in defaults or v != defaults[k]}


def _family_defaults(name: str) -> Record:
    return {
        each.name: each.default for each in fields(FAMILIES[name]) if each.default is not MISSING
    }


def _lock(path: Path, command: str, held: ExitStack) -> None:
    if path.is_file():
        raise S4Error(f"{path} is a file: --out takes a folder")
    try:
        # Checked before the lock too, so that not even its file lands among someone else's.
        _check_own(path, command)
        path.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(path / files.LOCK, blocking=False))
    except Timeout:
        raise S4Error(
            f"another s4ext process is using {path}: wait for it, or pass another --out"
        ) from None
    except OSError as error:
        raise S4Error(
            f"cannot use {path} for the run ({error.strerror}): pass another --out"
        ) from None
    _check_own(path, command)
    # `s4ext search` may be writing to the store, whose artefacts have locks of their own.
    remove_unfinished(path, skip=path / files.STORE)


def _check_own(path: Path, command: str) -> None:
    if header := files.read_header(path / files.JOURNAL):
        if header["command"] != command:
            raise S4Error(f"{path} is a folder of 's4ext {header['command']}': pass another --out")
        return
    names = {entry.name for entry in path.glob("*") if not entry.name.startswith(UNFINISHED)}
    if others := sorted(names - _STRAYS):
        raise S4Error(
            f"{path} holds files already, such as {others[0]}: pass a new or empty folder as --out"
        )


def _move(source: Path, target: Path) -> None:
    """A folder merges with any that a cut-off move has left."""
    if source.is_dir() and target.is_dir():
        for entry in list(source.iterdir()):
            _move(entry, target / entry.name)
        source.rmdir()
    else:
        source.replace(target)


def _changes(one: Record, other: Record, of_setting: str, of_input: str) -> str:
    """How two headers differ, in words."""
    before, after = _flat(one), _flat(other)
    changes = [
        of_setting.format(key, json.dumps(before.get(key)), json.dumps(after.get(key)))
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    inputs = [of_input.format(text) for k, text in _INPUTS.items() if one.get(k) != other.get(k)]
    return "; ".join(changes[:_MOST_DIFFERENCES] + inputs)


def _flat(header: Record) -> Record:
    flat = {"device": header.get("device")}
    for key, value in header["config"].items():
        if isinstance(value, dict):
            if key == "family" and value.get("name") in FAMILIES:
                value = json.loads(json.dumps(_family_defaults(value["name"]))) | value
            elif key in ("train", "retrain"):
                value = UNSTATED | value
            elif key == "search":
                value = {"merging": True} | value
            flat |= {f"{key}.{name}": setting for name, setting in value.items()}
        elif key not in _FREE_TO_CHANGE:
            flat[key] = value
    return flat
