"""What a run tells whoever is watching."""

from __future__ import annotations

from s4ext.search import Iteration


class Progress:
    """Ignores everything. The command line overrides it."""

    def advance(self, task: str, done: int = 0, total: int | None = None) -> None:
        """A task is under way, and the one before it is over. `total` may be unknown."""

    def reused(self, task: str) -> None:
        """The folder already held this task's outcome."""

    def resumed(self, task: str, epochs: int) -> None:
        """The folder held a checkpoint of this training, after so many epochs."""

    def warned(self, message: str) -> None:
        """There is a reason to distrust what was just measured."""

    def explored(self, number: int, iteration: Iteration) -> None:
        """An iteration of the exploration has ended."""
