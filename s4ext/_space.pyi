from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_SIZE: int
MAX_EDGES: int
MAX_ROW_BYTES: int

class TooManyEdges(ValueError): ...

class FittingSubnets:
    def share(self) -> float: ...
    def sample(self, count: int, seed: int) -> NDArray[np.uint8]: ...
    def first(self, limit: int) -> NDArray[np.uint8]: ...

class SizeTable:
    def count(self, subnets: NDArray[np.uint8], measure: int) -> NDArray[np.int64]: ...
    def within(self, limits: tuple[int, int, int]) -> FittingSubnets: ...

def size_table(
    choices: Sequence[int],
    used: NDArray[np.bool_],
    fixed: NDArray[np.int64],
    options: NDArray[np.int64],
) -> SizeTable: ...
def legal_spaces(
    tables: Sequence[SizeTable], rule: int, limits: tuple[int, int, int]
) -> list[int]: ...
def plan_calls(
    steps: NDArray[np.int32], sibling_group: NDArray[np.int32], first_token_only: NDArray[np.bool_]
) -> tuple[
    list[tuple[list[int], bool, bool]], NDArray[np.int64], NDArray[np.int64], NDArray[np.int64], int
]: ...
