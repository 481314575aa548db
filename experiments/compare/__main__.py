"""The command: `python -m experiments.compare CONFIG... --data FOLDER`."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from filelock import FileLock, Timeout

from experiments.compare import ranking, studies, tables
from s4ext import S4Error
from s4ext.cli import options
from s4ext.cli.output import complain, exit_status
from s4ext.pipeline.files import write_whole

STUDIES = {
    "methods": (studies.methods, tables.outcomes),
    "options": (studies.options, tables.outcomes),
    "ranking": (ranking.measure, ranking.table),
}
_HELP = " ".join(f"{name}: {measure.__doc__}" for name, (measure, _) in STUDIES.items())


def main(
    configs: Annotated[list[str], typer.Argument(metavar="CONFIG...", help=options.CONFIG_HELP)],
    data: options.Data = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Keeps all work.")] = Path(
        "runs/compare"
    ),
    names: Annotated[
        list[str] | None, typer.Option("--study", metavar="NAME", help=f"Repeatable. {_HELP}")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many, from the config's on.")] = 3,
    device: options.Device = None,
    overrides: options.Overrides = None,
) -> None:
    """Compare S4 with its baselines, and write Markdown tables.

    The same command resumes. Run it once for each core or GPU, and the processes share the work.
    """
    names, out = names or ["methods"], out.expanduser()
    if unknown := set(names) - STUDIES.keys():
        raise S4Error(f"--study is one of {', '.join(STUDIES)}, not {min(unknown)}")
    if len({Path(config).stem for config in configs}) < len(configs):
        raise S4Error("a config's name labels its rows, and two have the same one: rename one")
    starts = []
    for source in configs:
        first = options.load_config(source, overrides, data=data, device=device)
        if first.search.metric != "accuracy":
            raise S4Error("the comparison is of accuracies: leave search.metric out")
        for seed in range(first.seed, first.seed + seeds):
            flags = {"data": data, "device": device, "seed": seed}
            settings = options.load_settings(source, overrides, flags, {})
            config = first.model_copy(update={"seed": seed})
            folder = out / Path(source).stem / f"seed-{seed}"
            starts.append(studies.Start(settings, config, folder))
    for name in names:
        for start in starts:
            with suppress(Timeout):
                measured(name, start, wait=False)
    for name in names:
        results: tables.Results = {}
        for start in starts:
            for arm, records in measured(name, start).items():
                results.setdefault(start.folder.parent.name, {}).setdefault(arm, []).extend(records)
        text = "\n".join(filter(None, STUDIES[name][1](results)))
        write_whole(out / f"{name}.json", json.dumps(results) + "\n")
        write_whole(out / f"{name}.md", text)
        print(text)


def measured(study: str, start: studies.Start, wait: bool = True) -> studies.Arms:
    """By this process or another. Without `wait`, raises `Timeout` while another has the start."""
    path = start.folder.with_suffix(f".{study}.json")
    # One GPU stands in for another.
    asked = start.config.model_dump(mode="json", exclude={"device"})
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(start.folder.with_suffix(".lock"), blocking=wait):
        if not path.exists() or json.loads(path.read_bytes())["asked"] != asked:
            print(f"{study}: {start.folder}", file=sys.stderr)
            write_whole(path, json.dumps({"asked": asked, "arms": STUDIES[study][0](start)}))
        return dict(json.loads(path.read_bytes())["arms"])


if __name__ == "__main__":
    try:
        typer.run(main)
    except (S4Error, OSError) as error:
        complain("error", str(error))
        sys.exit(exit_status(error))
