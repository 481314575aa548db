"""Trains a run's networks, or loads those that its folder already holds."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from s4ext.data import Data
from s4ext.data.statistics import channel_statistics
from s4ext.errors import S4Error
from s4ext.run import files
from s4ext.run.clock import Clock
from s4ext.run.journal import Journal, Record
from s4ext.run.preparation import Setup
from s4ext.run.progress import Progress
from s4ext.space import SearchSpace, Subnet
from s4ext.supernet import Model, Preprocessing, Supernet
from s4ext.training import train
from s4ext.training.seeding import derive_seed, seeded

_WEIGHTS, _TRAINING = range(2)
_FINAL_MODEL = 0  # Supernets are numbered from 1.


class Networks:
    """Every network is read back from its file, so a fresh run and a resumed one score the same.

    `records` holds the journal's record of each network asked for so far.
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
        self._setup, self._data, self._folder = setup, data, folder
        self._journal, self._clock, self._progress = journal, clock, progress
        statistics = channel_statistics(data.train.images)
        self._preprocessing = Preprocessing(setup.space.family.image_size, *statistics)
        self.records: list[Record] = []

    def supernet(self, number: int, space: SearchSpace) -> Supernet:
        build = partial(Supernet, space, self._preprocessing, self._data.class_names)
        key, task = files.SUPERNET.format(number=number), f"Train supernet {number}"
        if not self._reuse(key, space.to_dict(), task):
            self._train(build, asdict(self._setup.config.train), number, key, space.to_dict(), task)
        return Supernet.load((self._folder / key).parent).to(self._setup.device)

    def final_model(self, subnet: Subnet, supernet: Supernet) -> Model:
        retrain = self._setup.config.retrain

        def build() -> Model:
            if retrain.finetune:
                return supernet.extract(subnet)
            return Model(supernet.family, subnet, self._preprocessing, self._data.class_names)

        task = "Fine-tune the winner" if retrain.finetune else "Retrain the winner"
        if not self._reuse(files.MODEL, subnet.to_dict(), task):
            self._train(
                build, retrain.settings(), _FINAL_MODEL, files.MODEL, subnet.to_dict(), task
            )
        return Model.load(self._folder).to(self._setup.device)

    def _reuse(self, key: str, architecture: Record, task: str) -> bool:
        """Whether the file is the one that the journal says was trained for this architecture."""
        record, path = self._journal.get(key), self._folder / key
        if not (record and record["architecture"] == architecture and path.exists()):
            return False
        if record["sha256"] != _digest(path):
            raise S4Error(
                f"{path} has changed since the run wrote it: move it away, and it is trained again"
            )
        self._clock.add(record["seconds"])
        self._progress.reused(task)
        self.records.append(record)
        return True

    def _train(
        self,
        build: Callable[[], Supernet | Model],
        settings: dict[str, Any],
        number: int,
        key: str,
        architecture: Record,
        task: str,
    ) -> None:
        started, seed = time.perf_counter(), partial(derive_seed, self._setup.config.seed, number)
        self._progress.advance(task)
        with seeded(seed(_WEIGHTS)):
            network = build().to(self._setup.device)
        on_step = partial(self._progress.advance, task)
        try:
            epochs = train(
                network, self._data.train, seed=seed(_TRAINING), on_step=on_step, **settings
            )
        except torch.OutOfMemoryError:
            raise S4Error(
                f"{self._setup.device} ran out of memory in training: free it and repeat the "
                f"command, or lower batch_size from {settings['batch_size']} and pass another --out"
            ) from None
        path = self._folder / key
        network.save(path.parent)
        record = {
            "architecture": architecture,
            "sha256": _digest(path),
            "seconds": time.perf_counter() - started,
            "epochs": [asdict(epoch) for epoch in epochs],
        }
        self.records.append(self._journal.append("training", key, record))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
