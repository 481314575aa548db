"""Swin's shifted windows in PyTorch."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.ops.operands import MASKED, Windows


@dataclass(frozen=True)
class Partition:
    side: int
    size: int
    shift: int

    @classmethod
    def of(cls, x: Tensor, windows: Windows) -> Partition:
        return cls(math.isqrt(x.shape[1]), math.isqrt(windows.bias.shape[1]), windows.shift)

    @property
    def _across(self) -> int:
        return -(-self.side // self.size)

    def cut(self, tokens: Tensor) -> Tensor:
        """[images, tokens, width] to [images * windows, window tokens, width]."""
        maps = tokens.unflatten(1, (self.side, self.side))
        if self.shift:
            maps = maps.roll((-self.shift, -self.shift), (1, 2))
        if padding := -self.side % self.size:
            maps = F.pad(maps, (0, 0, 0, padding, 0, padding))
        return self._tiles(maps)

    def join(self, windows: Tensor) -> Tensor:
        """The inverse of `cut`."""
        across, size, width = self._across, self.size, windows.shape[-1]
        tiles = windows.reshape(-1, across, across, size, size, width).transpose(2, 3)
        maps = tiles.reshape(-1, across * size, across * size, width)[:, : self.side, : self.side]
        if self.shift:
            maps = maps.roll((self.shift, self.shift), (1, 2))
        return maps.flatten(1, 2)

    def bias(self, pairs: Tensor, batch: int) -> Tensor:
        """What is added to the scores of `batch` windows: each head's `pairs`, and the mask."""
        if not self.shift:
            return pairs[None]
        added = pairs[None] + self._apart(pairs.device)[:, None].to(pairs.dtype) * MASKED
        return added.expand(batch // len(added), *added.shape).flatten(0, 1)

    def _tiles(self, maps: Tensor) -> Tensor:
        split = (self._across, self.size)
        return (
            maps.unflatten(2, split).unflatten(1, split).transpose(2, 3).flatten(3, 4).flatten(0, 2)
        )

    def _apart(self, device: torch.device) -> Tensor:
        """[windows, window tokens, window tokens] of bool."""
        padded = self._across * self.size
        is_last = (torch.arange(padded, device=device) >= padded - self.shift).int()
        regions = self._tiles((2 * is_last[:, None] + is_last)[None, :, :, None])
        return regions != regions.mT
