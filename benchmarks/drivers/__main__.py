"""The command: `python -m benchmarks.drivers --data <folder of CIFAR-10 Parquet files>`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from rich.console import Console

from benchmarks.drivers.comparison import Comparison
from benchmarks.drivers.marks import load_marks
from benchmarks.drivers.summary import as_table, summarise
from benchmarks.drivers.workload import load_workload
from s4ext import S4Error

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def main(
    data: Annotated[Path, typer.Option(help="A folder of Parquet files.")],
    supernet: Annotated[
        Path | None, typer.Option(help="Trained and saved there if absent. Default: in the cache.")
    ] = None,
    cache: Annotated[Path, typer.Option(help="Keeps the untimed work.")] = Path("build/drivers"),
    out: Annotated[Path | None, typer.Option(help="The JSON file. Default: in the cache.")] = None,
    dtype: Literal["fp32", "bf16"] = "fp32",
    seeds: Annotated[int, typer.Option(min=1, help="How many.")] = 5,
    first_seed: Annotated[int, typer.Option(min=0)] = 0,
    timed_subnets: Annotated[
        int, typer.Option(min=0, help="Of each baseline run. 0 only fills and replays the cache.")
    ] = 12,
) -> None:
    """Measure the gradient and the search against their baselines."""
    network, images = load_workload(data, supernet or cache / "supernet")
    marks = load_marks(network, images, _DTYPES[dtype], cache)
    comparison = Comparison(network, images, _DTYPES[dtype], marks, timed_subnets)
    gradients, searches = [], []
    for seed in range(first_seed, first_seed + seeds):
        print(f"Seed {seed}", file=sys.stderr)
        gradients.append(comparison.gradient(seed))
        searches.append(comparison.search(seed))

    rows = summarise(gradients, searches)
    report = {
        "method": _method(timed_subnets),
        "dtype": dtype,
        "threads": torch.get_num_threads(),
        "images": len(images),
        "space": network.space.to_dict(),
        "baseline_batch_sizes": {name: b.batch_size for name, b in comparison.baselines.items()},
        "summary": [asdict(row) for row in rows],
        "gradients": gradients,
        "searches": searches,
    }
    out = out or cache / "drivers.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(report, indent=1))
    setting = f"Seeds: {seeds}. Images: {len(images):,}. Threads: {report['threads']}. {dtype}."
    Console(width=100).print(as_table(rows, f"{setting} {report['method']} Written to {out}"))


def _method(timed_subnets: int) -> str:
    if not timed_subnets:
        return "Nothing was timed: both sides are replayed from cached per-image results."
    return (
        "Our side ran in full with no cache, planning and packing included. A baseline's results "
        "and all multiply-add counts are replayed from cached per-image results. A baseline's time "
        f"is that of {timed_subnets} of its subnets for each seed, drawn at random and run on "
        "every image, scaled by multiply-adds."
    )


if __name__ == "__main__":
    try:
        typer.run(main)
    except S4Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
