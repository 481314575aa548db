from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_SIZE: int
MAX_COSTS: int
MAX_CHOICES: int
MAX_GENES: int
MAX_PICKS: int
MAX_LOSS: float
MAX_ROW_BYTES: int
MAX_REFUSALS: int

_Shifts = Sequence[tuple[int, int]]

class TooManyTotals(ValueError): ...
class TooManyRefusals(ValueError): ...

class Shape:
    def share(self, limits: Sequence[tuple[int, int]]) -> float: ...
    def cheapest(
        self, losses: Sequence[Sequence[float]], limits: Sequence[tuple[int, int]], count: int
    ) -> list[tuple[float, list[int]]]: ...

class FittingSubnets:
    def empty(self) -> bool: ...
    def sample(self, count: int, seed: int) -> NDArray[np.uint8]: ...
    def first(self, limit: int) -> NDArray[np.uint8]: ...

class SizeTable:
    def count(self, subnets: NDArray[np.uint8], cost: int) -> NDArray[np.int64]: ...
    def within(self, limits: Sequence[tuple[int, int]]) -> FittingSubnets: ...

def shape(fixed: NDArray[np.int64], slots: Sequence[NDArray[np.int64]]) -> Shape: ...
def size_table(
    choices: Sequence[int],
    network_genes: int,
    shapes: Sequence[Shape],
    slot_genes: Sequence[Sequence[int]],
) -> SizeTable: ...
def best_moves(
    groups: Sequence[tuple[Any, _Shifts, Sequence[Sequence[_Shifts]]]],
    gradients: NDArray[np.float64],
    limits: Sequence[tuple[int, int]],
    is_allowed: Callable[[list[int]], bool],
) -> list[list[int] | None]: ...
def plan_calls(
    steps: NDArray[np.int32], sibling_group: NDArray[np.int32], first_token_only: NDArray[np.bool_]
) -> tuple[
    list[tuple[list[int], bool, bool]], NDArray[np.int64], NDArray[np.int64], NDArray[np.int64], int
]: ...
