"""Finds the call shapes of a network's subnets, without running a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from s4ext.evaluation.call_shapes import ByShape, CallShape
from s4ext.evaluation.plan import StepTable, first_shape
from s4ext.evaluation.walk import walk
from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops.kernels import Kernels
from s4ext.ops.operands import Layer
from s4ext.ops.operators import Operators
from s4ext.space import Subnet
from s4ext.space.layout import width_dimensions
from s4ext.steps.refit import Refit
from s4ext.steps.slices import Slice
from s4ext.supernet import Supernet
from s4ext.supernet.network import Network


@dataclass
class Use:
    calls: int = 0
    """How many the census met, which weighs one shape against another."""
    batch_per_image: int = 1
    """Above 1 where a step folds its tokens into the first dimension."""


class _Idle(Kernels):
    def _call(self, operation: str, *arguments: Any) -> None:
        pass

    def new_output(self, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return x.new_zeros(shape, dtype=dtype)


class _Counting(ByShape):
    def prepare_int8(self, weight: Tensor, smoothing: Tensor | None = None) -> Tensor:
        return weight.new_empty(0, dtype=torch.int8)


class _Unsolved(PreparedWeights):
    def sliced(self, layer: Slice | Refit) -> Layer:
        """A call's shape does not depend on a refitted layer's, and solving them all is slow."""
        return self.layer(layer.name) if isinstance(layer, Refit) else super().sliced(layer)


def census(
    network: Network, widths: Iterable[Subnet], dtype: torch.dtype, share: bool, int8: bool = False
) -> dict[CallShape, Use]:
    """All the shapes that the space can call at the width of one of these subnets."""
    return shapes_called(network, _with_every_step(network, widths), dtype, share, int8)


@torch.no_grad()
def shapes_called(
    network: Network,
    calls: Iterable[Sequence[Subnet]],
    dtype: torch.dtype,
    share: bool,
    int8: bool = False,
) -> dict[CallShape, Use]:
    """Those of an evaluator that is called with each of these lists."""
    uses: dict[CallShape, Use] = {}
    idle = _Idle()

    def count(shape: CallShape, x: Tensor) -> Operators:
        use = uses.setdefault(shape, Use())
        use.calls += 1
        use.batch_per_image = max(use.batch_per_image, len(x))
        return idle

    x = next(network.parameters()).new_zeros((1, *first_shape(network)), dtype=dtype)
    weights = _Unsolved(network, cast(Operators, _Counting(count)), dtype, int8)
    for subnets in calls:
        for plan in StepTable(network, subnets).plans(share):
            list(walk(plan, weights, x))
    return uses


def _with_every_step(network: Network, widths: Iterable[Subnet]) -> Iterator[list[Subnet]]:
    """For each width and each choice of a block, the subnets of all depths that always take it.

    They run apart, since beside a larger sibling a step is no call of its own.
    """
    if not isinstance(network, Supernet):
        yield list(network.covering_subnets)
        return
    encoding = network.space._encoding
    genes = encoding.genes[len(encoding.network) :]
    tops = [len(gene.choices) - 1 for gene in genes]
    radices, first = np.array(encoding.packed_radices), len(encoding.network)
    rows = np.minimum.outer(np.arange(max(radices[first:], default=1)), radices - 1)
    picks = encoding.unpacked(rows)[:, first:].tolist()
    if any(0 in gene.choices for gene in genes):
        # A skipped branch reads every token only if a later branch is not skipped.
        lasts = {gene.dimension: gene for gene in genes}.values()
        picks.append([top * (gene in lasts) for gene, top in zip(genes, tops, strict=True)])
    starts = defaultdict(list)
    for start in encoding.shapes:
        starts[width_of(network, encoding.decode([*start, *picks[0]]))].append(start)
    for subnet, pick in product(widths, picks):
        yield [encoding.decode([*start, *pick]) for start in starts[width_of(network, subnet)]]


def width_of(network: Network, subnet: Subnet) -> Hashable:
    return tuple(getattr(subnet, name) for name in width_dimensions(network.family))
