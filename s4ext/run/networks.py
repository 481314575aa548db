"""Trains a run's networks, or loads those that its folder already holds."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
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
from s4ext.training import Epoch, train
from s4ext.training.seeding import derive_seed, seeded

_WEIGHTS, _TRAINING = range(2)
FINAL_MODEL = 0  # Supernets are numbered from 1.


class Builder:
    """Makes networks as they are before training."""

    def __init__(self, setup: Setup, data: Data) -> None:
        self._family, self._pretrained, self._data = setup.space.family, setup.pretrained, data

    def supernet(self, space: SearchSpace) -> Supernet:
        if self._pretrained:
            return self._pretrained.supernet(space, self._data.class_names, images=self._data.train)
        return Supernet(space, self._preprocessing, self._data.class_names)

    def model(self, subnet: Subnet) -> Model:
        return Model(self._family, subnet, self._preprocessing, self._data.class_names)

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        statistics = self._family.preprocessing() or channel_statistics(self._data.train.images)
        return Preprocessing(self._family.image_size, *statistics)


def train_new(
    build: Callable[[], Supernet | Model],
    images: Any,
    settings: dict[str, Any],
    seed: int,
    number: int,
    device: torch.device,
    on_step: Callable[[int, int], object],
) -> tuple[Supernet | Model, list[Epoch]]:
    """Each `number` has weights and an order of training of its own."""
    with seeded(derive_seed(seed, number, _WEIGHTS)):
        network = build().to(device)
    try:
        seed = derive_seed(seed, number, _TRAINING)
        return network, train(network, images, seed=seed, on_step=on_step, **settings)
    except torch.OutOfMemoryError:
        raise S4Error(
            f"{device} ran out of memory in training: free it and repeat the command, or lower "
            f"batch_size from {settings['batch_size']} and pass another --out"
        ) from None


class Networks:
    """Every network is read back from its file, so a fresh run and a resumed one score the same.

    `records` holds the journal's record of each network asked for so far, by its file.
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
        self._builder = Builder(setup, data)
        self._numbers: dict[SearchSpace, int] = {}
        self.records: dict[str, Record] = {}

    def supernet(self, space: SearchSpace) -> tuple[Supernet, Record]:
        """Each space is trained once, however often the run comes to it."""
        number = self._numbers.setdefault(space, len(self._numbers) + 1)
        build = partial(self._builder.supernet, space)
        key, task = files.SUPERNET.format(number=number), f"Train supernet {number}"
        if key in self.records:
            self._progress.reused(task)
        elif not self._reuse(key, space.to_dict(), task):
            self._train(build, asdict(self._setup.config.train), number, key, space.to_dict(), task)
        return Supernet.load((self._folder / key).parent).to(self._setup.device), self.records[key]

    def final_model(self, subnet: Subnet, supernet: Supernet) -> tuple[Model, Record]:
        retrain = self._setup.config.retrain

        def build() -> Model:
            return supernet.extract(subnet) if retrain.finetune else self._builder.model(subnet)

        task = "Fine-tune the winner" if retrain.finetune else "Retrain the winner"
        if not self._reuse(files.MODEL, subnet.to_dict(), task):
            self._train(build, retrain.settings(), FINAL_MODEL, files.MODEL, subnet.to_dict(), task)
        return Model.load(self._folder).to(self._setup.device), self.records[files.MODEL]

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
        self.records[key] = record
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
        started, on_step = time.perf_counter(), partial(self._progress.advance, task)
        on_step()
        seed, device = self._setup.config.seed, self._setup.device
        network, epochs = train_new(
            build, self._data.train, settings, seed, number, device, on_step
        )
        path = self._folder / key
        network.save(path.parent)
        record = {
            "architecture": architecture,
            "sha256": _digest(path),
            "seconds": time.perf_counter() - started,
            "epochs": [asdict(epoch) for epoch in epochs],
        }
        self.records[key] = self._journal.append("training", key, record)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
