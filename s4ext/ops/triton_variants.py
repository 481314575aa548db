"""The few forms in which the Triton kernels are compiled, and the choice among them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Two programs of a large tile fit a multiprocessor, so one multiplies while the other finishes.
LARGE_WGMMA = Tile(rows=128, columns=128, depth=64, warps=4, stages=3)
LARGE_MMA = Tile(rows=128, columns=128, depth=32, warps=4, stages=5)
SMALL = Tile(rows=64, columns=64, depth=64, warps=4, stages=4)
# Narrower loads take more addresses, and so more registers.
BY_PAIRS = Tile(rows=64, columns=64, depth=32, warps=4, stages=4)
BY_ELEMENTS = Tile(rows=64, columns=32, depth=32, warps=4, stages=1)
FOLD = Tile(rows=16, columns=8, depth=128, warps=4, stages=1)

_FULL_VECTOR = 8


class Variant(NamedTuple):
    """All that a compiled kernel depends on. `vector` elements divide each size and address."""

    kernel: str
    dtype: torch.dtype
    out_dtype: torch.dtype
    tile: Tile
    vector: int


class Card(NamedTuple):
    has_wgmma: bool
    multiprocessors: int


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(has_wgmma=True, multiprocessors=1)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major == 9, properties.multi_processor_count)


def widest_vector(tensors: Iterable[Tensor], sizes: Iterable[int]) -> int:
    """How many elements one load may take. Two make the least that is copied asynchronously."""
    bits = 0
    for tensor in tensors:
        bits |= tensor.data_ptr() // tensor.itemsize
    for size in sizes:
        bits |= size
    return _FULL_VECTOR if bits % _FULL_VECTOR == 0 else 2 - bits % 2


def tile_count(tile: Tile, rows: int, columns: int) -> int:
    return -(-rows // tile.rows) * -(-columns // tile.columns)


def gemm_variant(
    kernel: str, x: Tensor, columns: int, vector: int, out_dtype: torch.dtype
) -> Variant:
    if vector == 1:
        return Variant(kernel, x.dtype, out_dtype, BY_ELEMENTS, 1)
    # Only a head widens its output, and it is too small to earn variants of its own.
    if vector < _FULL_VECTOR or out_dtype != x.dtype:
        return Variant(kernel, x.dtype, out_dtype, BY_PAIRS, 2)
    card = card_of(x.device)
    tile = LARGE_WGMMA if card.has_wgmma else LARGE_MMA
    if columns <= SMALL.columns or tile_count(tile, x.shape[0], columns) < card.multiprocessors:
        tile = SMALL
    return Variant(kernel, x.dtype, out_dtype, tile, vector)
