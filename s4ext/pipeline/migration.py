"""Takes up the folders of earlier formats.

Formats 1 and 2 had no store, so `migrate` fills one from their journal and files. Format 1 also
read and divided images in another way, which its runs keep to, and its supernets do not list the
images that they have seen. Only the very same images give those splits again, so the list is then
written beside the record, for when they have changed.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import catch_warnings

from s4ext.config.schema import Config
from s4ext.data import Data
from s4ext.data.load import Undivided
from s4ext.data.statistics import data_digest
from s4ext.errors import S4Error, S4Warning
from s4ext.families import Family
from s4ext.pipeline import files
from s4ext.pipeline.files import Record
from s4ext.pipeline.preparation import resolved
from s4ext.pipeline.progress import Progress
from s4ext.pipeline.scores import search_inputs
from s4ext.pipeline.stages import Inputs, path_of
from s4ext.pipeline.store import Store, put
from s4ext.pipeline.training import Training, read_checkpoint
from s4ext.search.records import listed_choices
from s4ext.seen import Seen
from s4ext.space import SearchSpace, Subnet
from s4ext.supernet.storage import DAMAGE, FORMAT, load_tensors, save_tensors
from s4ext.validation import validated

Decode = Callable[..., Undivided]
"""Takes the data's path, and `format_1` to find its files as that format did."""

_SCHEDULE = ("epochs", "warmup", "flip")
_OTHER_DEFAULTS = {"train": _SCHEDULE, "retrain": _SCHEDULE, "evaluate": ("backend",)}
_OF_A_CALL = ("stage", "backend", "choices", "dtype", "images", "correct", "accuracy", "loss")


def migrate(run: Path) -> None:
    """Bring a run's folder to the newest format. The header changes last, so a kill is harmless."""
    header = files.read_header(run / files.JOURNAL)
    if not header or header["format"] == files.JOURNAL_FORMAT:
        return
    records, stored = files.read_records(run / files.JOURNAL), header["config"]
    config = validated(Config, with_former_defaults(stored, header, None))
    space = SearchSpace.from_dict(Family.from_dict(stored["family"]), stored["space"])
    inputs = Inputs(config, space, config.budget.build(), header)
    _Adoption(run, records, inputs).adopt()
    newer = {"format": files.JOURNAL_FORMAT, "number": 1, "config": resolved(config, space)}
    newer |= {"format_1": header} if header["format"] == 1 else {"was_format": header["format"]}
    files.write_journal(run / files.JOURNAL, header | newer, *records.values())


class _Adoption:
    """Stores what an older run has done, under the inputs that today's stages ask with."""

    def __init__(self, run: Path, records: dict[str, Record], inputs: Inputs) -> None:
        self._run, self._records, self._inputs = run, records, inputs
        self._store = Store(run / files.STORE, Progress())
        self._calls = [record for record in records.values() if record["kind"] == "scores"]

    def adopt(self) -> None:
        inputs, records = self._inputs, self._records
        iterations = [each["iteration"] for each in records.values() if each["kind"] == "iteration"]
        path, previous = path_of(inputs.space, iterations), None
        names: dict[SearchSpace, str] = {}
        for space in path:
            if space not in names:
                names[space] = name = files.NTH_SUPERNET.format(len(names) + 1)
                self._training(inputs.supernet(space, len(names), previous), name)
            previous = self._sha256(names[space])
        for call in self._calls:
            sha256, values = self._sha256(call["weights"]), call.get("marks") or call.get("losses")
            # The final model's scores take a moment, and its name stood for two files.
            if sha256 and values and call["weights"] != files.MODEL:
                asked = inputs.scoring(sha256, call["split"]) | {"call": call["key"]}
                record = {name: call[name] for name in _OF_A_CALL if name in call}
                self._put("scores", asked, record | {"values": values}, call["seconds"])
        if not (search := records.get("search")):
            return
        space = next(space for space, name in names.items() if name == search["weights"])
        sha256, first = (self._sha256(names[each]) or "" for each in (space, inputs.space))
        exploration = self._exploration(iterations, path, space)
        self._put("exploration", inputs.exploration(first), exploration, self._seconds("explore"))
        asked = search_inputs(inputs.scoring(sha256, "val"), space, inputs.budget, inputs.config)
        self._put("search", asked, search["search"], self._seconds("search"))
        subnet = Subnet.from_dict(search["search"]["best"]["subnet"])
        self._training(inputs.model(subnet, sha256), files.MODEL)
        if self._holds(files.MODEL, self._sha256("delivery")):
            self._put("inherited", inputs.inherited(subnet, sha256), {}, 0, files.MODEL)

    def _exploration(
        self, iterations: list[Record], path: list[SearchSpace], searched: SearchSpace
    ) -> Record:
        method = self._inputs.config.explore.method
        stop_reason = iterations[-1]["stop_reason"] if iterations else None
        exploration = {
            "method": method,
            "space": listed_choices(searched),
            "fits": True,
            "reached": listed_choices(path[-1]),
            "backtracks": path[::-1].index(searched),
            "iterations": iterations,
            "stop_reason": "fixed" if method == "fixed" else stop_reason or "iterations",
        }
        warnings = {
            key.removeprefix("warning on "): record["message"]
            for key, record in self._records.items()
            if record["kind"] == "warning"
        }
        return {"exploration": exploration, "warnings": warnings, "scored_by": {}}

    def _training(self, training: Training, name: str) -> None:
        record, checkpoint = self._records.get(name), (self._run / name).with_name(files.CHECKPOINT)
        places = [name, files.RETRAINED] if name == files.MODEL else [name]
        place = next((each for each in places if self._holds(each, self._sha256(name))), None)
        if record and place and _same_sizes(record, training):
            epochs = {"epochs": record["epochs"]}
            self._put(training.kind, training.inputs, epochs, record["seconds"], place)
            checkpoint.unlink(missing_ok=True)
        elif checkpoint.exists() and _same_sizes(read_checkpoint(checkpoint)[1], training):
            with self._store.locked(training.kind, training.inputs) as folder:
                checkpoint.replace(folder / files.CHECKPOINT)

    def _put(
        self, kind: str, inputs: Record, record: Record, seconds: float, name: str | None = None
    ) -> None:
        with self._store.locked(kind, inputs) as folder:
            if name:
                files.link(self._run / name, folder / Path(name).name)
            put(folder, inputs, record, seconds)

    def _sha256(self, key: str) -> str | None:
        return self._records.get(key, {}).get("sha256")

    def _holds(self, name: str, sha256: str | None) -> bool:
        return (self._run / name).exists() and files.digest(self._run / name) == sha256

    def _seconds(self, stage: str) -> float:
        return float(sum(call["seconds"] for call in self._calls if call["stage"] == stage))


def _same_sizes(record: Record, training: Training) -> bool:
    return all(training.architecture.get(k) == own for k, own in record["architecture"].items())


def format_1_header(run: Path) -> Record | None:
    """The header that a run began with, if that had format 1."""
    header = files.read_header(run / files.JOURNAL)
    return header and (header if header["format"] == 1 else header.get("format_1"))


def with_former_defaults(
    settings: Record, header: Record | None, format_1: Record | None, *, has_start: bool = False
) -> Record:
    """So that the command which began a run resumes it, though some defaults have changed.

    `has_start` says that it trains a saved supernet further, and so has no exploration.
    """
    if not header or "defaults" in header:
        return settings
    former: dict[str, Record] = {name: {"optimizer": "adamw"} for name in ("train", "retrain")}
    if format_1 or header.get("was_format", header["format"]) == 2:
        former = {name: own | {"relative_lr": False} for name, own in former.items()}
    if not has_start:
        former["explore"] = {"warm_start": False}
        former["retrain"]["finetune"] = bool(settings.get("pretrained"))
    if format_1 and "min_steps" not in format_1["config"]["train"]:
        for name, keys in _OTHER_DEFAULTS.items():
            former.setdefault(name, {}).update({key: format_1["config"][name][key] for key in keys})
    # A section that holds no settings is left for the schema to refuse.
    return settings | {
        name: defaults | (settings.get(name) or {})
        for name, defaults in former.items()
        if isinstance(settings.get(name), dict | None)
    }


def format_1_record(folder: Path, settings: dict[str, Any]) -> Format1Record | None:
    """Of a run, or of a training on its own."""
    if record := format_1_header(folder):
        settings = record["config"] | settings
    else:
        record = files.read_json(folder / files.TRAINING, files.TRAINING_FORMAT)
    if not record or record["format"] > 1:
        return None
    return Format1Record(folder, record["data"], int(settings.get("seed", 0)), settings.get("data"))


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
        seen = seen or stored_seen(self.folder, self.digest)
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
        with suppress(S4Error), catch_warnings(action="ignore", category=S4Warning):
            images = decode(source, format_1=True)
            data = images.divided(self.seed, as_format_1=True)
            if data_digest(data) == self.digest and (seen := data.train.seen):
                store_seen(self.folder, self.digest, seen)
                return images, seen
        return None


def stored_seen(folder: Path, digest: str) -> Seen | None:
    """The list beside a network that has none of its own, if it is of the data with this digest."""
    with suppress(FileNotFoundError, *DAMAGE):
        tensors, header = load_tensors(folder / files.SEEN, FORMAT)
        return Seen.take_from(tensors) if header["data"] == digest else None
    return None


def store_seen(folder: Path, digest: str, seen: Seen) -> None:
    # A folder that cannot be written to is matched anew each time.
    with suppress(OSError):
        save_tensors(seen.tensors(), folder / files.SEEN, {"format": FORMAT, "data": digest})
