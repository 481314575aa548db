"""Steps: the pieces that a subnet is a list of."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from s4ext.ops.operands import Layer, Norm
from s4ext.ops.operators import Operators
from s4ext.space import SizedStep
from s4ext.steps.refit import Refit
from s4ext.steps.slices import Parameters, Shape, Slice

_EMBEDDING_STD = 0.02


class Weights(Protocol):
    """A network's full weights by name, in the form that its operators read."""

    def tensor(self, name: str) -> Tensor: ...

    def layer(self, name: str, *, bias: bool = True) -> Layer: ...

    def derived(self, compute: Callable[[Parameters], Tensor]) -> Tensor:
        """A function of the parameters alone. An evaluator computes it once."""

    def sliced(self, layer: Slice | Refit) -> Layer:
        """A layer for one size. An evaluator keeps it."""

    @property
    def training(self) -> bool:
        """Whether a batch norm should use the batch's statistics, and update its own."""


def is_norm(parameter: str) -> bool:
    """Norms are known by their names, such as "blocks.0.norm1.weight"."""
    return "norm" in parameter.rpartition(".")[0].rpartition(".")[2]


def norm_of(weights: Weights, name: str, eps: float) -> Norm:
    return Norm(weights.tensor(f"{name}.weight"), weights.tensor(f"{name}.bias"), eps)


def normalised(ops: Operators, x: Tensor, norm: Norm) -> Tensor:
    """A norm of every token that no linear layer follows."""
    return ops.norm(x.flatten(0, -2)[:, None], norm).view(x.shape)


def layer_shapes(name: str, out_features: int, *in_shape: int) -> dict[str, Shape]:
    """The parameters of the linear layer `name`, whose weight is [out_features, *in_shape].

    With no `in_shape`, they are those of a norm.
    """
    return {f"{name}.weight": (out_features, *in_shape), f"{name}.bias": (out_features,)}


class Step(SizedStep):
    """Maps one activation to the next. Subclasses are frozen dataclasses: equal steps compute
    equal functions, which is what lets an evaluator share them between subnets."""

    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """The leading slice of each named parameter that this step reads."""

    def statistics(self) -> dict[str, Shape]:
        """Means and variances, which are stored and sliced but are no parameters."""
        return {name: shape for each in self.refits() for name, shape in each.statistics().items()}

    def refits(self) -> Sequence[Refit]:
        """The layers that this step refits for its own size."""
        return ()

    def slices(self) -> Sequence[Slice]:
        """The layers that this step derives for its own width."""
        return ()

    def extracted(self, parameter: Parameters) -> dict[str, Tensor]:
        """Each `parameter` that a plain model holds otherwise than as a slice or a refit."""
        return {}

    def sides(self) -> Sequence[Side]:
        """With any, this step's `x` is a tuple: its input, and then their outputs.

        Its own shapes, slices and sizes include theirs.
        """
        return ()

    def initial(self, name: str, shape: Shape) -> Tensor:
        """The starting value of its parameter or statistic `name`, in that `shape`."""
        if name.endswith((".bias", ".running_mean", ".mean")) or 0 in shape:
            return torch.zeros(shape)
        if name.endswith((".factor", ".covariance")):
            return torch.zeros(shape).fill_diagonal_(1)
        if is_norm(name):
            return torch.ones(shape)
        if not name.endswith(".weight"):
            return torch.empty(shape).normal_(std=_EMBEDDING_STD)
        inputs = next((s.inputs for s in self.slices() if f"{s.name}.weight" == name), shape[1:])
        # Close to DeiT's 0.02 at its widths, and large enough for narrow models to learn quickly.
        bound = math.prod(inputs) ** -0.5
        return torch.empty(shape).uniform_(-bound, bound)

    @abstractmethod
    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        """Compute the step for a batch.

        Args:
            ops: the operators of the back end.
            weights: the network's whole weights, which the operators slice.
            x: the output of the step before, or the images. Merged tokens come as a `Stream`.
        """

    @property
    @abstractmethod
    def output_elements(self) -> int:
        """For one image."""

    @property
    def scratch_elements(self) -> int:
        """A bound on the temporaries of one image when nothing is fused."""
        return 2 * self.output_elements

    @property
    def params(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    @property
    def first_token_macs(self) -> int:
        """The multiply-adds that remain when only token 0 is computed."""
        return self.macs

    def reads_first_token_only(self, first_token_only: bool) -> bool:
        """Whether token 0 of the input is enough. `first_token_only` says so of the output."""
        return False


class Branch(Step):
    """A residual step whose branch is a sum over `size` units, such as heads or channels.

    Siblings differ in `size` alone. They run as one call, which computes the largest's units.
    """

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def sibling_key(self) -> Hashable:
        """Equal for siblings. By default it is the step itself, which then has none."""
        return self

    def sibling_macs(self, size: int) -> int:
        """What a smaller sibling of that `size` adds to a call. A partial sum adds nothing."""
        return 0

    def layers(self) -> dict[str, str | None]:
        """The names of its layers, each with that of the norm whose output it reads, if known."""
        weights = (name for name in self.shapes() if name.endswith(".weight") and not is_norm(name))
        return {name.removesuffix(".weight"): None for name in weights}

    @abstractmethod
    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Tensor,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        """The outputs of this step's siblings, in one call.

        Args:
            ops: the operators of the back end.
            weights: the network's whole weights.
            x: the residual stream.
            sizes: the siblings' sizes, ascending. The last is this step's.
            first_token_only: compute only token 0 of each output.
            add_input: False gives the branch alone, without `x`.
        """

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        return self.run_siblings(ops, weights, x, [self.size])[0]


def first_token_steps(steps: Sequence[Step]) -> list[bool]:
    """For each of a subnet's steps, whether it is a branch of which only token 0 is read."""
    flags, is_enough = [], False
    for step in reversed(steps):
        flags.append(is_enough and isinstance(step, Branch))
        is_enough = step.reads_first_token_only(flags[-1])
    return flags[::-1]


class Side(Step):
    """Runs on the first step's input, so its output is the same after any prefix.

    Its last dimension is `size`, and a smaller sibling's output is the leading slice of that.
    """

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def sibling_key(self) -> Hashable: ...


def widest_sides(steps: Iterable[Step]) -> list[Side]:
    """The sides whose outputs hold all that these steps read."""
    sides = sorted((side for step in steps for side in step.sides()), key=lambda side: side.size)
    return list({side.sibling_key: side for side in sides}.values())


class SideOutputs:
    """Computes the widest sides of one batch, and hands each step its slices."""

    def __init__(self, widest: Iterable[Side], run: Callable[[Side], Tensor]) -> None:
        self._outputs = {side.sibling_key: run(side) for side in widest}

    def with_input(self, step: Step, x: Tensor) -> Any:
        """What the step takes as its `x`."""
        if not (sides := step.sides()):
            return x
        return x, *(self._outputs[side.sibling_key][..., : side.size] for side in sides)
