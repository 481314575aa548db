"""Keeps a front end's features of a data set: in memory up to a limit, and on disk beyond it."""

from __future__ import annotations

import copy
import math
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from s4ext.data.source import Batch, ImageSource, to_device
from s4ext.errors import S4Warning
from s4ext.ops.pytorch import leading
from s4ext.ranks import local_ranks
from s4ext.steps.front_end import FrontEnd
from s4ext.supernet.network import Network

_NONE = -1
_GIB = 1 << 30
_AHEAD_BATCH = 32


class FeatureStore:
    """Rows are filled as images first come, so the first to come are those in memory."""

    def __init__(
        self,
        source: ImageSource,
        front_end: FrontEnd,
        dtype: torch.dtype,
        device: torch.device,
        limit_bytes: int,
    ) -> None:
        # `keeping_features` knows a source by its address, which must not pass to another.
        self._source = source
        # A copy, since loading a state may point a network's own at other weights.
        self.front_end = copy.copy(front_end)
        self.shape = shape = front_end.shape
        self.lock = threading.Lock()
        self._row_bytes = math.prod(shape) * dtype.itemsize
        capacity = min(len(source), limit_bytes // self._row_bytes)
        self._labels = torch.empty(len(source), dtype=torch.int64, device=device)
        try:
            self._memory = torch.empty((capacity, *shape), dtype=dtype, device=device)
        except torch.OutOfMemoryError:
            self._memory = torch.empty((0, *shape), dtype=dtype, device=device)
        self._rows = np.full(len(source), _NONE)
        self._filled, self._most = 0, len(source)
        self._file: IO[bytes] | None = None

    @property
    def has_room(self) -> bool:
        return self._filled < self._most

    def missing(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """With any that are out of range, for the source to refuse."""
        outside = (positions < 0) | (positions >= len(self._rows))
        return np.unique(positions[outside | (self._rows.take(positions, mode="clip") == _NONE)])

    def add(self, positions: NDArray[np.int64], features: Tensor, labels: Tensor) -> None:
        start, end = self._filled, self._filled + len(positions)
        room = self._memory[start:end]
        room.copy_(features[: len(room)])
        if len(room) < len(features):
            file = self._file_at(start + len(room))
            file.write(features[len(room) :].cpu().view(torch.uint8).numpy().data)
        self._labels[start:end] = labels
        self._rows[positions], self._filled = np.arange(start, end), end

    def read(self, positions: NDArray[np.int64]) -> Batch:
        rows, device = self._rows[positions], self._memory.device
        indices = to_device(torch.from_numpy(rows), device)
        on_disk = rows >= len(self._memory)
        if not on_disk.any():
            return self._memory.index_select(0, indices), self._labels[indices]
        features = torch.empty((len(rows), *self.shape), dtype=self._memory.dtype, device="cpu")
        buffers = features.flatten(1).view(torch.uint8).numpy()
        for place in np.flatnonzero(on_disk):
            self._file_at(rows[place]).readinto(buffers[place])  # type: ignore[attr-defined]
        features = to_device(features, device)
        for place in np.flatnonzero(~on_disk):
            features[place] = self._memory[rows[place]]
        return features, self._labels[indices]

    def drop_excess(self) -> None:
        """Rows that the disk has no room to keep are only borrowed for one batch."""
        if self._filled > self._most:
            self._rows[self._rows >= self._most] = _NONE
            self._filled = self._most

    def _limit_to_disk(self) -> None:
        folder = tempfile.gettempdir()
        free = shutil.disk_usage(folder).free
        allowed = free // 2 // local_ranks()
        self._most = len(self._memory) + allowed // self._row_bytes
        if self._most < len(self._rows):
            warnings.warn(
                f"the features of {len(self._rows):,} images take "
                f"{len(self._rows) * self._row_bytes / _GIB:.1f} GiB, and may fill only "
                f"{allowed / _GIB:.1f} of the {free / _GIB:.1f} GiB free in {folder}, so some "
                "are computed again each time: set TMPDIR to a larger disk",
                S4Warning,
                stacklevel=2,
            )

    def _file_at(self, row: int) -> IO[bytes]:
        if self._file is None:
            self._limit_to_disk()
            # It has no name, so it is gone even if the process is killed.
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._file.seek((row - len(self._memory)) * self._row_bytes)
        return self._file


Stores = dict[Hashable, FeatureStore]
_KEPT: ContextVar[Stores | None] = ContextVar("kept_features", default=None)


@contextmanager
def keeping_features() -> Iterator[None]:
    """Inside, all scorers and trainings on one source share its features. It must not change."""
    token = _KEPT.set({})
    try:
        yield
    finally:
        _KEPT.reset(token)


def is_keeping_features() -> bool:
    return _KEPT.get() is not None


class FeatureSource(ImageSource):
    """Reads a network's features in place of the images, and computes each image's only once.

    `ahead` computes them all now. Those batches are always the same, so they can be whole ones.
    `native` lets the front end use the kernels.
    """

    def __init__(
        self,
        network: Network,
        source: ImageSource,
        dtype: torch.dtype,
        limit_bytes: int,
        ahead: bool = False,
        native: bool = False,
    ) -> None:
        assert network.front_end
        self._ahead, self._native = ahead, native
        self._network, self._source, self._dtype = network, source, dtype
        self._device = next(network.parameters()).device
        self._shape = shape = network.front_end.shape
        self._key = self._key_for(dtype, native)
        kept = _KEPT.get()
        stores = {} if kept is None else kept
        if self._key in stores and any(map(int.__lt__, stores[self._key].shape, shape)):
            del stores[self._key]
        if self._key not in stores:
            with torch.inference_mode(False):
                stores[self._key] = FeatureStore(
                    source, network.front_end, dtype, self._device, limit_bytes
                )
        self._store = stores[self._key]
        if ahead:
            self._fill()

    @torch.no_grad()
    def _fill(self) -> None:
        store = self._store
        with store.lock, torch.autocast(self._device.type, enabled=False):
            for start in range(0, len(self), _AHEAD_BATCH):
                if store.has_room:
                    self._add(
                        np.arange(start, min(start + _AHEAD_BATCH, len(self))), store.front_end
                    )
            store.drop_excess()

    def _key_for(self, dtype: torch.dtype, native: bool) -> Hashable:
        network = self._network
        assert network.front_end
        device = next(network.parameters()).device
        inputs = id(self._source), network.preprocessing, dtype, device
        return network.front_end.identity, inputs, self._ahead, native

    def is_current(self, dtype: torch.dtype, native: bool) -> bool:
        """Whether the network would still compute these features."""
        return self._key == self._key_for(dtype, native)

    def __len__(self) -> int:
        return len(self._source)

    def read(self, indices: slice | Tensor) -> Batch:
        if isinstance(indices, slice):
            positions = np.arange(*indices.indices(len(self)))
        else:
            positions = indices.cpu().numpy()
        with self._store.lock:
            front_end = self._store.front_end
            self._add(positions, front_end.natively if self._native else front_end.in_groups)
            features, labels = self._store.read(positions)
            self._store.drop_excess()
        return leading(features, len(features), *self._shape), labels

    def _add(self, positions: NDArray[np.int64], compute: Callable[[Tensor], Tensor]) -> None:
        if len(missing := self._store.missing(positions)):
            images, labels = self._source.read(torch.from_numpy(missing))
            x = self._network.to_input(to_device(images, self._device), self._dtype)
            self._store.add(missing, compute(x), labels)

    def resident(self, device: torch.device | str, limit_bytes: float) -> ImageSource:
        return self
