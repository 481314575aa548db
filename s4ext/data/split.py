"""One split of `load_data`: rows of the decoded images, which know where they came from."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from s4ext.data.origin import Origin
from s4ext.data.pool import Pool, Rows
from s4ext.data.source import Batch, ImageSource, TensorSource, check_positions
from s4ext.data.target import Target
from s4ext.errors import S4Error
from s4ext.geometry import WHOLE
from s4ext.preprocessing import Preprocessing
from s4ext.seen import Identities

_IMAGES_AT_ONCE = 1024


class Split(TensorSource):
    """`read` takes a part at a time. `images` makes one tensor of them all, when first asked."""

    def __init__(
        self,
        pool: Pool,
        rows: Rows,
        labels: Tensor,
        class_names: Sequence[str],
        target: Target,
        origin: Origin | None,
    ) -> None:
        self.labels, self.class_names = labels, tuple(class_names)
        self.levels = pool.findings.levels_used
        self._pool, self._rows, self._target, self._origin = pool, rows, target, origin
        self._images: Tensor | None = None
        self._is_replaced = False
        self._refitted: dict[Target, Split] = {}

    @property
    def images(self) -> Tensor:
        if self._images is None:
            # Outside inference mode, where a tensor counts the writes to it.
            with torch.inference_mode(False):
                self._images = torch.from_numpy(self._pool.writable(self._rows))
        return self._images

    @images.setter
    def images(self, images: Tensor) -> None:
        self._images, self._is_replaced = images, True

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `images`."""
        stored = self._pool.pixels if self._images is None else self._images
        return (len(self), *stored.shape[1:])

    @property
    def identities(self) -> Identities:
        return self._pool.identities[self._rows]

    def __getitem__(self, index: int) -> Batch:
        if self._images is not None:
            return super().__getitem__(index)
        return torch.tensor(self._pool.pixels[self._rows[index]]), self.labels[index]

    def __repr__(self) -> str:
        kind = "labelled" if self.class_names else "unlabelled"
        return f"<{len(self):,} {kind} images of shape {list(self.shape[1:])}>"

    def read(self, indices: slice | Tensor) -> Batch:
        if self._images is not None:
            return super().read(indices)
        if isinstance(indices, Tensor):
            check_positions(indices := indices.cpu(), len(self))
        rows = self._rows[indices if isinstance(indices, slice) else indices.numpy()]
        return torch.from_numpy(self._pool.pixels[rows]), self.labels[indices]

    def take(self, positions: slice | Rows) -> Split:
        """The images at these positions, as they were decoded. It copies no pixels."""
        rows, labels = self._rows[positions], self.labels[positions]
        return Split(self._pool, rows, labels, self.class_names or (), self._target, self._origin)

    def resident(self, device: torch.device | str, limit_bytes: float) -> ImageSource:
        if self._images is not None:
            return super().resident(device, limit_bytes)
        if torch.device(device).type == "cpu":
            return self
        if np.prod(self.shape) + self.labels.nbytes <= limit_bytes:
            # Memory that was free may be gone by now, or not in one piece.
            with suppress(torch.OutOfMemoryError):
                images = torch.empty(self.shape, dtype=torch.uint8, device=device)
                for start in range(0, len(self), _IMAGES_AT_ONCE):
                    part = slice(start, start + _IMAGES_AT_ONCE)
                    images[part].copy_(self.read(part)[0])
                return TensorSource(images, self.labels, self.class_names)
        return ImageSource.resident(self, device, limit_bytes)

    @property
    def is_drawn_unlike_format_1(self) -> bool:
        return self.drawn is not None and bool(self._origin) and not self._target.is_format_1

    def fitted_to(self, preprocessing: Preprocessing) -> Split:
        own, wanted = self._target, replace(Target.of(preprocessing), channels=self.shape[1])
        same_levels = self.levels is None or wanted.levels in (None, self.levels)
        same_size = own.image_size == wanted.image_size or not own.geometry.is_exact
        if self._origin is None or (same_levels and same_size and own.geometry == wanted.geometry):
            return self
        # Format 1 also read transparent and deep files in another way.
        reads_alike = own.is_format_1 == wanted.is_format_1 or not self._origin.path
        if same_levels and reads_alike and self._pool.is_original(self._rows):
            return self
        return self._decoded_for(wanted)

    def whole(self, side: int) -> tuple[Split, Tensor]:
        """The images uncropped, as squares of up to `side`, and each one's width over its height.

        Central squares, and images that the caller has changed, stay as they are.
        """
        if self._target.is_format_1 or self._is_changed():
            return self, torch.ones(len(self))
        originals = self._pool.findings.originals[self._rows]
        widths, heights = originals["width"], originals["height"]
        aspects = torch.from_numpy(widths / heights).float()
        is_enough = self.shape[-1] >= min(side, max(widths.max(), heights.max()))
        if self._pool.is_original(self._rows) or (is_enough and self._target.geometry == WHOLE):
            return self, aspects
        return self._decoded_for(Target(self.shape[1], side, WHOLE, self.levels)), aspects

    def _is_changed(self) -> bool:
        return self._is_replaced or (self._images is not None and self._images._version > 0)

    def _decoded_for(self, target: Target) -> Split:
        """The same object each time, since kept features are looked up by it."""
        assert self._origin
        try:
            if self._is_changed():
                raise S4Error("that would undo the changes to their .images")
            if target in self._refitted and self._refitted[target].labels is self.labels:
                return self._refitted[target]
            pool = self._origin.decoded_again(target)
            rows = _rows_of(self.identities, pool)
        except S4Error as error:
            raise S4Error(
                f"the images of {self._origin} must be decoded again for this network, but "
                f"{error}. Load them with load_data(..., preprocessing=network.preprocessing)"
            ) from None
        other = self._refitted[target] = copy.copy(self)
        Split.__init__(other, pool, rows, self.labels, self.class_names or (), target, self._origin)
        return other


def _rows_of(identities: Identities, pool: Pool) -> Rows:
    distinct, first = np.unique(pool.identities, return_index=True)
    if not np.isin(identities, distinct).all():
        raise S4Error("they have changed since they were loaded")
    return first[np.searchsorted(distinct, identities)]
