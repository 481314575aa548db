"""`s4ext run`"""

from pathlib import Path
from typing import Annotated

import typer

from s4ext.cli import options
from s4ext.errors import S4Error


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
    rank_timeout: options.RankTimeout = options.RANK_TIMEOUT,
    json: options.Json = False,
) -> None:
    """Move the space within the budget, search it, and retrain the winner.

    With no CONFIG it runs a Fashion-MNIST demo. Repeat the command to resume. After a change of
    settings it redoes only what depends on them.
    """
    from s4ext.cli.launch import launched
    from s4ext.cli.origins import naming_origins
    from s4ext.cli.summary import conclude
    from s4ext.pipeline.job import run_job

    folder = out.expanduser() if out else Path("runs", Path(config).stem)
    flags = {"data": data, "seed": seed, "device": device}
    with (
        launched(rank_timeout, folder) as (ranks, progress),
        naming_origins(config, overrides, flags),
    ):
        with ranks.together():
            settings = options.load_settings(config, overrides, flags, {})
            options.refuse_idle_target(settings, overrides)
        result = run_job(settings, folder, progress, ranks)
    if not ranks.is_first:
        return
    conclude(result, folder, json)
    if failure := result.get("failure"):
        raise S4Error(f"{failure}. All that the run made is kept in {folder}")
