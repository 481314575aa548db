"""Which of its dataset's images a `DataLoader` picks."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from s4ext.seeding import derive_seed, seeded


class Sampling:
    """A loader's sampler, drawn by seed and with no last batch dropped."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        batches: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._in_batches = type(batches) is not BatchSampler
        self._sampler = batches if self._in_batches else batches.sampler
        drawn = self._drawn(0)
        self.batch_size: int = max(map(len, drawn), default=1)
        if not self._in_batches:
            self.batch_size = batches.batch_size
        self._first = _flat(drawn)
        self.size = len(self._first)

    def varies(self) -> bool:
        """Whether one pass picks other images than the next, and not just in another order."""
        if type(self._sampler) in (SequentialSampler, SubsetRandomSampler):
            return False
        if isinstance(self._sampler, WeightedRandomSampler):
            return True
        return not torch.equal(self._first.sort().values, self.draw(1).sort().values)

    def images(self) -> Tensor:
        """The positions to score: those that it can pick, each once, where its type tells."""
        if isinstance(self._sampler, WeightedRandomSampler):
            return self._sampler.weights.cpu().nonzero()[:, 0]
        if isinstance(self._sampler, RandomSampler):
            return torch.arange(len(self._sampler.data_source))
        is_shuffled = isinstance(self._sampler, SubsetRandomSampler) or (
            self.size and not torch.equal(self._first, self.draw(1))
        )
        return self._first.sort().values if is_shuffled else self._first

    def draw(self, seed: int) -> Tensor:
        """One pass, cut or repeated to `size`, so that every epoch has the same steps."""
        positions = _flat(self._drawn(seed))
        return positions[torch.arange(self.size) % max(len(positions), 1)]

    def _drawn(self, seed: int) -> list[list[int]]:
        sampler = self._sampler
        generator, epoch = getattr(sampler, "generator", None), getattr(sampler, "epoch", 0)
        with ExitStack() as restoring:
            if isinstance(generator, torch.Generator):
                restoring.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            if hasattr(sampler, "set_epoch"):
                restoring.callback(sampler.set_epoch, epoch)
                # Samplers add this to a seed of their own.
                sampler.set_epoch(derive_seed(seed) // 4)
            restoring.enter_context(seeded(seed))
            batches = sampler if self._in_batches else [sampler]
            return [[int(position) for position in batch] for batch in batches]


def _flat(batches: list[list[int]]) -> Tensor:
    return torch.tensor([position for batch in batches for position in batch], dtype=torch.int64)
