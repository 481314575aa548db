"""The groups of weights that the operators take. Each may be larger than the slice in use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

MAX_OFFSET = 14
OFFSET_ENTRIES = 2 * MAX_OFFSET + 2
MASKED = -100.0
ROW_MULTIPLE = 16
ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "silu")
"""In the order of `Activation` in `csrc/kernels.h`."""


def tensors_among(arguments: Iterable[Any]) -> list[Tensor]:
    """An operator's tensors, with those of its list arguments."""
    items = (each for item in arguments for each in (item if isinstance(item, list) else [item]))
    return [each for each in items if isinstance(each, Tensor)]


def align_rows(weight: Tensor) -> Tensor:
    """The same matrix with its rows a multiple of 16 apart, which GPU loads need to be fast."""
    columns = weight.shape[1]
    padding = -columns % ROW_MULTIPLE
    return (F.pad(weight, (0, padding)) if padding else weight).contiguous()[:, :columns]


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


Layers = Layer | Sequence[Layer]
"""The output layer that a call's siblings share, or one for each of them."""


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


class BatchNorm(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor
    bias: Tensor
    momentum: float
    eps: float


class RelativePositions(NamedTuple):
    """Tables of [rows or columns, OFFSET_ENTRIES, head_dim], as `csrc/kernels.h` defines them."""

    key_tables: Tensor
    value_tables: Tensor
    grid_rows: int


class Windows(NamedTuple):
    """Swin's windows, as `csrc/kernels.h` defines them. The bias is [heads, size^2, size^2]."""

    bias: Tensor
    shift: int


class Stencil(NamedTuple):
    """A square convolution, with the zeros that pad the map before and after on each axis."""

    size: int
    stride: int
    before: int = 0
    after: int = 0

    def output_side(self, side: int) -> int:
        return (self.before + side + self.after - self.size) // self.stride + 1
