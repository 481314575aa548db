"""Turns subnets into the calls that compute all of them, with shared work done once."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from s4ext import _space
from s4ext.ops.operators import Operators
from s4ext.space import Subnet
from s4ext.steps.refit import Refit
from s4ext.steps.step import Branch, Side, Step, Weights, widest_sides
from s4ext.supernet.network import Network

_NONE = -1
# Bounds a plan's own memory. Subnets are sorted first, so little sharing is lost at a border.
_SUBNETS_PER_PLAN = 4096
LEAVES_AT_ONCE = 32
"""Logits are scored in groups, so that a device is not kept waiting on many tiny operations."""


def first_shape(network: Network) -> tuple[int, ...]:
    """What a plan's first steps read, for one image."""
    family, front_end = network.family, network.front_end
    return front_end.shape if front_end else (family.in_chans, family.image_size, family.image_size)


class Task(NamedTuple):
    """A step with its smaller siblings. A plan runs it on many inputs."""

    step: Step
    sibling_sizes: tuple[int, ...] = ()
    first_token_only: bool = False
    is_last: bool = False
    """Whether its output is the plan's next logits."""

    def run(self, ops: Operators, weights: Weights, x: Any) -> list[Tensor]:
        if not isinstance(self.step, Branch):
            return [self.step.run(ops, weights, x)]
        sizes, narrow = self.sibling_sizes, self.first_token_only
        return self.step.run_siblings(ops, weights, x, sizes, first_token_only=narrow)

    @property
    def macs(self) -> int:
        own = self.step.first_token_macs if self.first_token_only else self.step.macs
        own -= sum(side.macs for side in self.step.sides())
        if not isinstance(self.step, Branch):
            return own
        return own + sum(map(self.step.sibling_macs, self.sibling_sizes[:-1]))


@dataclass(frozen=True)
class Plan:
    """Activations live in numbered slots. Slot 0 starts with the images."""

    tasks: list[Task]
    calls: NDArray[np.int64]
    """A row for each call, in order: its task, the slot that it reads, whether it is the last to,
    and where in `outputs.flat` that slot was written (-1 for the images)."""
    outputs: NDArray[np.int64]
    """For each call, a slot for each sibling, and then -1. A last step has none."""
    steps: list[Step]
    """The distinct steps of `tasks`."""
    sides: list[Side]
    """Computed once, before the calls."""
    slots: int
    subnets: NDArray[np.intp]
    """The places, in the caller's order, of the subnets that this plan computes."""
    leaves: NDArray[np.intp]
    """For each of `subnets`, which of the plan's logits are its own. Equal subnets share one."""
    refits: dict[Refit, int]
    """The refitted layers that it reads, and the elements of each."""
    room: int
    """The elements of refitted layers that may be kept while it runs."""

    @property
    def leaf_count(self) -> int:
        return int(self.leaves.max()) + 1

    @property
    def macs(self) -> int:
        """The multiply-adds that are executed for one image."""
        counted = zip(self.tasks, np.bincount(self.calls[:, 0]).tolist(), strict=True)
        return sum(task.macs * n for task, n in counted) + sum(side.macs for side in self.sides)


def _size(step: Step) -> int:
    return step.size if isinstance(step, Branch) else 0


class StepTable:
    """Subnets as rows of step numbers. Among siblings, a larger step has a higher number."""

    def __init__(self, network: Network, subnets: Sequence[Subnet]) -> None:
        self._subnets, lists = subnets, [network.steps(subnet) for subnet in subnets]
        # Families hand out the same objects again and again, and hashing a step is slow.
        every = list(chain.from_iterable(lists))
        addresses = np.fromiter(map(id, every), np.intp, len(every))
        _, firsts, objects = np.unique(addresses, return_index=True, return_inverse=True)
        distinct = dict.fromkeys(every[first] for first in np.sort(firsts))
        self.steps = sorted(distinct, key=_size)
        self._sizes = list(map(_size, self.steps))
        self._refits = [network.refit_sizes([step]) for step in self.steps]
        numbers = {step: number for number, step in enumerate(self.steps)}

        lengths = np.array([len(steps) for steps in lists], np.intp)
        is_step = np.arange(lengths.max(initial=0)) < lengths[:, None]
        self._rows = np.full(is_step.shape, _NONE, np.int32)
        self._rows[is_step] = np.array([numbers[every[first]] for first in firsts], np.int32)[
            objects
        ]
        self._first_token_only = self._first_token_flags()

        groups: dict[Hashable, int] = {}
        self._sibling_groups = np.array(
            [
                groups.setdefault(s.sibling_key, len(groups)) if isinstance(s, Branch) else _NONE
                for s in self.steps
            ],
            np.int32,
        )

    def _first_token_flags(self) -> NDArray[np.bool_]:
        """For each step of each subnet, whether those after it read only token 0 of its output."""
        # One more row of each table answers for _NONE.
        is_branch = np.array([isinstance(step, Branch) for step in self.steps] + [False])
        reads = [
            [step.reads_first_token_only(flag) for flag in (False, True)] for step in self.steps
        ]
        reads_only = np.array([*reads, [False, False]])
        flags, enough = np.zeros(self._rows.shape, np.bool_), np.zeros(len(self), np.bool_)
        for place in reversed(range(np.size(self._rows, 1))):
            numbers = self._rows[:, place]
            flags[:, place] = enough & is_branch[numbers]
            enough = reads_only[numbers, flags[:, place].astype(np.intp)]
        return flags

    def __len__(self) -> int:
        return len(self._rows)

    @cached_property
    def first_uses(self) -> dict[tuple[Step, bool], Subnet]:
        """The first subnet to run each step, on all tokens (False) or on the first alone."""
        codes, places = np.unique(2 * self._rows + self._first_token_only, return_index=True)
        depth = np.size(self._rows, 1)
        return {
            (self.steps[code // 2], bool(code % 2)): self._subnets[place // depth]
            for code, place in zip(codes.tolist(), places.tolist(), strict=True)
            if code >= 0
        }

    @property
    def fits_one_plan(self) -> bool:
        return len(self) <= _SUBNETS_PER_PLAN

    def plans(self, share: bool = True, room: int = sys.maxsize) -> Iterator[Plan]:
        """Without `share`, each subnet is a plan of its own and computes every token.

        The refitted layers of a plan of several subnets have at most `room` elements.
        """
        if not len(self):
            return
        order = np.lexsort(self._rows.T[::-1])
        while len(order):
            count, refits = self._fitting(order[: _SUBNETS_PER_PLAN if share else 1], room)
            subnets, order = order[:count], order[count:]
            yield self._plan(subnets, self._first_token_only[subnets] & share, refits, room)

    def _fitting(self, subnets: NDArray[np.intp], room: int) -> tuple[int, dict[Refit, int]]:
        """How many of the first subnets have room for their refitted layers, and those layers."""
        refits: dict[Refit, int] = {}
        met = {_NONE}
        for count, row in enumerate(self._rows[subnets].tolist() if any(self._refits) else ()):
            if new := set(row) - met:
                more = refits | dict(chain(*(self._refits[step].items() for step in sorted(new))))
                if count and sum(more.values()) > room:
                    return count, refits
                refits, met = more, met | new
        return len(subnets), refits

    def _plan(
        self,
        subnets: NDArray[np.intp],
        first_token_only: NDArray[np.bool_],
        refits: dict[Refit, int],
        room: int,
    ) -> Plan:
        kinds, calls, outputs, leaves, slots = _space.plan_calls(
            self._rows[subnets], self._sibling_groups, first_token_only
        )
        tasks = [
            Task(self.steps[numbers[-1]], tuple(map(self._sizes.__getitem__, numbers)), *flags)
            for numbers, *flags in kinds
        ]
        steps = [self.steps[number] for number in {numbers[-1] for numbers, *_ in kinds}]
        sides = widest_sides(steps)
        return Plan(tasks, calls, outputs, steps, sides, slots, subnets, leaves, refits, room)
