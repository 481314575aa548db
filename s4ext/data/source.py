"""Labelled images that can be read by position, whatever form the caller holds them in."""

from __future__ import annotations

import copy
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, default_collate

from s4ext.data.sampler import Sampling
from s4ext.data.samples import (
    PREPARED_KEY,
    Batch,
    as_tensor,
    check_not_empty,
    checked_batch,
    collate,
    declared_names,
    joined,
)
from s4ext.data.scale import ScaleCheck
from s4ext.data.shard import IMAGE_KEYS, positions_among
from s4ext.data.target import Target
from s4ext.errors import S4Error
from s4ext.preprocessing import Levels, Preprocessing
from s4ext.seeding import seeded
from s4ext.seen import Identities, Seen

__all__ = [
    "Batch",
    "ImageSource",
    "TensorSource",
    "as_source",
    "as_tensor",
    "check_labels",
    "to_device",
]


class ImageSource(ABC):
    class_names: tuple[str, ...] | None = None
    """What the labels count along, if that is known."""
    batch_size: int | None = None
    """That of the `DataLoader` that the images come from."""
    seen: Seen | None = None
    """What a network has seen once it has trained on these images, if they can be told apart."""
    drawn: Identities | None = None
    """Of a split that was taken from the training images: those with no copy left there."""
    levels: Levels | None = None
    """The black and white of the files, if they had more than 8 bits."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: slice | Tensor) -> Batch:
        """The images at these positions. The tensors may be views: do not write to them."""

    @property
    def epoch_size(self) -> int:
        return len(self)

    def epoch_order(self, seed: int) -> Tensor:
        """The `epoch_size` positions that an epoch trains on."""
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))

    @property
    def is_drawn_unlike_format_1(self) -> bool:
        return False

    def fitted_to(self, preprocessing: Preprocessing) -> ImageSource:
        """The same images as a network needs them, if they were resized in another way."""
        return self

    def resident(self, device: torch.device | str, limit_bytes: float) -> ImageSource:
        """A source that reads onto `device`. Data in memory moves there whole if it fits."""
        return _Streamed(self, torch.device(device))


class TensorSource(ImageSource):
    """Images in a mapped file, or in memory on any device. It also serves as a `Dataset`."""

    def __init__(
        self, images: Tensor, labels: Tensor, class_names: Sequence[str] | None = None
    ) -> None:
        self.images, self.labels = images, labels.to(images.device)
        self.class_names = None if class_names is None else tuple(class_names)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        return self.images[index], self.labels[index]

    def __repr__(self) -> str:
        return f"<{len(self):,} labelled images of shape {list(self.images.shape[1:])}>"

    def read(self, indices: slice | Tensor) -> Batch:
        if isinstance(indices, slice):
            return self.images[indices], self.labels[indices]
        check_positions(indices, len(self))
        indices = to_device(indices, self.images.device)
        return self.images.index_select(0, indices), self.labels.index_select(0, indices)

    def resident(self, device: torch.device | str, limit_bytes: float) -> ImageSource:
        if self.images.device == torch.empty(0, device=device).device:
            return self
        if self.images.nbytes + self.labels.nbytes <= limit_bytes:
            # Memory that was free may be gone by now, or not in one piece.
            with suppress(torch.OutOfMemoryError):
                moved = copy.copy(self)
                moved.images, moved.labels = self.images.to(device), self.labels.to(device)
                return moved
        return super().resident(device, limit_bytes)


@dataclass(frozen=True)
class _Streamed(ImageSource):
    source: ImageSource
    device: torch.device

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: slice | Tensor) -> Batch:
        images, labels = self.source.read(indices if isinstance(indices, slice) else indices.cpu())
        return to_device(images, self.device), to_device(labels, self.device)

    def resident(self, device: torch.device | str, limit_bytes: float) -> ImageSource:
        return self.source.resident(device, limit_bytes)


class _Reader:
    """Checks a caller's batches, and counts their labels along a network's classes."""

    def __init__(
        self,
        own: tuple[str, ...] | None,
        num_classes: int | None,
        class_names: Sequence[str] | None,
        labelled: bool,
        check_scale: ScaleCheck,
    ) -> None:
        self._own, self._labelled, self._check_scale = own or (), labelled, check_scale
        self._num_classes = len(class_names) if class_names else num_classes
        self.class_names = (tuple(class_names) if class_names else own) if labelled else None
        positions: Sequence[int | None] = range(len(self._own))
        if own and labelled and class_names:
            positions = positions_among(own, class_names)
        elif own and labelled and num_classes and _are_some_positions(own, num_classes):
            positions, self.class_names = [int(name) for name in own], None
        self.renumbers = list(positions) != list(range(len(positions)))
        self._lookup = torch.tensor([-1 if each is None else each for each in positions])

    def __call__(self, batch: Any) -> Batch:
        images, labels = checked_batch(batch, self._labelled)
        self._check_scale(images)
        return images, self.labels(labels) if self._labelled else labels

    def labels(self, labels: Tensor) -> Tensor:
        if not self.renumbers:
            if self._num_classes is not None:
                check_labels(labels, self._num_classes)
            return labels
        check_labels(labels, len(self._own))
        renumbered = self._lookup.to(labels.device)[labels]
        if len(unknown := labels[renumbered < 0]):
            raise S4Error(
                f"the data has images of class {self._own[int(unknown[0])]!r}, and the network's "
                f"classes are {reprlib.repr(list(self.class_names or ()))}: name the class alike "
                "in both, or make the network with the data's class_names"
            )
        return renumbered


def _are_some_positions(names: Sequence[str], count: int) -> bool:
    """As when a split of bare numbers lacks some of a network's classes."""
    return len(names) < count and all(name.isdecimal() and int(name) < count for name in names)


class _DatasetSource(ImageSource):
    """Reads a dataset's samples when they are asked for, in worker processes if it has any.

    With `takes_lists`, the dataset is indexed by a whole batch's positions.
    """

    def __init__(
        self,
        dataset: Any,
        positions: Tensor,
        collate_fn: Callable[[Any], Any],
        reader: _Reader,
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


def as_source(
    data: Any,
    *,
    num_classes: int | None = None,
    channels: int | None = None,
    image_size: int | None = None,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    seen: Seen | None = None,
    labelled: bool = True,
    training: bool = False,
) -> ImageSource:
    """Wrap `(images, labels)`, a dict batch, a `Dataset`, a `DataLoader` or a split of `load_data`.

    Args:
        num_classes: labels are checked against it: at once if they are in memory, and else as
            they are read.
        channels, image_size: what PIL images become. Tensors stay as they are.
        preprocessing: a network's, in place of those two. A split of `load_data` that has
            another geometry is decoded again.
        class_names: a network's. If the data names its classes too, its labels are renumbered.
        seen: a supernet's. A held-out split with images that it trained on is refused.
        labelled: False also takes images alone, and leaves any labels unread.
        training: epochs follow a loader's sampler, if that picks other images at each pass.

    An iterable dataset has no positions, so it is read once and kept.
    """
    if labelled and isinstance(data, ImageSource) and data.class_names == ():
        raise S4Error("these images were loaded without labels, and this needs them")
    if labelled and not training:
        _check_unseen(data, seen, preprocessing)
    target = Target(channels, image_size)
    if preprocessing:
        target = Target.of(preprocessing)
        # A network that trains takes on the levels of its images.
        data = _fitted(data, replace(preprocessing, levels=None) if training else preprocessing)
    if isinstance(data, ImageSource) and not isinstance(data, TensorSource):
        return data
    dataset = data.dataset if isinstance(data, DataLoader) else data
    own = declared_names(dataset) if labelled else None
    reader = _Reader(own, num_classes, class_names, labelled, ScaleCheck(preprocessing))
    collate_fn = partial(collate, target=target, labelled=labelled)
    if isinstance(data, TensorSource):
        return _from_tensors(data, reader, labelled, training)
    if isinstance(data, DataLoader):
        return _from_loader(data, collate_fn, reader, training)
    if isinstance(data, IterableDataset):
        return _read_once((collate_fn([sample]) for sample in data), reader)
    if _is_batch(data, labelled):
        return TensorSource(*reader(data), reader.class_names)
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if indexable and not isinstance(data, str | bytes | Mapping | Tensor | np.ndarray):
        return _DatasetSource(data, torch.arange(len(data)), collate_fn, reader)
    raise S4Error(
        f"data must be {'' if labelled else 'images, '}(images, labels), a Dataset, a DataLoader, "
        f"or .train, .val or .test of load_data(path), not {type(data).__name__}"
    )


def check_labels(labels: Tensor, num_classes: int) -> None:
    """Raise `S4Error` unless every label is a class. Labels on a GPU cost a synchronisation."""
    outside = labels[(labels < 0) | (labels >= num_classes)]
    if len(outside):
        raise S4Error(
            f"label {outside[0].item()} is out of range: "
            f"there are {num_classes} classes, numbered 0 to {num_classes - 1}"
        )


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but a copy to a GPU does not wait for the work queued there."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _check_unseen(data: Any, seen: Seen | None, preprocessing: Preprocessing | None) -> None:
    while isinstance(data, Subset | DataLoader):
        data = data.dataset
    if not isinstance(data, ImageSource) or data.drawn is None or data.seen is None:
        return
    if not seen:
        if preprocessing and Target.of(preprocessing).is_format_1 and data.is_drawn_unlike_format_1:
            raise S4Error(
                "a network of format 1 held out other images, and may have trained on these: pass "
                "preprocessing=network.preprocessing, and the seed that it had, to load_data"
            )
        return
    is_trained = np.isin(data.drawn, seen.train)
    # A caller who trained on this very split knows of it.
    is_meant = is_trained.all() and np.isin(seen.held_out, data.seen.held_out).all()
    if is_trained.any() and not is_meant:
        raise S4Error(
            f"the supernet has trained on {is_trained.sum():,} of these {len(data):,} held-out "
            "images, which would flatter its scores: pass seen=supernet.seen to load_data"
        )


def _fitted(data: Any, preprocessing: Preprocessing) -> Any:
    if isinstance(data, ImageSource):
        return data.fitted_to(preprocessing)
    if isinstance(data, Subset | DataLoader):
        inner = _fitted(data.dataset, preprocessing)
        if inner is not data.dataset:
            data = copy.copy(data)
            vars(data)["dataset"] = inner  # A loader refuses the assignment.
    return data


def _is_batch(data: Any, labelled: bool) -> bool:
    arrays = Tensor | np.ndarray
    if isinstance(data, Mapping):
        return any(key in data for key in (PREPARED_KEY, *IMAGE_KEYS))
    if isinstance(data, tuple | list) and data and isinstance(data[0], arrays):
        # Without labels, it may as well be a list of single images.
        is_pair = len(data) == 2 and getattr(data[1], "ndim", 1) < 3
        return labelled or (data[0].ndim == 4 and (is_pair or len(data) == 1))
    return not labelled and isinstance(data, arrays)


def _from_tensors(
    source: TensorSource, reader: _Reader, labelled: bool, training: bool
) -> TensorSource:
    """The same object if its labels stay, since kept features are looked up by it."""
    if not labelled:
        source = copy.copy(source)
        source.labels, source.class_names = torch.zeros_like(source.labels), None
        return source
    # The evaluator checks labels on a GPU itself, without waiting for it.
    if not (reader.renumbers or training or source.labels.is_cpu):
        return source
    if (labels := reader.labels(source.labels)) is not source.labels:
        source = copy.copy(source)
        source.labels, source.class_names = labels, reader.class_names
    return source


def _from_loader(
    loader: DataLoader[Any], collate_fn: Callable[[Any], Any], reader: _Reader, training: bool
) -> ImageSource:
    takes_lists = loader.batch_sampler is None
    if isinstance(loader.dataset, IterableDataset) or (
        takes_lists and not isinstance(loader.sampler, BatchSampler)
    ):
        with seeded(0):
            whole = _read_once(loader, reader)
        whole.batch_size = loader.batch_size
        return whole
    sampling = Sampling(loader)
    check_not_empty(sampling.size)
    redraws = training and sampling.varies()
    source = _DatasetSource(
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


def _read_once(batches: Iterable[Any], reader: _Reader) -> TensorSource:
    checked = [reader(batch) for batch in batches]
    check_not_empty(len(checked))
    return TensorSource(*joined(checked), reader.class_names)


def check_positions(indices: Tensor, count: int) -> None:
    if indices.dim() != 1 or indices.dtype != torch.int64:
        raise S4Error(f"indices must be 1-D int64, not {indices.dtype} {list(indices.shape)}")
    # Looking at indices on a GPU would wait for it, so there the caller answers for them.
    if indices.is_cpu and len(outside := indices[(indices < 0) | (indices >= count)]):
        raise S4Error(f"index {outside[0].item()} is out of range for {count} images")
