"""The command: `python -m experiments.compare CONFIG... --data FOLDER`."""

from __future__ import annotations

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from experiments.compare import tables, trials
from experiments.compare.schedule import Schedule
from s4ext import S4Error
from s4ext.cli import options
from s4ext.cli.bars import Bars
from s4ext.cli.output import complain, exit_status
from s4ext.pipeline.files import write_whole
from s4ext.pipeline.preparation import set_up
from s4ext.search.scoring import check_option

STUDIES = {
    "methods": (trials.methods, tables.methods),
    "move": (trials.move, tables.outcomes),
    "warm-start": (trials.warm_start, tables.warm_start),
    "front-loaded": (trials.front_loaded, tables.front_loaded),
    "budget-rule": (trials.budget_rule, tables.outcomes),
    "ranking": (trials.ranking, tables.ranking),
}


def main(
    configs: Annotated[list[str], typer.Argument(metavar="CONFIG...", help=options.CONFIG_HELP)],
    data: options.Data = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Keeps all work.")] = Path(
        "runs/compare"
    ),
    studies: Annotated[
        list[str] | None,
        typer.Option("--study", metavar="NAME", help=f"{', '.join(STUDIES)}. Repeatable."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many, from the config's on.")] = 3,
    device: options.Device = None,
    overrides: options.Overrides = None,
) -> None:
    """Compare S4 with its baselines, and write Markdown tables.

    The same command resumes. Run it once for each core or GPU, and the processes share the work.
    """
    starts = {Path(config).stem: config for config in configs}
    if len(starts) < len(configs):
        raise S4Error("a config's name labels its rows, and two have the same one: rename one")
    setups = {}
    for name, config in starts.items():
        loaded = options.load_config(config, overrides, data=data, device=device)
        if loaded.search.metric != "accuracy":
            raise S4Error("the comparison is of accuracies: leave search.metric out")
        first = trials.with_fixed_epochs(set_up(loaded))
        setups[name] = [
            replace(first, config=first.config.model_copy(update={"seed": seed}))
            for seed in range(first.config.seed, first.config.seed + seeds)
        ]
    planned = {}
    for study in studies or ["methods"]:
        check_option("--study", study, list(STUDIES))
        plan, _ = STUDIES[study]
        planned[study] = [(name, trial) for name, own in setups.items() for trial in plan(own)]

    out = out.expanduser()
    with Bars() as progress:
        schedule = Schedule(out, progress, seeds)
        for study, own_trials in planned.items():
            schedule.help_with(study, own_trials)
        results = {study: schedule.results(own_trials) for study, own_trials in planned.items()}
    for study, found in results.items():
        _, tabulate = STUDIES[study]
        text = "\n".join(filter(None, tabulate(found)))
        write_whole(out / f"{study}.json", json.dumps(found) + "\n")
        write_whole(out / f"{study}.md", text)
        print(text)


if __name__ == "__main__":
    try:
        typer.run(main)
    except (S4Error, OSError) as error:
        complain("error", str(error))
        sys.exit(exit_status(error))
