"""What a job tells whoever is watching, and where its time goes."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from s4ext.pipeline.files import Record
from s4ext.pipeline.wording import reason_lines

LABEL_WIDTH = 20


class Progress:
    """Says it to the logger "s4ext". The command line draws bars instead."""

    def advance(self, task: str, done: int = 0, total: int | None = None) -> None:
        """A task is under way, and the one before it is over. `total` may be unknown."""

    def say(self, line: str) -> None:
        logging.getLogger("s4ext").info(line)

    def warned(self, message: str) -> None:
        """There is a reason to distrust what was just measured."""
        logging.getLogger("s4ext").warning(message)

    def explored(self, number: int, iteration: Record) -> None:
        """An iteration of the exploration has ended. It is as result.json holds it."""
        for line in reason_lines(iteration):
            self.say(f"  Space {number}: {line}")

    def reused(self, task: str) -> None:
        self.say(f"{task:{LABEL_WIDTH}} already done")

    def resumed(self, task: str, epochs: int) -> None:
        self.say(f"{task:{LABEL_WIDTH}} resumes after epoch {epochs}")


class Silent(Progress):
    """For the ranks after the first."""

    def say(self, line: str) -> None:
        pass

    def warned(self, message: str) -> None:
        pass


class Clock:
    """Each second counts towards one stage: the innermost that is open."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._now, self._last = now, now()
        self._open = [""]

    @property
    def current(self) -> str:
        return self._open[-1]

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.spent()
        self._open.append(name)
        try:
            yield
        finally:
            self.spent()
            self._open.pop()

    def add(self, seconds: float) -> None:
        """Count time towards the current stage, such as that of work which is being reused."""
        self.seconds[self.current] += seconds

    def spent(self) -> float:
        """The current stage's seconds so far."""
        earlier, self._last = self._last, self._now()
        self.add(self._last - earlier)
        return self.seconds[self.current]

    def timings(self, stages: Sequence[str]) -> Record:
        """As result.json holds them."""
        seconds = {stage: self.seconds[stage] for stage in stages}
        total = sum(seconds.values())
        return {stage: {"seconds": own, "share": own / total} for stage, own in seconds.items()}
