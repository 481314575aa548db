"""Turns subnets into the calls that compute all of them, with shared work done once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from s4ext import _space
from s4ext.families.step import Branch, Side, Step, first_token_flags, widest_sides
from s4ext.space import Subnet
from s4ext.supernet.network import Network

_NONE = -1
# Bounds a plan's own memory. Subnets are sorted first, so little sharing is lost at a border.
_SUBNETS_PER_PLAN = 4096


class Call(NamedTuple):
    """Runs `step`, with its smaller siblings, on the activation in slot `input`."""

    step: Step
    sibling_sizes: tuple[int, ...]
    first_token_only: bool
    input: int
    frees_input: bool
    outputs: list[int]
    """A slot for each sibling. With none, the output is the plan's next logits."""

    @property
    def macs(self) -> int:
        own = self.step.first_token_macs if self.first_token_only else self.step.macs
        own -= sum(side.macs for side in self.step.sides())
        if not isinstance(self.step, Branch):
            return own
        return own + sum(map(self.step.sibling_macs, self.sibling_sizes[:-1]))


@dataclass(frozen=True)
class Plan:
    calls: list[Call]
    steps: list[Step]
    """The distinct steps of `calls`."""
    sides: list[Side]
    """Computed once, before the calls."""
    slots: int
    subnets: NDArray[np.intp]
    """The places, in the caller's order, of the subnets that this plan computes."""
    leaves: NDArray[np.intp]
    """For each of `subnets`, which of the plan's logits are its own. Equal subnets share one."""

    @property
    def leaf_count(self) -> int:
        return int(self.leaves.max()) + 1

    @property
    def macs(self) -> int:
        """The multiply-adds that are executed for one image."""
        return sum(call.macs for call in self.calls) + sum(side.macs for side in self.sides)


class StepTable:
    """Subnets as rows of step numbers. Among siblings, a larger step has a higher number."""

    def __init__(self, network: Network, subnets: Sequence[Subnet]) -> None:
        numbers: dict[Step, int] = {}
        rows, flags = [], []
        for subnet in subnets:
            steps = network.steps(subnet)
            rows.append([numbers.setdefault(step, len(numbers)) for step in steps])
            flags.append(first_token_flags(steps))
        self.steps = sorted(numbers, key=lambda step: step.size if isinstance(step, Branch) else 0)
        renumbered = np.argsort([numbers[step] for step in self.steps])

        shape = (len(rows), max(map(len, rows), default=0))
        self._rows = np.full(shape, _NONE, np.int32)
        self._first_token_only = np.zeros(shape, np.bool_)
        for i, (row, row_flags) in enumerate(zip(rows, flags, strict=True)):
            self._rows[i, : len(row)] = renumbered[row]
            self._first_token_only[i, : len(row)] = row_flags

        groups: dict[Hashable, int] = {}
        self._sibling_groups = np.array(
            [
                groups.setdefault(s.sibling_key, len(groups)) if isinstance(s, Branch) else _NONE
                for s in self.steps
            ],
            np.int32,
        )

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def fits_one_plan(self) -> bool:
        return len(self) <= _SUBNETS_PER_PLAN

    def plans(self, share: bool = True) -> Iterator[Plan]:
        """Without `share`, each subnet is a plan of its own and computes every token."""
        if not len(self):
            return
        order = np.lexsort(self._rows.T[::-1])
        size = _SUBNETS_PER_PLAN if share else 1
        for start in range(0, len(order), size):
            subnets = order[start : start + size]
            yield self._plan(subnets, self._first_token_only[subnets] & share)

    def _plan(self, subnets: NDArray[np.intp], first_token_only: NDArray[np.bool_]) -> Plan:
        instructions, slots = _space.prefix_plan(
            self._rows[subnets], self._sibling_groups, first_token_only
        )
        calls = []
        leaves, leaf = np.empty(len(subnets), np.intp), 0
        for source, numbers, outputs, narrow, finished, frees_input in instructions:
            steps = [self.steps[number] for number in numbers]
            sizes = tuple(step.size for step in steps if isinstance(step, Branch))
            calls.append(Call(steps[-1], sizes, narrow, source, frees_input, outputs))
            if finished:
                leaves[finished] = leaf
                leaf += 1
        distinct = [
            self.steps[number] for number in {numbers[-1] for _, numbers, *_ in instructions}
        ]
        return Plan(calls, distinct, widest_sides(distinct), slots, subnets, leaves)
