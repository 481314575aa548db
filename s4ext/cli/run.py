"""`s4ext run`"""

from pathlib import Path
from typing import Annotated

import typer

from s4ext.cli import options
from s4ext.cli.output import complain, print_json
from s4ext.cli.summary import print_summary

_INTERRUPTED = 130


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
    json: options.Json = False,
) -> None:
    """Move the space within the budget, search it, and retrain the winner.

    With no CONFIG it runs a Fashion-MNIST demo. The same command on the same DIR resumes.
    """
    loaded = options.load_config(config, overrides, data=data, seed=seed, device=device)
    folder = out.expanduser() if out else Path("runs", Path(config).stem)

    from s4ext.cli.bars import Bars
    from s4ext.run.job import run_job

    try:
        with Bars() as bars:
            result = run_job(loaded, folder, bars)
    except KeyboardInterrupt:
        complain("interrupted", f"the same command resumes the run in {folder}")
        raise typer.Exit(_INTERRUPTED) from None
    if json:
        print_json(result)
    else:
        print_summary(result, folder)
