"""`s4ext bench`"""

from dataclasses import asdict
from typing import Annotated

import typer

from s4ext.bench import suite
from s4ext.bench.contest import Setting
from s4ext.bench.shapes import shapes_table, time_shapes
from s4ext.bench.table import table
from s4ext.bench.workloads import SMALL
from s4ext.cli import options
from s4ext.cli.output import console, print_json, print_sections
from s4ext.errors import S4Error

FORMAT = 1

_ROWS_HELP = "Rows, or the groups evaluator (the default), families, operators, compiled, graphed."


def bench(
    rows: Annotated[list[str] | None, typer.Argument(help=_ROWS_HELP, show_default=False)] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto, bf16, fp16 or fp32.")] = "auto",
    backend: Annotated[str, typer.Option(help="native, triton, torch or auto.")] = "native",
    rounds: Annotated[int, typer.Option(min=1, help="How often each side is timed.")] = 3,
    shapes: Annotated[
        bool, typer.Option("--shapes", help="Time every back end on each shape of call instead.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Time the scoring of subnets on this machine, beside plain PyTorch."""
    if shapes and rows:
        raise S4Error("--shapes times shapes in place of rows: give it alone, or the rows alone")
    setting = suite.named_setting(device, dtype, "torch" if shapes else backend)
    if shapes:
        return _bench_shapes(setting, json)
    names = suite.row_names(rows or ["evaluator"], setting.device)
    progress, results = console(stderr=True), []
    for number, name in enumerate(names, 1):
        progress.print(f"Timing {name} ({number} of {len(names)})")
        results.append(suite.prepare(name, setting).run(rounds))
    machine = suite.machine(setting)
    if json:
        print_json({"format": FORMAT, "machine": machine, "rows": list(map(asdict, results))})
    else:
        print_sections(table(machine, results))


def _bench_shapes(setting: Setting, json: bool) -> None:
    console(stderr=True).print("Checking and timing each shape of the small workload")
    rows, machine = time_shapes(SMALL, setting), suite.machine(setting)
    del machine["backend"]
    if json:
        print_json({"format": FORMAT, "machine": machine, "shapes": list(map(asdict, rows))})
    else:
        print_sections(
            shapes_table("{device}, {threads} threads, {dtype}".format_map(machine), rows)
        )
