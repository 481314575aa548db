"""Trains a run's networks, or loads those that its folder already holds."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

from s4ext.data import Data
from s4ext.errors import S4Error
from s4ext.pipeline import files
from s4ext.pipeline.building import FINAL_MODEL, Builder, new_training
from s4ext.pipeline.checkpoint import Checkpoint, load_checkpoint
from s4ext.pipeline.clock import Clock
from s4ext.pipeline.journal import Journal, Record
from s4ext.pipeline.preparation import Setup
from s4ext.pipeline.progress import Progress
from s4ext.space import SearchSpace, Subnet
from s4ext.supernet import Model, Supernet
from s4ext.training import Epoch
from s4ext.training.recipe import Recipe
from s4ext.writing import replacing


class Networks:
    """Every network is read back from its file, so a fresh run and a resumed one score the same.

    `records` holds the journal's record of each network asked for so far, by its file.
    Only the first rank reads and writes the folder.
    """

    def __init__(
        self,
        setup: Setup,
        data: Data,
        folder: Path,
        journal: Journal,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._setup, self._ranks, self._data, self._folder = setup, setup.ranks, data, folder
        self._journal, self._clock, self._progress = journal, clock, progress
        self._builder = Builder(setup, data)
        self._numbers: dict[SearchSpace, int] = {}
        self.records: dict[str, Record] = {}

    def number(self, space: SearchSpace) -> int:
        return self._numbers.setdefault(space, len(self._numbers) + 1)

    def folder_of(self, record: Record) -> Path:
        return Path(self._folder, record["key"]).parent

    def supernet(
        self, space: SearchSpace, warm_from: Path | None = None
    ) -> tuple[Supernet, Record]:
        """Each space is trained once, however often the run comes to it.

        `warm_from` is the folder of a supernet whose overlap with this one starts the training.
        """

        def build() -> Supernet:
            supernet = self._builder.supernet(space)
            if warm_from:
                supernet.copy_overlap_from(self._load(warm_from))
            return supernet

        number, config = self.number(space), self._setup.config
        key, task = files.SUPERNET.format(number=number), f"Train supernet {number}"
        if key in self.records:
            self._progress.reused(task)
        elif not self._reuse(key, space.to_dict(), task):
            recipe = config.warm_train if warm_from else config.train
            self._train(build, recipe, number, key, space.to_dict(), task)
        record = self.records[key]
        return self._load(self.folder_of(record)).to(self._setup.device), record

    def final_model(self, subnet: Subnet, supernet: Supernet | None) -> tuple[Model, Record]:
        """Only fine-tuning needs the supernet."""
        retrain = self._setup.config.retrain

        def build() -> Model:
            if not retrain.finetune:
                return self._builder.model(subnet)
            assert supernet
            return supernet.extract(subnet)

        task = "Fine-tune the winner" if retrain.finetune else "Retrain the winner"
        if not self._reuse(files.MODEL, subnet.to_dict(), task):
            self._train(build, retrain, FINAL_MODEL, files.MODEL, subnet.to_dict(), task)
        model = self._ranks.from_first(partial(Model.load, self._folder))
        return model.to(self._setup.device), self.records[files.MODEL]

    def _load(self, folder: Path) -> Supernet:
        return self._ranks.from_first(partial(Supernet.load, folder))

    def _reuse(self, key: str, architecture: Record, task: str) -> bool:
        """Whether the file is the one that the journal says was trained for this architecture."""
        record = self._journal.get(key)
        if not self._ranks.from_first(
            partial(_take_over, self._folder / key, record, architecture)
        ):
            return False
        assert record
        self._clock.add(record["seconds"])
        self._progress.reused(task)
        self.records[key] = record
        return True

    def _train(
        self,
        build: Callable[[], Supernet | Model],
        recipe: Recipe,
        number: int,
        key: str,
        architecture: Record,
        task: str,
    ) -> None:
        setup, ranks, path = self._setup, self._ranks, self._folder / key
        earlier, checkpoint_path = self._clock.spent(), path.with_name(files.CHECKPOINT)
        checkpoint = ranks.from_first(partial(load_checkpoint, checkpoint_path, architecture))
        epochs = checkpoint.epochs if checkpoint else []
        total = recipe.epochs_on(len(self._data.train))
        if epochs:
            self._clock.add(sum(epoch.seconds for epoch in epochs))
            self._progress.resumed(task, len(epochs))
            self._record_epoch(key, epochs, total)
        on_step = partial(self._progress.advance, task)
        on_step()
        with new_training(
            build, self._data.train, recipe, setup.config.seed, number, setup.device, ranks
        ) as (network, trainer):
            if checkpoint:
                trainer.restore(checkpoint.state)
            del checkpoint
            while len(epochs) < total:
                epochs.append(trainer.run_epoch(len(epochs), on_step))
                if len(epochs) < total:
                    reached = Checkpoint(architecture, epochs, trainer.state())
                    ranks.from_first(partial(reached.save, checkpoint_path))
                self._record_epoch(key, epochs, total)
        fields = {"architecture": architecture, "epochs": [asdict(epoch) for epoch in epochs]}
        self._store(network, key, fields | {"seconds": self._clock.spent() - earlier})
        ranks.from_first(partial(checkpoint_path.unlink, missing_ok=True))

    def _store(self, network: Supernet | Model, key: str, fields: Record) -> None:
        """The record comes before the file, so a file with no record is someone else's."""
        path = self._folder / key
        with ExitStack() as placing:

            def write() -> str:
                _check_own(path, None)
                path.parent.mkdir(parents=True, exist_ok=True)
                unfinished = placing.enter_context(replacing(path))
                network.save(unfinished.parent)
                return _digest(unfinished)

            fields = fields | {"sha256": self._ranks.from_first(write)}
            self.records[key] = self._journal.append("training", key, fields)
            self._ranks.from_first(placing.close)

    def _record_epoch(self, key: str, epochs: list[Epoch], total: int) -> None:
        """The latest of these epochs, for the report of an unfinished run."""
        fields = {"weights": key, "number": len(epochs), "total": total}
        self._journal.append("epoch", f"{key}, epoch {len(epochs)}", fields | asdict(epochs[-1]))


def _take_over(path: Path, record: Record | None, architecture: Record) -> bool:
    """Whether the run has already trained this network. If not, the way is clear to do so."""
    _check_own(path, record)
    is_trained = bool(record and record["architecture"] == architecture and path.exists())
    (path.with_name(files.CHECKPOINT) if is_trained else path).unlink(missing_ok=True)
    return is_trained


def _check_own(path: Path, record: Record | None) -> None:
    if path.exists() and not (record and record["sha256"] == _digest(path)):
        problem = "has changed since the run wrote it" if record else "is not from this run"
        raise S4Error(f"{path} {problem}: move it away, and the run writes its own")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
