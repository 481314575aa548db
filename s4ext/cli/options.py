"""The options that commands share, and the config that they add up to."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from s4ext.run.config import Config

CONFIG_HELP = "A YAML file, or the name of a preset."

Data = Annotated[
    str | None,
    typer.Option("--data", metavar="FOLDER", help="A folder of Parquet files, or builtin:demo."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a setting, as in train.epochs=3. Repeatable."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def load_config(source: str, overrides: list[str] | None, **flags: object) -> "Config":
    """Flags that were given come before `--set`, and that comes before the file."""
    from s4ext.run.config import Config
    from s4ext.run.config_file import read_settings
    from s4ext.run.validation import validated

    settings = read_settings(source, overrides or ())
    settings |= {name: value for name, value in flags.items() if value is not None}
    return validated(Config, settings)
