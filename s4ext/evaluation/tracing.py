"""Turns a step into a routine: its kernel calls, in the code that `csrc/bindings/program.h` reads.

A step is run on meta tensors at two batch sizes. Every size, stride and offset grows evenly with
the batch, so those two give the routine for any batch.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from s4ext.evaluation.moves import RecordingMoves, Untraceable
from s4ext.evaluation.plan import Task
from s4ext.evaluation.weights import PreparedWeights
from s4ext.ops.kernels import Kernels
from s4ext.ops.library import OPERATORS
from s4ext.ops.operands import ROW_MULTIPLE, Layer, tensors_among
from s4ext.steps.refit import Refit
from s4ext.steps.slices import Parameters, Shape, Slice
from s4ext.steps.step import Side, SideOutputs
from s4ext.steps.stream import Stream

OPERATIONS = (*OPERATORS, "allocate", "release", "copy", "zero", "relu")
_NO_TENSOR = -1
# Not 1: a dimension of one lets PyTorch view what it would otherwise copy.
_BATCHES = (2, 3)


class StreamShape(NamedTuple):
    """The parts of a `Stream`, for one image. A slot holds one part of all images after another."""

    tokens: Shape
    sizes: Shape | None
    keys: Shape | None


Form = Shape | StreamShape
"""What passes between two steps, for one image."""


def _aligned(shape: Shape) -> int:
    """Its elements, padded so that a GPU can read the next part in place."""
    return math.ceil(math.prod(shape) / ROW_MULTIPLE) * ROW_MULTIPLE


def elements_of(form: Form) -> int:
    if isinstance(form, StreamShape):
        return sum(_aligned(part) for part in form if part)
    return math.prod(form)


def _form_of(x: Tensor | Stream) -> Form:
    if isinstance(x, Tensor):
        return tuple(x.shape[1:])
    rest = (None if part is None else tuple(part.shape[1:]) for part in (x.sizes, x.keys))
    return StreamShape(tuple(x.tokens.shape[1:]), *rest)


def _tensors_of(x: Tensor | Stream) -> list[Tensor]:
    return tensors_among(Stream.of(x).parts)


class _Place(NamedTuple):
    register: int
    dtype: torch.dtype | None
    offset: int = 0


class WeightKey(NamedTuple):
    """How a step asked `Weights` for one tensor."""

    method: str
    argument: Any
    options: tuple[tuple[str, Any], ...] = ()
    part: int | None = None

    def read(self, weights: PreparedWeights) -> Tensor:
        found = getattr(weights, self.method)(self.argument, **dict(self.options))
        return found if self.part is None else found[self.part]


@dataclass(frozen=True, eq=False)
class Routine:
    """Its registers are its input, its outputs, its sides' outputs, `weights` and temporaries."""

    code: NDArray[np.int64]
    """[2, words]: each word is code[0] + images * code[1]."""
    weights: list[WeightKey]
    outputs: list[Form]

    @property
    def operations(self) -> int:
        return int(self.code[0, 1])


class StandIns:
    """Implements `Weights` with a meta tensor for each prepared one, and notes which are read.

    `known` holds those made so far, and may be shared.
    """

    training = False

    def __init__(self, prepared: PreparedWeights, known: dict[WeightKey, Tensor | None]) -> None:
        self.dtype, self._prepared, self._known = prepared.dtype, prepared, known
        self.read: dict[WeightKey, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        return self._stand_in(WeightKey("tensor", name))

    def layer(self, name: str, *, bias: bool = True) -> Layer:
        return self._layer("layer", name, (("bias", bias),))

    def derived(self, compute: Callable[[Parameters], Tensor]) -> Tensor:
        return self._stand_in(WeightKey("derived", compute))

    def sliced(self, layer: Slice | Refit) -> Layer:
        return self._layer("sliced", layer, ())

    def _layer(self, method: str, argument: Any, options: Any) -> Layer:
        return Layer(*(self._stand_in(WeightKey(method, argument, options, i)) for i in range(2)))

    def _stand_in(self, key: WeightKey) -> Any:
        if key not in self._known:
            real = key.read(self._prepared)
            meta = None if real is None else _empty(real.shape, real.dtype, real.stride())
            self._known[key] = meta
        if (stand_in := self._known[key]) is not None:
            self.read[key] = stand_in
        return stand_in


def trace(
    task: Task, shape: Form, sides: Sequence[tuple[Side, Form]], weights: StandIns
) -> Routine:
    """For an input of `shape` an image, and the widest `sides` that the task's step reads."""
    with torch.inference_mode(False), torch.no_grad():
        few, more = (_Tracer(weights, images).run(task, shape, sides) for images in _BATCHES)
    if len(few.words) != len(more.words) or few[1:] != more[1:]:
        raise Untraceable("its operations depend on the batch size")
    per_image = np.subtract(more.words, few.words)
    code = np.stack([few.words - _BATCHES[0] * per_image, per_image])
    return Routine(code, few.weights, few.outputs)


class _Trace(NamedTuple):
    words: list[int]
    weights: list[WeightKey]
    outputs: list[Form]


def _empty(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    # The other constructors run in Python on the meta device, and take ten times as long.
    strides = strides or [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class _Tracer(Kernels):
    """Stands in for the kernels in one run of a step."""

    def __init__(self, weights: StandIns, images: int) -> None:
        self._weights, self._dtype, self._images = weights, weights.dtype, images
        self._operations: list[tuple[Any, ...]] = []
        self._temporaries: dict[UntypedStorage, Tensor] = {}

    def run(self, task: Task, shape: Form, sides: Sequence[tuple[Side, Form]]) -> _Trace:
        x = self._input(shape)
        read = {side: self._input(own) for side, own in sides}
        given = SideOutputs(read, read.__getitem__).with_input(task.step, x)
        with RecordingMoves(self.new_output, self._call):
            results = task.run(self, self._weights, given)
        dtype = torch.float32 if task.is_last else self._dtype
        outputs = [[self._own(part, dtype) for part in _tensors_of(each)] for each in results]
        others = ([each] for each in [*read.values(), *self._weights.read.values()])
        words = self._code([_tensors_of(x), *outputs, *others])
        return _Trace(words, list(self._weights.read), list(map(_form_of, results)))

    def _input(self, form: Any) -> Any:
        if isinstance(form, StreamShape):
            parts: list[Any] = [part and self._input(part) for part in form]
            return Stream(*parts)
        return _empty((self._images, *form), self._dtype)

    def _call(self, operation: str, *arguments: Any) -> None:
        self._operations.append((operation, *arguments))

    def new_output(self, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype not in (self._dtype, torch.float32):
            raise Untraceable(f"it makes a tensor of {dtype}")
        tensor = _empty(shape, dtype)
        self._temporaries[tensor.untyped_storage()] = tensor
        return tensor

    def _own(self, result: Tensor, dtype: torch.dtype) -> Tensor:
        """The result as all of a tensor that is nothing else's, so that it can lie in a slot."""
        if len(result) != self._images:
            raise Untraceable("its output does not begin with the batch")
        if result.dtype != dtype and dtype != torch.float32:
            raise Untraceable(f"it passes on a tensor of {result.dtype}")
        whole = self._temporaries.get(result.untyped_storage())
        fills = whole is not None and whole.numel() == result.numel() and result.is_contiguous()
        if not fills or result.dtype != dtype:
            given, result = result, self.new_output(result, result.shape, dtype)
            self._call("copy", result, given)
        del self._temporaries[result.untyped_storage()]
        return result

    def _places(self, registers: Sequence[Sequence[Tensor]]) -> dict[UntypedStorage, _Place]:
        places = {}
        for number, parts in enumerate(registers):
            offset = 0
            for part in parts:
                places[part.untyped_storage()] = _Place(number, part.dtype, offset)
                offset += self._images * _aligned(part.shape[1:])
        return places

    def _code(self, bound: Sequence[Sequence[Tensor]]) -> list[int]:
        """The operations, with each temporary alive only from its first use to its last."""
        uses = [
            [each.untyped_storage() for each in tensors_among(given)] for given in self._operations
        ]
        last_use = {storage: place for place, own in enumerate(uses) for storage in own}
        registers = self._places([*bound, *([each] for each in self._temporaries.values())])
        waiting, operations = dict(self._temporaries), list[tuple[Any, ...]]()
        for place, (operation, own) in enumerate(zip(self._operations, uses, strict=True)):
            temporaries = [
                storage for storage in dict.fromkeys(own) if storage in self._temporaries
            ]
            for storage in temporaries:
                if (whole := waiting.pop(storage, None)) is not None:
                    number, dtype, _ = registers[storage]
                    operations.append(("allocate", number, whole.numel(), dtype == torch.float32))
            operations.append(operation)
            operations += [
                ("release", registers[s][0]) for s in temporaries if last_use[s] == place
            ]
        words = [len(self._temporaries), len(operations)]
        for name, *arguments in operations:
            words.append(OPERATIONS.index(name))
            for argument in arguments:
                words += _words(argument, registers)
        return words


def _words(value: Any, registers: Mapping[UntypedStorage, _Place]) -> list[int]:
    if value is None:
        return [_NO_TENSOR]
    if isinstance(value, float):
        return list(struct.unpack("q", struct.pack("d", value)))
    if isinstance(value, int):
        return [value]
    if not isinstance(value, Tensor):
        return [len(value), *(word for item in value for word in _words(item, registers))]
    number, dtype, start = registers.get(value.untyped_storage(), _Place(_NO_TENSOR, None))
    if value.dtype != dtype:
        raise Untraceable("it reads a tensor of its own, or views one as another type")
    dims = value.dim()
    return [number, start + int(value.storage_offset()), dims, *value.shape, dims, *value.stride()]
