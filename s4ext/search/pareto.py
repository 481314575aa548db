"""The candidates that no smaller one matches."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def pareto_front(by_size: Iterable[T], score: Callable[[T], float]) -> list[T]:
    """`by_size` has the smallest first and, within one size, the best first."""
    front: list[T] = []
    for candidate in by_size:
        if not front or score(candidate) > score(front[-1]):
            front.append(candidate)
    return front
