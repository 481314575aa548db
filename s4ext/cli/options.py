"""The options that commands share, and the config that they add up to."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from s4ext.errors import S4Error
from s4ext.pipeline import files

if TYPE_CHECKING:
    from s4ext.config.schema import Config

CONFIG_HELP = "A YAML file, or the name of a preset."
SUPERNET_HELP = "A supernet's folder, a run's folder, or an AutoFormer checkpoint."
SUBNETS_HELP = "A JSON file, or an AutoFormer YAML file with a RETRAIN block."

Data = Annotated[
    str | None,
    typer.Option("--data", metavar="FOLDER", help="The labelled images, or builtin:demo."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a setting, as in train.epochs=3. Repeatable."
    ),
]
NoLabels = Annotated[
    bool, typer.Option("--no-labels", help="Ignore labels, such as folders that are no classes.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int | None, typer.Option("--seed", metavar="N", help="Seeds all that is random.")]
Device = Annotated[
    str | None, typer.Option("--device", metavar="NAME", help="auto, cpu, cuda or cuda:N.")
]
Dtype = Annotated[
    str | None,
    typer.Option(
        "--dtype", metavar="NAME", help="Score subnets in auto, fp32, bf16, fp16 or int8."
    ),
]
RankTimeout = Annotated[
    float,
    typer.Option(
        "--rank-timeout",
        metavar="SECONDS",
        min=1,
        max=1e7,
        help="Under torchrun, the longest that one process waits for another.",
    ),
]
RANK_TIMEOUT = 1800
Split = Annotated[str, typer.Option("--split", metavar="NAME", help="val, test or train.")]
SavedSupernet = Annotated[Path, typer.Argument(metavar="SUPERNET", help=SUPERNET_HELP)]
SpaceYaml = Annotated[
    Path | None,
    typer.Option("--space", metavar="YAML", help="The YAML file of an AutoFormer checkpoint."),
]
Latency = Annotated[
    str | None,
    typer.Option(
        "--latency", metavar="TIME", help="The most time a call: 20ms, or 50% of the whole model's."
    ),
]
Runtime = Annotated[
    str | None,
    typer.Option("--runtime", metavar="NAME", help="What is timed: pytorch or onnxruntime."),
]
LatencyDtype = Annotated[
    str | None,
    typer.Option("--latency-dtype", metavar="NAME", help="The export that is timed: fp32 or int8."),
]
LatencyTableFile = Annotated[
    str | None,
    typer.Option("--latency-table", metavar="FILE", help="The times from 's4ext profile'."),
]


def load_settings(
    source: str | None,
    overrides: list[str] | None,
    flags: Mapping[str, object],
    defaults: dict[str, Any],
) -> dict[str, Any]:
    """Flags that were given come before `--set`, that before the file, and that before defaults."""
    from s4ext.config.reading import overridden, read_settings

    settings = defaults if source is None else defaults | read_settings(source)
    return overridden(settings, overrides or (), flags)


def model_folder(given: Path) -> Path:
    """A model's file stands for its folder."""
    return (given.parent if given.name == files.MODEL else given).expanduser()


def refuse_unused(overrides: list[str] | None, unused: Sequence[str], why: str) -> None:
    """A file may hold settings for other stages, but a `--set` is meant for this one."""
    for override in overrides or ():
        key = override.partition("=")[0].strip()
        if key.partition(".")[0] in unused:
            raise S4Error(f"--set {key} would have no effect: {why}")


def refuse_idle_target(
    settings: Mapping[str, Any], overrides: list[str] | None, *flags: object
) -> None:
    """`flags` are those that describe the target. Without a limit nothing is timed."""
    budget = settings.get("budget")
    if isinstance(budget, Mapping) and budget.get("latency") is not None:
        return
    refuse_unused(overrides, ["target"], "the budget has no latency")
    if any(flags):
        raise S4Error("a target needs a limit, such as --latency 20ms or 50%")


def load_config(source: str, overrides: list[str] | None, **flags: object) -> "Config":
    from s4ext.config.schema import Config
    from s4ext.validation import validated

    return validated(Config, load_settings(source, overrides, flags, {}))
