"""What a search space needs to know about a model family: its dimensions, steps and costs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Generic, Self, TypeVar

from s4ext.errors import S4Error
from s4ext.space.dimension import BLOCK_COUNT, STANDARD, Dimension
from s4ext.space.values import Value, shown

REGISTERED: dict[str, Any] = {}
"""Families by name. They lie above this package, and enter themselves when they are defined."""


class SizedStep(ABC):
    """An immutable, hashable piece of a subnet whose costs add to those of the others."""

    @property
    @abstractmethod
    def params(self) -> int: ...

    @property
    @abstractmethod
    def macs(self) -> int:
        """Multiply-adds for one image."""

    def cost(self, name: str) -> int:
        """This step's share of the cost `name`: by default, its attribute of that name."""
        size: int = getattr(self, name)
        return size


StepT = TypeVar("StepT", bound=SizedStep, covariant=True)


@dataclass(frozen=True)
class Decision(Generic[StepT]):
    """A place in a layout where the value of a block or stage dimension selects the step.

    Args:
        dimension: The dimension's name.
        block: The number of the block, or of the stage. It is the same in every layout that has it.
            Decisions with the same dimension and number take the same value.
        step: Makes the step from the value, which is an int or, for a ratio, perhaps a `Fraction`.
    """

    dimension: str
    block: int
    step: Callable[[Value], StepT]


@dataclass(frozen=True)
class StageDecision(Generic[StepT]):
    """A place in a layout where several dimensions of a stage together select a list of steps.

    It serves dimensions whose costs do not add up, such as a stage's depth and its MLPs' ratio.

    Args:
        dimensions: The names of up to five "stage" dimensions, the same in every layout.
        stage: The stage's number.
        steps: Makes the steps from the values, in the order of `dimensions`.
    """

    dimensions: tuple[str, ...]
    stage: int
    steps: Callable[..., Sequence[StepT]]


@dataclass(frozen=True)
class Link(Generic[StepT]):
    """A place in a layout whose steps depend on earlier choices, such as the tokens they left.

    Links hand on a state, which starts as None. The enumerator's work grows with the number of
    different states. A family with links has some in every layout, and no `StageDecision`.

    Args:
        dimension: As for a `Decision`, or None if the state alone decides.
        block: The number of the block, or of the stage.
        steps: From the state and any value, makes some steps or none, and the next state.
    """

    dimension: str | None
    block: int
    steps: Callable[..., tuple[Sequence[StepT], Hashable]]


class Layout(ABC, Generic[StepT]):
    """The shape of a family's subnets. Counting, sampling and running all read it."""

    costs: ClassVar[tuple[str, ...]] = ("params", "macs")
    """What budgets can limit."""

    @property
    @abstractmethod
    def dimensions(self) -> tuple[str | Dimension, ...]:
        """What subnets choose. A standard dimension can be given by its name."""

    @property
    def declared(self) -> Mapping[str, Dimension]:
        """`dimensions`, by name."""
        return _declared(tuple(self.dimensions))

    def choosing(self, dimensions: Collection[str]) -> Self:
        """This family, with those of its optional dimensions that are among `dimensions`."""
        return self

    @abstractmethod
    def layout(
        self, *args: Any, **network: Any
    ) -> Sequence[StepT | Decision[StepT] | StageDecision[StepT] | Link[StepT]]:
        """The steps in running order. The `network` dimensions come by keyword, never as `args`.

        Larger values keep all the blocks and stages of smaller ones.
        """

    def advice(self) -> str:
        """Ends the refusal of a dimension that it lacks, if an option would give it more."""
        return ""

    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        """Raise `S4Error` unless every combination of `choices`, by dimension, can be built."""

    def cost(self, step: Any, name: str) -> int:
        """What `step` adds to the cost `name`, one of `costs`: a whole number, at least 0."""
        size: int = step.cost(name)
        return size


def width_dimensions(family: Layout[Any]) -> list[str]:
    """Those of the whole network, but for its depth, which changes no layer's shape."""
    network = (name for name, each in family.declared.items() if each.scope == "network")
    return [name for name in network if name != BLOCK_COUNT]


@lru_cache(maxsize=256)
def _declared(given: tuple[str | Dimension, ...]) -> dict[str, Dimension]:
    declared = {}
    for each in given:
        dimension = each if isinstance(each, Dimension) else STANDARD.get(each)
        if dimension is None:
            raise S4Error(f"declare {shown(each)} as a Dimension: it is none of {list(STANDARD)}")
        if dimension.name in declared:
            raise S4Error(f"a family declares {dimension.name} twice")
        declared[dimension.name] = dimension
    return declared
