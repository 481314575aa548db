"""A plan as a program for the C++ walker, which runs it on the kernels with no Python between."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from typing import ClassVar, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.evaluation.moves import Untraceable
from s4ext.evaluation.plan import LEAVES_AT_ONCE, Plan, Task
from s4ext.evaluation.retry import is_out_of_memory
from s4ext.evaluation.tracing import Form, StandIns, WeightKey, elements_of, trace
from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops import library
from s4ext.ops.kernels import Kernels
from s4ext.steps.slices import Shape
from s4ext.steps.step import Side
from s4ext.supernet.network import Network

_Sides = tuple[tuple[Side, Form], ...]
_Read = Side | WeightKey
# Of a thread, in the mean operation. With less, waiting for the other threads after each costs more
# than is gained by helping a slow one.
_MOST_MACS_FOR_LANES = 3e7


class _Linkable(NamedTuple):
    code: NDArray[np.int64]
    """A routine with its bindings. A third row marks the words that are numbers of `reads`."""
    outputs: list[Form]
    operations: int


class Routines:
    """A network's traced tasks. They hold no values of weights, so they serve while it lives."""

    _KEPT: ClassVar[WeakKeyDictionary[Network, dict[Hashable, Routines]]] = WeakKeyDictionary()

    def __init__(self) -> None:
        self.reads: list[_Read] = []
        self._numbers: dict[_Read, int] = {}
        self._traced: dict[Hashable, _Linkable | None] = {}
        self._stand_ins: dict[WeightKey, Tensor | None] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, network: Network, dtype: torch.dtype, int8: bool = False) -> Routines:
        parameters = list(network.parameters())
        shapes = tuple(parameter.shape for parameter in parameters)
        layout = shapes, parameters[0].device, dtype, int8, library.instruction_set()
        return cls._KEPT.setdefault(network, {}).setdefault(layout, cls())

    def get(self, task: Task, shape: Form, sides: _Sides, weights: PreparedWeights) -> _Linkable:
        key = task, shape, sides
        try:
            routine = self._traced[key]
        except KeyError:
            with self._lock:
                routine = self._traced[key] = self._trace(task, shape, sides, weights)
        if routine is None:
            raise Untraceable
        return routine

    def _trace(
        self, task: Task, shape: Form, sides: _Sides, weights: PreparedWeights
    ) -> _Linkable | None:
        try:
            routine = trace(task, shape, sides, StandIns(weights, self._stand_ins))
        # A step may do anything to a meta tensor. If it is at fault, the real run will say so.
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        reads = [self._number(side) for side, _ in sides] + list(map(self._number, routine.weights))
        bindings = [len(routine.outputs), len(reads), *reads]
        code = np.zeros((3, len(bindings) + routine.code.shape[1]), np.int64)
        code[:2, len(bindings) :] = routine.code
        code[0, : len(bindings)], code[2, 2 : len(bindings)] = bindings, True
        return _Linkable(code, routine.outputs, routine.operations)

    def _number(self, read: _Read) -> int:
        if read not in self._numbers:
            self._numbers[read] = len(self.reads)
            self.reads.append(read)
        return self._numbers[read]


class Program:
    """Raises `Untraceable` if a step computes on PyTorch itself, which only Python can run.

    Its tensors are the plan's slots, the sides' outputs, the input, a group of logits, and weights.
    """

    def __init__(
        self, plan: Plan, shape: Shape, routines: Routines, weights: PreparedWeights
    ) -> None:
        self._plan, self._routines, self._weights = plan, routines, weights
        self._shape = shape
        self._input = plan.slots + len(plan.sides)
        self._group = min(plan.leaf_count, LEAVES_AT_ONCE)
        self._linked = [routines.get(Task(side), shape, (), weights) for side in plan.sides]
        self._sides = {
            side.sibling_key: (side, linked.outputs[0])
            for side, linked in zip(plan.sides, self._linked, strict=True)
        }
        numbers, shapes = self._link(shape)
        self._elements = self._slot_elements(shapes)
        self._code, self._read = self._resolved()
        self._calls = self._grouped_calls(numbers)
        operations = np.array([each.operations for each in self._linked])[numbers].sum()
        self._macs_an_operation = plan.macs / int(operations)

    def _link(self, first: Shape) -> tuple[NDArray[np.intp], list[list[Form]]]:
        """Each call's place in `_linked`, and the shapes of each task's outputs."""
        plan, siblings = self._plan, self._plan.outputs.shape[1]
        tasks, writers = plan.calls[:, 0], plan.calls[:, 3]
        # Calls take one routine if they run one task on the same output of one other task.
        fed_by = np.where(
            writers < 0, -1, tasks[writers // siblings] * siblings + writers % siblings
        )
        pairs = fed_by * len(plan.tasks) + tasks
        _, firsts, pair_of_call = np.unique(pairs, return_index=True, return_inverse=True)
        order = np.argsort(firsts)

        shapes: list[list[Form]] = [[] for _ in plan.tasks]
        known: dict[tuple[int, Form], int] = {}
        numbers = []
        for number, fed in np.stack([tasks, fed_by], axis=1)[firsts[order]].tolist():
            shape = first if fed < 0 else shapes[fed // siblings][fed % siblings]
            if (number, shape) not in known:
                task, known[number, shape] = plan.tasks[number], len(self._linked)
                keys = dict.fromkeys(side.sibling_key for side in task.step.sides())
                sides = tuple(self._sides[key] for key in keys)
                self._linked.append(self._routines.get(task, shape, sides, self._weights))
                if shapes[number] not in ([], self._linked[-1].outputs):
                    raise Untraceable("the shape of its output depends on that of its input")
                shapes[number] = self._linked[-1].outputs
            numbers.append(known[number, shape])
        logits = {own[0] for task, own in zip(plan.tasks, shapes, strict=True) if task.is_last}
        if len(logits) > 1:
            raise Untraceable("the logits differ in shape")
        self._logits = cast(Shape, logits.pop())
        return np.array(numbers)[np.argsort(order)[pair_of_call]], shapes

    def _slot_elements(self, shapes: list[list[Form]]) -> list[int]:
        """For one image: the most that each slot holds, and then each side's output."""
        plan, largest = self._plan, np.array([max(map(elements_of, own)) for own in shapes])
        elements = np.zeros(plan.slots, np.int64)
        calls, siblings = np.nonzero(plan.outputs >= 0)
        np.maximum.at(elements, plan.outputs[calls, siblings], largest[plan.calls[calls, 0]])
        return elements.tolist() + [elements_of(shape) for _, shape in self._sides.values()]

    def _resolved(self) -> tuple[NDArray[np.int64], list[Tensor]]:
        """All routines, with what they read as places among the tensors; and the weights."""
        code = np.concatenate([each.code for each in self._linked], axis=1)
        words = np.flatnonzero(code[2])
        numbers, number_of_word = np.unique(code[0, words], return_inverse=True)
        places, weights = [], list[Tensor]()
        for read in map(self._routines.reads.__getitem__, numbers.tolist()):
            if isinstance(read, WeightKey):
                places.append(self._input + 1 + self._group + len(weights))
                weights.append(read.read(self._weights))
            else:
                places.append(self._plan.slots + self._plan.sides.index(read))
        code[0, words] = np.array(places, np.int64)[number_of_word]
        return code, weights

    def _grouped_calls(self, numbers: NDArray[np.intp]) -> list[Tensor]:
        """The calls, cut after each group of logits."""
        plan, sides = self._plan, len(self._sides)
        starts = np.cumsum([0, *(each.code.shape[1] for each in self._linked)])
        calls = np.full((sides + len(numbers), 2 + plan.outputs.shape[1]), self._input)
        calls[:, 0] = starts[np.concatenate([np.arange(sides), numbers])]
        calls[:sides, 2] = plan.slots + np.arange(sides)
        # The images are the caller's, so they stay out of slot 0, which is written again.
        calls[sides:, 1] = np.where(plan.calls[:, 3] < 0, self._input, plan.calls[:, 1])
        calls[sides:, 2:] = plan.outputs
        lasts = np.flatnonzero(calls[:, 2] < 0)
        calls[lasts, 2] = self._input + 1 + np.arange(len(lasts)) % self._group
        cuts = lasts[self._group - 1 : -1 : self._group] + 1
        return list(map(torch.from_numpy, np.split(calls, cuts)))

    def walk(self, kernels: Kernels, x: Tensor) -> Iterator[Tensor]:
        """Yields the logits of the plan's leaves in groups. Each overwrites the one before."""
        if x.shape[1:] != self._shape:
            raise S4Error(f"the first step takes {list(self._shape)}, not {list(x.shape[1:])}")
        images, leaves, lanes = len(x), self._plan.leaf_count, kernels.most_lanes(x)
        if self._macs_an_operation * images / lanes > _MOST_MACS_FOR_LANES:
            lanes = 1
        routines = torch.from_numpy(self._code[0] + images // lanes * self._code[1])
        slots = [kernels.new_output(x, (images * size,), x.dtype) for size in self._elements]
        logits = kernels.new_output(x, (self._group, images, *self._logits), torch.float32)
        by_image = [*slots, x.contiguous(), *logits]
        tensors = by_image + self._read
        for done, calls in zip(range(0, leaves, self._group), self._calls, strict=True):
            kernels.run_program(routines, calls, tensors, lanes, len(by_image))
            yield logits[: leaves - done]
