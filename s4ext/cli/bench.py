"""`s4ext bench`"""

from dataclasses import asdict
from typing import Annotated

import typer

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

    from s4ext.bench import suite, workloads
    from s4ext.bench.shapes import shapes_table, time_shapes
    from s4ext.bench.table import table

    setting = suite.named_setting(device, dtype, "torch" if shapes else backend)
    progress, machine = console(stderr=True), suite.machine(setting)
    if shapes:
        progress.print("Checking and timing each shape of the small workload")
        timed = time_shapes(workloads.SMALL, setting)
        del machine["backend"]
        if json:
            return print_json(
                {"format": FORMAT, "machine": machine, "shapes": [*map(asdict, timed)]}
            )
        title = "{device}, {threads} threads, {dtype}".format_map(machine)
        return print_sections(shapes_table(title, timed))
    names, results = suite.row_names(rows or ["evaluator"], setting.device), []
    for number, name in enumerate(names, 1):
        progress.print(f"Timing {name} ({number} of {len(names)})")
        results.append(suite.prepare(name, setting).run(rounds))
    if json:
        print_json({"format": FORMAT, "machine": machine, "rows": list(map(asdict, results))})
    else:
        print_sections(table(machine, results))
