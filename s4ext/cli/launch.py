"""What the commands that may run under torchrun share."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import typer

from s4ext.cli.bars import Bars
from s4ext.cli.output import complain, exit_status
from s4ext.errors import S4Error
from s4ext.pipeline.progress import Progress, Silent
from s4ext.ranks import Ranks, is_on_every_rank, joined

_SIGNAL_STATUS = 128  # A shell adds the signal's number to this.


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which is how a machine announces that it is being taken away."""


@contextmanager
def launched(rank_timeout: float, folder: Path | None = None) -> Iterator[tuple[Ranks, Progress]]:
    """Join any other ranks. The first shows progress. `folder` is where the command resumes."""
    with (
        joined(rank_timeout) as ranks,
        _reported_once(ranks),
        _interruptible(folder, ranks),
        Bars() if ranks.is_first else nullcontext(Silent()) as progress,
    ):
        yield ranks, progress


@contextmanager
def _reported_once(ranks: Ranks) -> Iterator[None]:
    """An error that all ranks raise is shown once on each machine."""
    try:
        yield
    except (S4Error, OSError) as error:
        if not is_on_every_rank(error):
            raise
        if ranks.local_index == 0:
            complain("error", str(error))
        # torchrun ends the other ranks as soon as one has failed, so all wait for the message.
        ranks.leave()
        raise typer.Exit(exit_status(error)) from None


@contextmanager
def _interruptible(folder: Path | None, ranks: Ranks) -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise _Terminated

    # A rank that waits for another cannot run a handler, and would outlive the signal.
    earlier = signal.signal(signal.SIGTERM, terminate if ranks.count == 1 else signal.SIG_DFL)
    try:
        yield
    except KeyboardInterrupt as interruption:
        if ranks.is_first and folder:
            complain("interrupted", f"the same command resumes the run in {folder}")
        number = signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT
        raise typer.Exit(_SIGNAL_STATUS + number) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)
