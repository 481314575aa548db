"""Images that can be read by position, on any device."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from s4ext.data.samples import Batch
from s4ext.errors import S4Error
from s4ext.preprocessing import Levels, Preprocessing
from s4ext.seen import Identities, Seen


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


def check_positions(indices: Tensor, count: int) -> None:
    if indices.dim() != 1 or indices.dtype != torch.int64:
        raise S4Error(f"indices must be 1-D int64, not {indices.dtype} {list(indices.shape)}")
    # Looking at indices on a GPU would wait for it, so there the caller answers for them.
    if indices.is_cpu and len(outside := indices[(indices < 0) | (indices >= count)]):
        raise S4Error(f"index {outside[0].item()} is out of range for {count} images")
