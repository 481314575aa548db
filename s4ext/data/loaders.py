"""A caller's `Dataset` or `DataLoader`, read by position."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from s4ext.data.reader import Reader
from s4ext.data.sampler import Sampling
from s4ext.data.samples import Batch, check_not_empty, joined
from s4ext.data.source import ImageSource, TensorSource, check_positions
from s4ext.seeding import seeded


class DatasetSource(ImageSource):
    """Reads a dataset's samples when they are asked for, in worker processes if it has any.

    With `takes_lists`, the dataset is indexed by a whole batch's positions.
    """

    def __init__(
        self,
        dataset: Any,
        positions: Tensor,
        collate_fn: Callable[[Any], Any],
        reader: Reader,
        takes_lists: bool = False,
        **workers: Any,
    ) -> None:
        check_not_empty(len(positions))
        self._positions, self._reader, self.class_names = positions, reader, reader.class_names
        self.sampling: Sampling | None = None
        # The loader reads this list anew for each request, so that its workers start only once.
        self._request: list[list[int]] = []
        asking: dict[str, Any] = {"batch_sampler": self._request}
        self._loader = DataLoader(
            dataset,
            collate_fn=collate_fn,
            persistent_workers=bool(workers.get("num_workers")),
            generator=torch.Generator().manual_seed(0),
            **({"sampler": self._request, "batch_size": None} if takes_lists else asking),
            **workers,
        )

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def epoch_size(self) -> int:
        return self.sampling.size if self.sampling else len(self)

    def epoch_order(self, seed: int) -> Tensor:
        return self.sampling.draw(seed) if self.sampling else super().epoch_order(seed)

    def read(self, indices: slice | Tensor) -> Batch:
        if isinstance(indices, Tensor):
            indices = indices.cpu()
            check_positions(indices, len(self))
        positions = self._positions[indices]
        if not len(positions):
            images, labels = self.read(slice(1))
            return images[:0], labels[:0]
        self._request[:] = [
            part.tolist() for part in positions.chunk(self._loader.num_workers or 1)
        ]
        return joined([self._reader(batch) for batch in self._loader])


def from_loader(
    loader: DataLoader[Any], collate_fn: Callable[[Any], Any], reader: Reader, training: bool
) -> ImageSource:
    takes_lists = loader.batch_sampler is None
    if isinstance(loader.dataset, IterableDataset) or (
        takes_lists and not isinstance(loader.sampler, BatchSampler)
    ):
        with seeded(0):
            whole = read_once(loader, reader)
        whole.batch_size = loader.batch_size
        return whole
    sampling = Sampling(loader)
    check_not_empty(sampling.size)
    redraws = training and sampling.varies()
    source = DatasetSource(
        loader.dataset,
        torch.arange(len(loader.dataset)) if redraws else sampling.images(),  # type: ignore[arg-type]
        collate_fn if loader.collate_fn is default_collate else loader.collate_fn,
        reader,
        takes_lists,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    source.batch_size, source.sampling = sampling.batch_size, sampling if redraws else None
    return source


def read_once(batches: Iterable[Any], reader: Reader) -> TensorSource:
    checked = [reader(batch) for batch in batches]
    check_not_empty(len(checked))
    return TensorSource(*joined(checked), reader.class_names)
