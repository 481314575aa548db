"""A run's progress on standard error."""

import threading
import time
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column

from s4ext.cli.output import complain, console
from s4ext.pipeline.progress import LABEL_WIDTH, Progress

_LEAST_SECONDS_BETWEEN_LINES, _MOST_SECONDS_BETWEEN_LINES = 5, 60


class _Log:
    """One task's progress as lines: when it begins, at each tenth, and at least every minute."""

    def __init__(self, task: str, console: Console) -> None:
        self._task, self._console = task, console
        self._first: tuple[float, int] | None = None
        self._written_at, self._tenths = time.monotonic(), 0
        self._began, self._ended = self._written_at, threading.Event()
        self._write("begins")
        self._watcher = threading.Thread(target=self._break_silences, daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._ended.set()
        self._watcher.join()

    def advance(self, done: int, total: int | None) -> None:
        if not total or done >= total:
            return
        now, tenths = time.monotonic(), 10 * done // total
        # A resumed task does not start at 0.
        began, first = self._first = self._first or (now, done)
        wait = (
            _LEAST_SECONDS_BETWEEN_LINES if tenths > self._tenths else _MOST_SECONDS_BETWEEN_LINES
        )
        if done > first and now - self._written_at >= wait:
            left = timedelta(seconds=round((now - began) * (total - done) / (done - first)))
            self._write(f"{100 * done // total}%, about {left} left")
            self._written_at, self._tenths = now, tenths

    def _break_silences(self) -> None:
        """One evaluator call may take an hour, and reports nothing meanwhile."""
        while not self._ended.wait(_MOST_SECONDS_BETWEEN_LINES):
            if (now := time.monotonic()) - self._written_at > 1.5 * _MOST_SECONDS_BETWEEN_LINES:
                self._write(f"goes on, after {timedelta(seconds=round(now - self._began))}")

    def _write(self, state: str) -> None:
        self._console.print(f"{self._task:{LABEL_WIDTH}} {state}", soft_wrap=True)


class Bars(Progress):
    """One live bar at a time. Each leaves a line behind. A log file also gets lines on the way."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bar: progress.Progress | None = None
        self._log: _Log | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._close(finished=failure is None)

    def advance(self, task: str, done: int = 0, total: int | None = None) -> None:
        if self._bar is None or self._bar.tasks[0].description != task:
            self._close()
            self._bar = self._open(task)
            self._log = None if self._console.is_interactive else _Log(task, self._console)
        if self._log:
            self._log.advance(done, total)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def warned(self, message: str) -> None:
        self._close()
        complain("warning", message)

    def say(self, line: str) -> None:
        self._close()
        self._console.print(line, soft_wrap=True)

    def _open(self, task: str) -> progress.Progress:
        label = Column(min_width=LABEL_WIDTH)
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
        if self._log:
            self._log.close()
        if finished:
            self._bar.update(self._bar.task_ids[0], completed=1, total=1)
        self._bar.stop()
        self._bar = None
