"""Labelled images that can be read by position, whatever form the caller holds them in."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    default_collate,
)

from s4ext.data.shard import IMAGE_KEYS, LABEL_KEYS
from s4ext.errors import S4Error

Batch = tuple[Tensor, Tensor]
"""Images of shape [images, channels, height, width], uint8 or float, and their int64 labels."""


class ImageSource(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: slice | Tensor) -> Batch:
        """The images at these positions. The tensors may be views: do not write to them."""

    def resident(self, device: torch.device | str, limit_bytes: float) -> ImageSource:
        """A source that reads onto `device`. Data in memory moves there whole if it fits."""
        return _Streamed(self, torch.device(device))


class TensorSource(ImageSource):
    """Images in a mapped file, or in memory on any device. It also serves as a `Dataset`."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels.to(images.device)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        return self.images[index], self.labels[index]

    def __repr__(self) -> str:
        return f"<{len(self):,} labelled images of shape {list(self.images.shape[1:])}>"

    def read(self, indices: slice | Tensor) -> Batch:
        if isinstance(indices, slice):
            return self.images[indices], self.labels[indices]
        _check_positions(indices, len(self))
        indices = to_device(indices, self.images.device)
        return self.images.index_select(0, indices), self.labels.index_select(0, indices)

    def resident(self, device: torch.device | str, limit_bytes: float) -> ImageSource:
        if self.images.device == torch.empty(0, device=device).device:
            return self
        if self.images.nbytes + self.labels.nbytes <= limit_bytes:
            # Memory that was free may be gone by now, or not in one piece.
            with suppress(torch.OutOfMemoryError):
                return TensorSource(self.images.to(device), self.labels)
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


class _DatasetSource(ImageSource):
    """Reads a dataset's samples when they are asked for, in worker processes if it has any."""

    def __init__(
        self,
        dataset: Any,
        positions: Tensor,
        collate: Callable[[Any], Any],
        num_classes: int | None,
        **workers: Any,
    ) -> None:
        _check_not_empty(len(positions))
        self._positions, self._num_classes = positions, num_classes
        # The loader reads this list anew for each request, so that its workers start only once.
        self._request: list[list[int]] = []
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._request,
            collate_fn=collate,
            persistent_workers=bool(workers.get("num_workers")),
            generator=torch.Generator().manual_seed(0),
            **workers,
        )

    def __len__(self) -> int:
        return len(self._positions)

    def read(self, indices: slice | Tensor) -> Batch:
        if isinstance(indices, Tensor):
            indices = indices.cpu()
            _check_positions(indices, len(self))
        positions = self._positions[indices]
        if not len(positions):
            images, labels = self.read(slice(1))
            return images[:0], labels[:0]
        self._request[:] = [
            part.tolist() for part in positions.chunk(self._loader.num_workers or 1)
        ]
        return _joined([_checked(batch, self._num_classes) for batch in self._loader])


def as_source(
    data: Any,
    *,
    num_classes: int | None = None,
    channels: int | None = None,
    image_size: int | None = None,
) -> ImageSource:
    """Wrap `(images, labels)`, a `Dataset`, a `DataLoader` or a split of `load_data`.

    Labels are checked against `num_classes`: at once if they are in memory, and else as they are
    read. `channels` and `image_size` say what PIL images become; tensors stay as they are.
    An iterable dataset has no positions, so it is read once and kept.
    """
    if isinstance(data, ImageSource):
        if isinstance(data, TensorSource) and num_classes is not None:
            check_labels(data.labels, num_classes)
        return data
    collate = partial(_collate, channels=channels, image_size=image_size)
    if isinstance(data, DataLoader):
        return _from_loader(data, collate, num_classes)
    if isinstance(data, IterableDataset):
        return _read_once((collate([sample]) for sample in data), num_classes)
    if isinstance(data, tuple | list) and data and isinstance(data[0], Tensor | np.ndarray):
        return TensorSource(*_checked(data, num_classes))
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if indexable and not isinstance(data, str | bytes | dict | Tensor | np.ndarray):
        return _DatasetSource(data, torch.arange(len(data)), collate, num_classes)
    raise S4Error(
        "data must be (images, labels), a Dataset, a DataLoader, or .train, .val or .test of "
        f"load_data(path), not {type(data).__name__}"
    )


def image_and_label(sample: Any) -> Sequence[Any]:
    """From a pair, or from a dict as Hugging Face's datasets give."""
    if not isinstance(sample, Mapping):
        return _pair(sample, "each sample must be (image, label)")
    found = [[sample[key] for key in keys if key in sample] for keys in (IMAGE_KEYS, LABEL_KEYS)]
    if not all(found):
        raise S4Error(f"each sample needs the keys image and label, and has {list(sample)}")
    return found[0][0], found[1][0]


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


def _from_loader(
    loader: DataLoader[Any], collate: Callable[[Any], Any], num_classes: int | None
) -> ImageSource:
    """The images that the loader's sampler picks, none dropped, with any shuffle undone."""
    with torch.random.fork_rng(devices=[]):
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            return _read_once(loader, num_classes)
        sampler: Any = getattr(loader.batch_sampler, "sampler", None)
        if sampler is None or loader.batch_size is None:
            positions = [int(i) for batch in loader.batch_sampler for i in batch]
        else:
            positions = [int(i) for i in sampler]
    if isinstance(sampler, RandomSampler | SubsetRandomSampler):
        positions.sort()
    return _DatasetSource(
        loader.dataset,
        torch.tensor(positions, dtype=torch.int64),
        collate if loader.collate_fn is default_collate else loader.collate_fn,
        num_classes,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _read_once(batches: Iterable[Any], num_classes: int | None) -> TensorSource:
    checked = [_checked(batch, num_classes) for batch in batches]
    _check_not_empty(len(checked))
    return TensorSource(*_joined(checked))


def _collate(samples: Sequence[Any], channels: int | None, image_size: int | None) -> Batch:
    images, labels = [], []
    for sample in samples:
        image, label = image_and_label(sample)
        if hasattr(image, "getbands"):
            from s4ext.data.pixels import to_pixels

            image = to_pixels(image, channels, image_size)
        images.append(as_tensor(image, "an image")[None])
        labels.append(as_tensor(label, "a label")[None])
    return _joined(list(zip(images, labels, strict=True)))


def _joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    images, labels = zip(*batches, strict=True)
    kinds = dict.fromkeys(f"{part.dtype} {list(part.shape[1:])}" for part in images)
    if len(kinds) > 1:
        raise S4Error(f"images must share one type and shape, not {' and '.join(list(kinds)[:2])}")
    return torch.cat(images), torch.cat(labels)


def _checked(batch: Any, num_classes: int | None) -> Batch:
    images, labels = _pair(batch, "a batch must be (images, labels)")
    images, labels = as_tensor(images, "images"), as_tensor(labels, "labels")
    if images.dim() != 4:
        raise S4Error(
            f"images must have the shape [images, channels, height, width], not {[*images.shape]}"
        )
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise S4Error(f"images must be uint8, or floats once normalised, not {images.dtype}")
    if labels.dim() != 1:
        raise S4Error(f"labels must be one number an image, not of shape {list(labels.shape)}")
    if len(images) != len(labels):
        raise S4Error(f"there are {len(images)} images but {len(labels)} labels")
    _check_not_empty(len(labels))
    if labels.is_floating_point() or labels.is_complex():
        raise S4Error(f"labels must be integers, not {labels.dtype} such as {labels[0].item()}")
    labels = labels.long()
    if num_classes is not None:
        check_labels(labels, num_classes)
    return images, labels


def _pair(value: Any, rule: str) -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        raise S4Error(f"{rule}, not {type(value).__name__}")
    if len(value) != 2:
        raise S4Error(f"{rule}, not {len(value)} values")
    return value


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        with warnings.catch_warnings():
            # Nothing here writes to it, and a copy of a mapped file might not fit in memory.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            array = np.asarray(value)
            return torch.from_numpy(np.asarray(array, array.dtype.newbyteorder("="), "C"))
    except (TypeError, ValueError):
        raise S4Error(f"{name} must be numeric, not {value!r:.60}") from None


def _check_not_empty(count: int) -> None:
    if not count:
        raise S4Error("the data holds 0 images")


def _check_positions(indices: Tensor, count: int) -> None:
    if indices.dim() != 1 or indices.dtype != torch.int64:
        raise S4Error(f"indices must be 1-D int64, not {indices.dtype} {list(indices.shape)}")
    # Looking at indices on a GPU would wait for it, so there the caller answers for them.
    if indices.is_cpu and len(outside := indices[(indices < 0) | (indices >= count)]):
        raise S4Error(f"index {outside[0].item()} is out of range for {count} images")
