"""The groups of weights that the operators take. Each may be larger than the slice in use."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

MAX_OFFSET = 14
OFFSET_ENTRIES = 2 * MAX_OFFSET + 2


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


class RelativePositions(NamedTuple):
    """Tables of [rows or columns, OFFSET_ENTRIES, head_dim], as `csrc/kernels.h` defines them."""

    key_tables: Tensor
    value_tables: Tensor
    grid_rows: int
