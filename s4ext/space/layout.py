"""What a search space needs to know about a model family: its steps and their sizes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

Value = int | Fraction
"""One choice of a dimension. Ratios are fractions, so that steps of 0.1 do not drift."""


class SizedStep(ABC):
    """An immutable, hashable piece of a subnet whose size adds to that of the others."""

    @property
    @abstractmethod
    def params(self) -> int: ...

    @property
    @abstractmethod
    def paper_params(self) -> int:
        """This step's share of the paper's size formula."""

    @property
    @abstractmethod
    def macs(self) -> int:
        """Multiply-adds for one image."""


StepT = TypeVar("StepT", bound=SizedStep, covariant=True)


@dataclass(frozen=True)
class Decision(Generic[StepT]):
    """A place in a layout where one block's value of one dimension selects the step."""

    dimension: str
    block: int
    """Names the block. It keeps this number at every depth that includes it."""
    step: Callable[[Value], StepT]


class Layout(ABC, Generic[StepT]):
    """The shape of a family's subnets. Counting, sampling and running all read it."""

    @property
    @abstractmethod
    def dimensions(self) -> tuple[str, ...]:
        """`embed_dim`, `depth`, then the dimensions that are chosen per block."""

    @abstractmethod
    def layout(self, embed_dim: int, depth: int) -> Sequence[StepT | Decision[StepT]]:
        """The steps in running order. Every block has one decision for each per-block dimension.

        A deeper layout holds all blocks of a shallower one, in the same order.
        """

    @abstractmethod
    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        """Raise `S4Error` unless every combination of these positive values can be built."""
