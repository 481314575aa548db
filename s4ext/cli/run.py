"""`s4ext run`"""

from pathlib import Path
from typing import Annotated

import typer

from s4ext.cli import options
from s4ext.errors import S4Error


def run(
    config: Annotated[
        str | None, typer.Argument(metavar="CONFIG", help=options.CONFIG_HELP)
    ] = None,
    data: options.Data = None,
    params: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most parameters, such as 200k.")
    ] = None,
    macs: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most multiply-adds, such as 5M.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The run's folder.", show_default="runs/CONFIG or runs/DATA-SIZE"
        ),
    ] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    overrides: options.Overrides = None,
    rank_timeout: options.RankTimeout = options.RANK_TIMEOUT,
    json: options.Json = False,
) -> None:
    """Move the space within the budget, search it, and retrain the winner.

    With no CONFIG it chooses one for --data and --params or --macs, and prints it. With no budget
    either, it runs a Fashion-MNIST demo. Repeat the command to resume. After a change of settings
    it redoes only what depends on them.
    """
    from s4ext.cli.launch import launched
    from s4ext.cli.origins import naming_origins
    from s4ext.cli.summary import conclude
    from s4ext.pipeline.job import run_job
    from s4ext.pipeline.without_config import chosen_config, default_folder

    if config is None and params is None and macs is None:
        config = "demo"
    flags: dict[str, object] = {"data": data, "budget.params": params, "budget.macs": macs}
    flags |= {"seed": seed, "device": device, "evaluate.dtype": dtype}
    if out:
        folder = out.expanduser()
    elif config is None:
        folder = default_folder(options.load_settings(None, overrides, flags, {}), params, macs)
    else:
        folder = Path("runs", Path(config).stem)
    with (
        launched(rank_timeout, folder) as (ranks, progress),
        naming_origins(config, overrides, flags),
    ):
        with ranks.together():
            settings = options.load_settings(config, overrides, flags, {})
            options.refuse_idle_target(settings, overrides)
            if config is None:
                settings = chosen_config(settings, progress)
        result = run_job(settings, folder, progress, ranks)
    if not ranks.is_first:
        return
    conclude(result, folder, json)
    if failure := result.get("failure"):
        raise S4Error(f"{failure}. All that the run made is kept in {folder}")
