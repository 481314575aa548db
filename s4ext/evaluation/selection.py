"""The images of one call, in batches on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from s4ext.data.source import ImageSource, to_device
from s4ext.errors import S4Error


def _positions(indices: ArrayLike) -> Tensor:
    try:
        chosen = np.asarray(indices.detach().cpu() if isinstance(indices, Tensor) else indices)
    except (TypeError, ValueError):
        raise S4Error(f"indices must be a list of whole numbers, not {indices!r:.60}") from None
    if chosen.ndim != 1 or (chosen.dtype.kind not in "iu" and len(chosen)):
        raise S4Error(
            f"indices must be a list of whole numbers, not {chosen.dtype} of {list(chosen.shape)}"
        )
    return torch.from_numpy(chosen.astype(np.int64))


@dataclass(frozen=True)
class Selection:
    count: int
    read: Callable[[slice], tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, source: ImageSource, indices: ArrayLike | None) -> Selection:
        if indices is None:
            return cls(len(source), source.read)
        chosen = _positions(indices)
        return cls(len(chosen), lambda span: source.read(chosen[span]))

    @classmethod
    def of_images(cls, images: Tensor) -> Selection:
        labels = images.new_zeros(len(images), dtype=torch.int64)
        return cls(len(images), lambda span: (images[span], labels[span]))

    def image_elements(self) -> int:
        return self.read(slice(0, 1))[0].numel()

    def batches(self, size: int, device: torch.device) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for start in range(0, self.count, size):
            span = slice(start, min(start + size, self.count))
            images, labels = self.read(span)
            yield span, to_device(images, device), to_device(labels, device)
