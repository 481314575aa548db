"""`s4ext presets`"""

from typing import Annotated

import typer

from s4ext.cli import options
from s4ext.cli.output import print_json, print_sections, table
from s4ext.config.presets import presets as all_presets
from s4ext.errors import S4Error

_NOTE = (
    "The paper's presets run at 224 px and need --data FOLDER. Their start spaces, steps and "
    "schedules are ours, since the paper gives none. 's4ext presets NAME' prints one."
)


def presets(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Print this preset, to copy and edit.")
    ] = None,
    json: options.Json = False,
) -> None:
    """List the configs that come with s4ext, or print one."""
    known = all_presets()
    if name is not None and name not in known:
        raise S4Error(f"there is no preset {name}: 's4ext presets' lists them")
    if json:
        print_json({key: vars(own) for key, own in known.items() if name in (None, key)})
    elif name is not None:
        print(known[name].text, end="")
    else:
        listing = table("Presets", "Name", "What it runs")
        for key, preset in known.items():
            listing.add_row(key, preset.summary)
        print_sections(listing, _NOTE)
