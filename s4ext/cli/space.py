"""`s4ext space`"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from s4ext.cli import options
from s4ext.cli.origins import naming_origins
from s4ext.cli.output import complain, print_json, print_sections, table
from s4ext.pipeline.wording import budget_text, move_text, ruled_out_lines, values_text

if TYPE_CHECKING:
    from s4ext.config.schema import Config

_WITHOUT_DATA = {"num_classes": 10, "in_chans": 3}


def space(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help=options.CONFIG_HELP)],
    data: options.Data = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Show a space's sizes, its share within the budget, and its legal neighbours."""
    with naming_origins(config, overrides, {"data": data}):
        _show(options.load_config(config, overrides, data=data), json)


def _show(loaded: "Config", json: bool) -> None:
    from s4ext.pipeline.overview import overview
    from s4ext.pipeline.preparation import beyond_weights, open_pretrained, space_for, space_on_data

    pretrained = open_pretrained(loaded)
    if loaded.data is not None:
        start = space_on_data(loaded, pretrained, loaded.data)
    else:
        start = space_for(loaded, pretrained, **_WITHOUT_DATA)
        taken = start.family.to_dict().keys() - loaded.family.keys()
        if guessed := [f"family.{k}={v}" for k, v in _WITHOUT_DATA.items() if k in taken]:
            complain("warning", f"with no --data, the sizes assume {' and '.join(guessed)}")
    budget = loaded.budget.build()
    described = overview(start, budget, partial(beyond_weights, pretrained))
    if json:
        print_json(described)
    else:
        _print(described)
    # After the figures, which help to mend a space that `s4ext run` would refuse.
    start.check_legal(budget)


def _print(described: dict[str, Any]) -> None:
    choices = table("Space", "Dimension", "Choices", "Step")
    for name, step in described["steps"].items():
        choices.add_row(
            name, values_text(described["space"][name]), f"{step:g}" if step else "fixed"
        )

    figures = ("Parameters", "Multiply-adds")
    sizes = table("Sizes", "Subnet", *figures, numeric=figures)
    for name, size in described["sizes"].items():
        sizes.add_row(name, f"{size['params']:,}", f"{size['macs']:,}")

    fit, count = table("Budget"), described["subnets"]
    fit.add_row("Limit", budget_text(described["budget"]))
    fit.add_row("Subnets", f"{count:,}" if count < 10**12 else f"about 10^{len(str(count)) - 1}")
    fit.add_row("Within the budget", f"{100 * described['share_within']:.3g}% of random draws")
    fit.add_row(
        "Legal", f"{'yes' if described['legal'] else 'no'}, by its {described['rule']} subnet"
    )

    legal, figures = described["neighbors"], ("Centre's parameters", "Within")
    built = len(legal) + described["blocked"] + len(described["ruled_out"])
    title = f"Legal neighbours: {len(legal)} of {built}"
    neighbors = table(title, "Move", *figures, numeric=figures)
    for each in legal:
        share = f"{100 * each['share_within']:.3g}%"
        neighbors.add_row(move_text(each["direction"]), f"{each['center']['params']:,}", share)
    print_sections(choices, sizes, fit, neighbors, *ruled_out_lines(described))
