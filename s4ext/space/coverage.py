"""Lists the steps of a space without listing its subnets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from s4ext.space.chain.graph import edges_of, running_order
from s4ext.space.encoding import Encoding
from s4ext.space.steps import steps_of
from s4ext.space.subnet import Subnet

_Runs = Iterator[tuple[tuple[Any, ...], list[int]]]
"""Steps, each time with the row of a subnet that runs them."""


def distinct_steps(encoding: Encoding) -> dict[Any, Subnet]:
    found: dict[Any, Subnet] = {}
    for start, (outline, _) in encoding.shapes.items():
        for steps, row in (_linked if outline.is_chained else _independent)(encoding, start):
            if new := [step for step in steps if step not in found]:
                found |= dict.fromkeys(new, encoding.decode(row))
    return found


def _independent(encoding: Encoding, start: tuple[int, ...]) -> _Runs:
    """The first option of every slot, then the second, and so on."""
    last = np.array(encoding.packed_radices) - 1
    rows = np.minimum.outer(np.arange(last[len(start) :].max(initial=0) + 1), last)
    rows[:, : len(start)] = start
    for row in encoding.unpacked(rows).tolist():
        yield steps_of(encoding.family, encoding.decode(row)), row


def _linked(encoding: Encoding, start: tuple[int, ...]) -> _Runs:
    """Each edge of the chain, after some path that leads to it."""
    outline, reads = encoding.shapes[start]
    genes = sorted(set().union(*reads.values()))
    slots = [(own.dimension, own.places, own.choices) for own in (encoding.genes[k] for k in genes)]
    order = running_order(outline, slots)
    rows = {0: [*start, *[0] * (len(encoding.genes) - len(start))]}
    for k, layer in zip(order, edges_of(outline, [slots[k] for k in order]), strict=True):
        sources, rows = rows, {}
        for node, edges in enumerate(layer):
            for option, edge in enumerate(edges):
                row = sources[node].copy()
                row[genes[k]] = option
                rows.setdefault(edge.target, row)
                yield edge.steps, row
