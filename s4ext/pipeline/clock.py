"""Where a run's time goes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Clock:
    """Each second counts towards one stage: the innermost that is open."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.seconds: dict[str, float] = {}
        self._now, self._last = now, now()
        self._open: list[str] = []

    @property
    def current(self) -> str:
        return self._open[-1]

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._settle()
        self._open.append(name)
        try:
            yield
        finally:
            self._settle()
            self._open.pop()

    def add(self, seconds: float) -> None:
        """Count time towards the current stage, such as that of work which is being reused."""
        self.seconds[self.current] = self.seconds.get(self.current, 0.0) + seconds

    def spent(self) -> float:
        """The seconds so far, in all stages."""
        self._settle()
        return sum(self.seconds.values())

    def _settle(self) -> None:
        earlier, self._last = self._last, self._now()
        if self._open:
            self.add(self._last - earlier)
