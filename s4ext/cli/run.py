"""`s4ext run`"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from s4ext.cli import options
from s4ext.cli.bars import Bars
from s4ext.cli.origins import naming_origins
from s4ext.cli.output import complain, exit_status, print_json
from s4ext.cli.summary import print_summary
from s4ext.errors import S4Error
from s4ext.pipeline.progress import Progress
from s4ext.ranks import TIMEOUT_SECONDS, Ranks, is_on_every_rank, joined
from s4ext.report import write_report

_SIGNAL_STATUS = 128  # A shell adds the signal's number to this.


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which is how a machine announces that it is being taken away."""


def run(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help=options.CONFIG_HELP)] = "demo",
    data: options.Data = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run's folder.", show_default="runs/CONFIG"),
    ] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    overrides: options.Overrides = None,
    rank_timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=1,
            max=1e7,
            help="Under torchrun, the longest that one process waits for another.",
        ),
    ] = TIMEOUT_SECONDS,
    json: options.Json = False,
) -> None:
    """Move the space within the budget, search it, and retrain the winner.

    With no CONFIG it runs a Fashion-MNIST demo. The same command on the same DIR resumes.
    """
    from s4ext.config.schema import Config
    from s4ext.pipeline.former_defaults import former_defaults, on_top_of
    from s4ext.pipeline.job import run_job
    from s4ext.validation import validated

    folder = out.expanduser() if out else Path("runs", Path(config).stem)
    flags = {"data": data, "seed": seed, "device": device}
    with (
        joined(rank_timeout) as ranks,
        _reported_once(ranks),
        naming_origins(config, overrides, flags),
        _interruptible(folder, ranks),
    ):
        former = ranks.from_first(lambda: former_defaults(folder))
        with ranks.together():
            settings = options.load_settings(config, overrides, flags, {})
            loaded = validated(Config, on_top_of(former, settings))
        with Bars() if ranks.is_first else nullcontext(Progress()) as progress:
            result = run_job(loaded, folder, progress, ranks)
    if not ranks.is_first:
        return
    write_report(folder)
    if json:
        print_json(result)
    else:
        print_summary(result, folder)
    if failure := result.get("failure"):
        raise S4Error(f"{failure}. All that the run made is kept in {folder}")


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
def _interruptible(folder: Path, ranks: Ranks) -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise _Terminated

    # A rank that waits for another cannot run a handler, and would outlive the signal.
    earlier = signal.signal(signal.SIGTERM, terminate if ranks.count == 1 else signal.SIG_DFL)
    try:
        yield
    except KeyboardInterrupt as interruption:
        if ranks.is_first:
            complain("interrupted", f"the same command resumes the run in {folder}")
        number = signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT
        raise typer.Exit(_SIGNAL_STATUS + number) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)
