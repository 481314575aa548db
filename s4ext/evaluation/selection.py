"""The images of one call, in batches on the device."""

from __future__ import annotations

from collections.abc import Iterator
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
    source: ImageSource
    positions: Tensor | None = None
    features: ImageSource | None = None
    """A front end's features of the same images, which are then read instead."""

    @classmethod
    def of(
        cls, source: ImageSource, indices: ArrayLike | None, features: ImageSource | None = None
    ) -> Selection:
        return cls(source, None if indices is None else _positions(indices), features)

    @property
    def count(self) -> int:
        return len(self.source if self.positions is None else self.positions)

    def image_elements(self) -> int:
        return self.source.read(self._at(slice(0, 1)))[0].numel()

    def batches(self, size: int, device: torch.device) -> Iterator[tuple[slice, Tensor, Tensor]]:
        source = self.source if self.features is None else self.features
        for start in range(0, self.count, size):
            span = slice(start, min(start + size, self.count))
            images, labels = source.read(self._at(span))
            yield span, to_device(images, device), to_device(labels, device)

    def _at(self, span: slice) -> slice | Tensor:
        return span if self.positions is None else self.positions[span]
