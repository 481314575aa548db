"""Pre-norm branches that are made of units, heads or channels, between two linear layers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from torch import Tensor

from s4ext.ops.operands import Layer, Layers
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import PyTorchOperators, normalise
from s4ext.steps.refit import Reader, Refit, Writer
from s4ext.steps.slices import Parameters, Shape
from s4ext.steps.step import Branch, Step, Weights, layer_shapes, norm_of
from s4ext.steps.stream import Stream


class _WithoutWriters(PyTorchOperators):
    def _outputs(self, x: Tensor, inner: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        return [inner]


@dataclass(frozen=True)
class Refittable(Branch):
    """The `norm`, the `reader` into the units, and the `writer` back to the stream.

    These three are prefixes of parameters' names. With `refit`, both layers are refitted.
    `sized` says that an earlier step has merged tokens, whose sizes pass through this one.
    """

    block: str
    tokens: int
    width: int
    units: int
    eps: float
    _: KW_ONLY
    refit: bool = False
    sized: bool = False

    @property
    @abstractmethod
    def norm(self) -> str: ...

    @property
    @abstractmethod
    def reader(self) -> str: ...

    @property
    @abstractmethod
    def writer(self) -> str: ...

    @property
    @abstractmethod
    def unit(self) -> int:
        """The writer's inputs for each unit."""

    @property
    @abstractmethod
    def _rows(self) -> int:
        """The reader's outputs."""

    def shapes(self) -> dict[str, Shape]:
        return {
            **layer_shapes(self.norm, self.width),
            **layer_shapes(self.reader, self._rows, self.width),
            **layer_shapes(self.writer, self.width, self.size * self.unit),
        }

    def layers(self) -> dict[str, str | None]:
        return super().layers() | {self.reader: self.norm}

    def own_rows(self, stored: Tensor) -> Tensor:
        """Those of a supernet's `stored` reader that a plain model holds."""
        return stored[: self._rows]

    @property
    def _refitted_reader(self) -> Reader:
        return Reader(self.reader, self.width)

    def refits(self) -> Sequence[Refit]:
        layers = self._refitted_reader, Writer(self.writer, self.size * self.unit)
        return layers if self.refit else ()

    @property
    def output_elements(self) -> int:
        return self.tokens * (self.width + self.sized)

    @property
    def size(self) -> int:
        return self.units

    @property
    def sibling_key(self) -> Hashable:
        return replace(self, units=0)

    def sibling_macs(self, size: int) -> int:
        return self.tokens * self.width * size * self.unit if self.refit else 0

    def or_skipped(self) -> Step:
        """Itself or, if it has no units, what remains of it."""
        if self.size:
            return self
        return Skipped(self.writer, self.tokens, self.width, self.refit, self.sized)

    def normed(self, weights: Weights, x: Tensor | Stream) -> Tensor:
        """What the reader reads of the stream `x`, with `weights`: [images, tokens, width]."""
        return normalise(Stream.of(x).tokens, norm_of(weights, self.norm, self.eps))

    def inner(self, weights: Weights, x: Any) -> Tensor:
        """What the writer reads for the stream `x`, with these `weights`, computed in PyTorch.

        It is [images, tokens, size * unit].
        """
        return Stream.of(self.run(_WithoutWriters(), weights, x)).tokens

    def reordered(self, tensors: Mapping[str, Tensor], order: Tensor) -> dict[str, Tensor]:
        """Its own `tensors` with unit `order[i]` as unit i. They compute the same function."""
        own = {name: tensors[name] for name in self.shapes()}
        for name, axis in self._unit_axes().items():
            units = own[name].unflatten(axis, (self.size, -1))
            own[name] = units.index_select(axis, order.to(units.device)).flatten(axis, axis + 1)
        return own

    def _unit_axes(self) -> dict[str, int]:
        return {f"{self.reader}.weight": 0, f"{self.reader}.bias": 0, f"{self.writer}.weight": 1}

    def _layers(self, weights: Weights, sizes: Sequence[int]) -> tuple[Layer, Layers]:
        """The reader, and the writers of these siblings."""
        if not self.refit:
            return weights.layer(self.reader), weights.layer(self.writer)
        writers = [weights.sliced(Writer(self.writer, size * self.unit)) for size in sizes]
        return weights.sliced(self._refitted_reader), writers


@dataclass(frozen=True)
class Skipped(Branch):
    """A branch with no units adds its writer's bias. Refitted, that is the branch's mean output."""

    writer: str
    tokens: int
    width: int
    refit: bool
    sized: bool = False

    def shapes(self) -> dict[str, Shape]:
        return {f"{self.writer}.bias": (self.width,)}

    def refits(self) -> Sequence[Refit]:
        return (Writer(self.writer, 0),) if self.refit else ()

    def statistics(self) -> dict[str, Shape]:
        """With an empty weight, for a supernet in which this branch is always skipped."""
        weight: dict[str, Shape] = {f"{self.writer}.weight": (self.width, 0)}
        return super().statistics() | weight if self.refit else {}

    @property
    def macs(self) -> int:
        return 0

    @property
    def output_elements(self) -> int:
        return self.tokens * (self.width + self.sized)

    @property
    def size(self) -> int:
        return 0

    def reads_first_token_only(self, first_token_only: bool) -> bool:
        return first_token_only

    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Tensor | Stream,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        stream = Stream.of(x)
        x = stream.tokens[:, :1] if first_token_only else stream.tokens
        name = f"{self.writer}.bias"
        bias = weights.derived(_MeanOutput(self.writer)) if self.refit else weights.tensor(name)
        return [stream.passed_on(ops.add_bias(x if add_input else x.new_zeros(x.shape), bias))]


@dataclass(frozen=True)
class _MeanOutput:
    writer: str

    def __call__(self, parameter: Parameters) -> Tensor:
        return Writer(self.writer, 0).parameters(parameter)[f"{self.writer}.bias"]
