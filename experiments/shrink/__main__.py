"""The command: `python -m experiments.shrink FOLDER`."""

from __future__ import annotations

import json
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

from experiments.shrink import parts, speed
from experiments.shrink.parts import CASES, Job
from s4ext import S4Error
from s4ext.cli import options
from s4ext.cli.output import complain, exit_status
from s4ext.config.reading import overridden
from s4ext.pipeline.files import write_whole

PARTS = parts.PARTS | speed.PARTS
_MODELS = {"table": list(CASES)} | {name: ["vit"] for name in speed.PARTS}
_DATA_HELP = "Holds cifar100/{train,test}.parquet and imagenet-sample/test.parquet."
_MODEL_HELP = (
    "dino or vit. Repeatable. By default both for the table, vit for macs and times, else dino."
)
_SEED_HELP = "Repeatable. The default is 0, 1 and 2 for dino, and else 0."
_FORMATS = {
    "params": ("Parameters", ".1%"),
    "macs": ("Multiply-adds", ".1%"),
    "time": ("Time", ".1%"),
    "ms": ("Milliseconds", ".1f"),
    "accuracy": ("Accuracy", ".1%"),
    "share": ("Of the original's", ".1%"),
    "divergence": ("Divergence", ".3f"),
    "work": ("Images run", ",.0f"),
    "tuning": ("Seconds of fine-tuning", ".0f"),
    "minutes": ("Minutes", ".1f"),
    "gigabytes": ("Peak GB", ".2f"),
}


def main(
    data: Annotated[Path, typer.Argument(metavar="FOLDER", help=_DATA_HELP)],
    out: Annotated[Path, typer.Option(help="Keeps all work.")] = Path("runs/shrink"),
    part: Annotated[list[str] | None, typer.Option(help=f"{', '.join(PARTS)}. Repeatable.")] = None,
    model: Annotated[list[str] | None, typer.Option(help=_MODEL_HELP)] = None,
    percent: Annotated[list[int] | None, typer.Option(help="Only this budget. Repeatable.")] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", min=0, help=_SEED_HELP)] = None,
    overrides: options.Overrides = None,
) -> None:
    """Measure s4ext shrink, and print Markdown tables. Rows are kept, so the command resumes."""
    if unknown := {*(part or ())} - PARTS.keys() or {*(model or ())} - CASES.keys():
        raise S4Error(f"there is no part or model called {min(unknown)}: see --help")
    settings, out = overridden({}, overrides or (), {}), out.expanduser()
    for name in part or PARTS:
        measure, arms = PARTS[name]
        for which in model or _MODELS.get(name, ["dino"]):
            case, path = CASES[which], out / f"{name}-{which}.json"
            images = case.write_images(data.expanduser(), out / which / "data")
            done = json.loads(path.read_bytes()) if path.exists() else {}
            for seed in seeds or range(case.seeds):
                for budget, arm in arms(case):
                    key = json.dumps([seed, budget, arm, settings])
                    if key in done or (percent and budget not in percent):
                        continue
                    print(f"{name}: {which}, seed {seed}, {budget}%, {arm}", file=sys.stderr)
                    job = Job(case, images, out / which / f"seed-{seed}", seed, budget, settings)
                    # A process of its own, so that the peak memory is this job's.
                    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
                        done[key] = pool.submit(measure, job, arm).result()
                    write_whole(path, json.dumps(done, indent=1) + "\n")
            rows = [
                row for key, own in done.items() if json.loads(key)[-1] == settings for row in own
            ]
            print(f"{name}: {case.model}\n\n{table(rows)}\n")


def table(rows: list[dict[str, Any]]) -> str:
    """Means over seeds, with the standard deviation where there are several."""
    groups = defaultdict(list)
    for row in rows:
        groups[row["budget"], row["name"]].append(row)
    columns = [key for key in _FORMATS if any(key in row for row in rows)]

    def cell(own: list[dict[str, Any]], key: str) -> str:
        values, form = [row[key] for row in own if key in row], _FORMATS[key][1]
        spread = f" ±{statistics.stdev(values):{form}}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):{form}}{spread}" if values else ""

    lines = [["Budget", "Model", "Seeds", *(_FORMATS[key][0] for key in columns)]]
    lines.append(["---"] * len(lines[0]))
    for (budget, name), own in groups.items():
        lines.append([f"{budget}%", name, str(len(own)), *(cell(own, key) for key in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    try:
        typer.run(main)
    except (S4Error, OSError) as error:
        complain("error", str(error))
        sys.exit(exit_status(error))
