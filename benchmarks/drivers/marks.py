"""Which images each subnet of a space gets right, computed once and kept on disk.

A whole space shares so much work that it costs less than one search with no sharing. Any run of a
driver can then be replayed from the table.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from s4ext import Evaluator, Subnet, Supernet
from s4ext.data.source import TensorSource
from s4ext.writing import replacing


class Marks:
    """An `ImageScorer` that looks its answers up, and lists what it was asked."""

    def __init__(self, table: dict[Subnet, NDArray[np.bool_]]) -> None:
        self._table = table
        self.num_images = len(next(iter(table.values())))
        self.requests: list[tuple[Sequence[Subnet], int]] = []
        """The subnets of each call, and on how many images."""

    def fresh(self) -> Marks:
        return Marks(self._table)

    def __call__(self, subnets: Sequence[Subnet]) -> NDArray[np.float64]:
        self.requests.append((subnets, self.num_images))
        return np.array([np.count_nonzero(self._table[s]) for s in subnets]) / self.num_images

    def correct(self, subnets: Sequence[Subnet], indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        self.requests.append((subnets, len(indices)))
        return np.stack([self._table[subnet][indices] for subnet in subnets])


def load_marks(supernet: Supernet, images: TensorSource, dtype: torch.dtype, cache: Path) -> Marks:
    """Computes the parts that `cache` lacks, so an interrupted call loses one part at most."""
    evaluator = Evaluator(supernet, dtype, backend="native")
    folder = cache / f"marks-{_fingerprint(supernet, images, dtype)}"
    folder.mkdir(parents=True, exist_ok=True)
    table: dict[Subnet, NDArray[np.bool_]] = {}
    parts = _by_first_block(supernet.space.all_subnets()).items()
    for name, subnets in track(parts, "Scoring the whole space", console=Console(stderr=True)):
        file = folder / f"{name}.npy"
        if not file.exists():
            with replacing(file) as unfinished:
                np.save(unfinished, np.packbits(evaluator.correct(subnets, images), axis=1))
        rows = np.unpackbits(np.load(file), axis=1, count=len(images)).view(np.bool_)
        table.update(zip(subnets, rows, strict=True))
    return Marks(table)


def _by_first_block(subnets: Sequence[Subnet]) -> dict[str, list[Subnet]]:
    """Subnets that start differently share little, so splitting there loses little."""
    parts = defaultdict(list)
    for subnet in sorted(subnets, key=lambda s: (s.depth, s.num_heads, s.mlp_ratio)):
        first = (values[0] for values in (subnet.num_heads, subnet.mlp_ratio) if values)
        parts["-".join(map(str, (subnet.embed_dim, *first)))].append(subnet)
    return parts


def _fingerprint(supernet: Supernet, images: TensorSource, dtype: torch.dtype) -> str:
    digest = hashlib.sha256(repr((supernet.space, supernet.preprocessing, dtype)).encode())
    for tensor in (*supernet.state_dict().values(), images.images, images.labels):
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]
