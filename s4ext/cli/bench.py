"""`s4ext bench`"""

from dataclasses import asdict
from typing import Annotated

import typer

from s4ext.benchmark import suite
from s4ext.benchmark.table import table
from s4ext.cli import options
from s4ext.cli.output import console, print_json, print_sections

FORMAT = 1

_ROWS_HELP = "Rows, or the groups evaluator (the default), families, operators and compiled."


def bench(
    rows: Annotated[list[str] | None, typer.Argument(help=_ROWS_HELP, show_default=False)] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, typer.Option(help="auto, bf16, fp16 or fp32.")] = "auto",
    backend: Annotated[str, typer.Option(help="native, auto or torch.")] = "native",
    rounds: Annotated[int, typer.Option(min=1, help="How often each side is timed.")] = 3,
    json: options.Json = False,
) -> None:
    """Time the scoring of subnets on this machine, beside plain PyTorch."""
    names = suite.row_names(rows or ["evaluator"])
    setting = suite.named_setting(device, dtype, backend)
    progress, results = console(stderr=True), []
    for number, name in enumerate(names, 1):
        progress.print(f"Timing {name} ({number} of {len(names)})")
        results.append(suite.prepare(name, setting).run(rounds))
    machine = suite.machine(setting)
    if json:
        print_json({"format": FORMAT, "machine": machine, "rows": list(map(asdict, results))})
    else:
        print_sections(table(machine, results))
