"""A run's progress on standard error."""

from typing import Self

from rich import progress
from rich.table import Column

from s4ext.cli.output import complain, console
from s4ext.run.progress import Progress
from s4ext.run.wording import decision_text, ruled_out_lines
from s4ext.search import Iteration

_LABEL_WIDTH = 20


class Bars(Progress):
    """One live bar at a time. Each leaves a line behind, which is all that a log file gets."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bar: progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._close(finished=failure is None)

    def advance(self, task: str, done: int = 0, total: int | None = None) -> None:
        if self._bar is None or self._bar.tasks[0].description != task:
            self._close()
            self._bar = self._open(task)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def reused(self, task: str) -> None:
        self._say(f"{task:{_LABEL_WIDTH}} already done")

    def resumed(self, task: str, epochs: int) -> None:
        self._say(f"{task:{_LABEL_WIDTH}} resumes after epoch {epochs}")

    def warned(self, message: str) -> None:
        self._close()
        complain("warning", message)

    def explored(self, number: int, iteration: Iteration) -> None:
        described = iteration.to_dict()
        for line in (decision_text(described), *ruled_out_lines(described)):
            self._say(f"  Space {number}: {line}")

    def _say(self, line: str) -> None:
        self._close()
        self._console.print(line, soft_wrap=True)

    def _open(self, task: str) -> progress.Progress:
        label = Column(min_width=_LABEL_WIDTH)
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False, table_column=label),
            progress.BarColumn(30),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        bar.add_task(task, total=None)
        bar.start()
        return bar

    def _close(self, finished: bool = True) -> None:
        if self._bar is None:
            return
        if finished:
            self._bar.update(self._bar.task_ids[0], completed=1, total=1)
        self._bar.stop()
        self._bar = None
