"""`s4ext bench`"""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from s4ext.cli import options
from s4ext.cli.output import complain, console, print_json, print_sections
from s4ext.errors import S4Error

FORMAT = 1

_ROWS_HELP = (
    "Rows, or the groups evaluator (the default), families, operators, compiled, graphed. "
    "Or peers, which races other engines on small-one and small-random, or on the one named."
)
_DTYPE_HELP = "auto, bf16, fp16, fp32 or int8. For peers, several with commas: auto is all."
_ENGINES_HELP = "For peers: some of onnxruntime, openvino, tensorrt and pytorch, with commas."


def _listed(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _race(rows: list[str], engines: list[str], dtype: str, json: bool, **setting: Any) -> None:
    from s4ext.bench.peers import suite
    from s4ext.bench.peers.table import sections

    types = [] if dtype == "auto" else _listed(dtype)
    report = suite.run(rows, engines, types, **setting, say=console(stderr=True).print)
    if json:
        print_json({"format": FORMAT} | asdict(report))
    else:
        print_sections(*sections(report))
    if failed := dict.fromkeys(failure.engine for failure in report.failures):
        complain("error", f"{', '.join(failed)} failed, so the ratios may leave out the fastest")
        raise typer.Exit(1)


def bench(
    rows: Annotated[list[str] | None, typer.Argument(help=_ROWS_HELP, show_default=False)] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, typer.Option(help=_DTYPE_HELP)] = "auto",
    backend: Annotated[str, typer.Option(help="native, triton, torch or auto.")] = "native",
    rounds: Annotated[int, typer.Option(min=1, help="How often each side is timed.")] = 3,
    engines: Annotated[str | None, typer.Option(help=_ENGINES_HELP, show_default=False)] = None,
    shapes: Annotated[
        bool, typer.Option("--shapes", help="Time every back end on each shape of call instead.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Time the scoring of subnets on this machine, beside plain PyTorch or other engines."""
    if shapes and rows:
        raise S4Error("--shapes times shapes in place of rows: give it alone, or the rows alone")
    if shapes and dtype == "int8":
        raise S4Error("--shapes compares back ends, and only the native one runs in int8")
    if rows and "peers" in rows:
        named = [] if engines is None else _listed(engines)
        rows = [name for name in rows if name != "peers"]
        return _race(rows, named, dtype, json, device=device, backend=backend, rounds=rounds)
    if engines is not None:
        raise S4Error("--engines chooses among the peers: run `s4ext bench peers --engines ...`")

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
    names, results = suite.row_names(rows or ["evaluator"], setting), []
    for number, name in enumerate(names, 1):
        progress.print(f"Timing {name} ({number} of {len(names)})")
        results.append(suite.prepare(name, setting).run(rounds))
    if json:
        print_json({"format": FORMAT, "machine": machine, "rows": list(map(asdict, results))})
    else:
        print_sections(table(machine, results))
