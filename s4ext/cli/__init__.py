"""The command line: one module a command.

A command imports its work when it runs, so that `--help` does not wait for torch.
"""

import atexit
import gc
import os
import sys
import warnings
from typing import Annotated

import typer

import s4ext
from s4ext.cli.bench import bench
from s4ext.cli.doctor import doctor
from s4ext.cli.evaluate import evaluate
from s4ext.cli.export import export
from s4ext.cli.output import complain, exit_status, show_warning
from s4ext.cli.predict import predict
from s4ext.cli.presets import presets
from s4ext.cli.profile import profile
from s4ext.cli.report import report
from s4ext.cli.run import run
from s4ext.cli.search import search
from s4ext.cli.shrink import shrink
from s4ext.cli.space import space
from s4ext.cli.train import train
from s4ext.errors import S4Error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(shrink)
app.command()(run)
app.command()(presets)
app.command()(space)
app.command()(train)
app.command()(evaluate)
app.command()(search)
app.command()(profile)
app.command()(predict)
app.command()(export)
app.command()(report)
app.command()(bench)
app.command()(doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"s4ext {s4ext.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Size-aware search for vision transformers. Try 's4ext run' for a demo."""
    command = context.invoked_subcommand
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if command not in ("shrink", "run", "train", "evaluate", "search") and is_launched:
        raise S4Error(f"'s4ext {command}' does not divide its work: run it without torchrun")


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # Or the exit's collection walks through all that torch has imported.
        atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            app(arguments, prog_name="s4ext")
    except (S4Error, OSError) as error:
        complain("error", str(error))
        sys.exit(exit_status(error))
    except (MemoryError, RuntimeError) as error:
        from s4ext.evaluation.retry import is_out_of_memory

        if isinstance(error, RuntimeError) and not is_out_of_memory(error):
            raise
        complain(
            "error",
            "out of memory: free some or raise the container's limit, and repeat the command; or "
            "use smaller images, batches or choices",
        )
        sys.exit(1)
