"""Shrinks images, and grids of positions, for a subnet that is smaller than its supernet's input.

Resampling is linear along each side. As two matrix multiplications it runs on every back end's
own operators, and its gradient is deterministic on a GPU too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.ops.operands import Layer
from s4ext.ops.operators import Operators
from s4ext.steps.slices import Parameters, Shape, Slice
from s4ext.steps.step import Step, Weights


@lru_cache(maxsize=256)
def _bicubic(source: int, target: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[target, source]: smoothed first, as Pillow resizes images and timm positions."""
    with torch.inference_mode(False):
        eye = torch.eye(source, dtype=torch.float64, device="cpu")[None, None]
        matrix = F.interpolate(eye, (target, source), mode="bicubic", antialias=True)
        return matrix[0, 0].to(device, dtype)


def resampled_positions(positions: Tensor, prefix: int, source: int, target: int) -> Tensor:
    """[prefix + source**2, width] to [prefix + target**2, width]."""
    if source == target:
        return positions
    matrix = _bicubic(source, target, positions.dtype, positions.device)
    rows = matrix @ positions[prefix:].reshape(source, -1)
    return torch.cat([positions[:prefix], (matrix @ rows.view(target, source, -1)).flatten(0, 1)])


@dataclass(frozen=True)
class _Resampling(Slice):
    """Has no parameters: the one that it names gives only the device and the type."""

    def __call__(self, parameter: Parameters) -> Layer:
        like = parameter(self.name)
        return Layer(_bicubic(self.inputs[0], self.outputs[0], like.dtype, like.device), None)


@dataclass(frozen=True)
class Resize(Step):
    """Square images from `source` to `target` pixels a side.

    An extracted model lacks this step, since its preprocessing resizes. So it costs nothing.
    """

    channels: int
    source: int
    target: int

    def shapes(self) -> dict[str, Shape]:
        return {}

    def slices(self) -> Sequence[Slice]:
        return [_Resampling("pos_embed", (self.target,), (self.source,), bias=False)]

    @property
    def macs(self) -> int:
        return 0

    @property
    def output_elements(self) -> int:
        return self.channels * self.target**2

    @property
    def scratch_elements(self) -> int:
        return self.channels * (self.source + self.target) ** 2

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        layer = weights.sliced(self.slices()[0])
        for _ in range(2):
            rows = ops.linear(x.contiguous().flatten(1, 2), layer, self.target)
            x = rows.unflatten(1, (self.channels, -1)).transpose(2, 3)
        return x
