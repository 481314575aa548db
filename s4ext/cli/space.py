"""`s4ext space`"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from s4ext.cli import options
from s4ext.cli.output import complain, print_json, print_sections, table
from s4ext.errors import S4Error
from s4ext.pipeline import wording
from s4ext.times import time_text

if TYPE_CHECKING:
    from s4ext.config.schema import Config
    from s4ext.pretrained.pretrained import Pretrained
    from s4ext.space import Budget, Direction, SearchSpace, Subnet

FORMAT = 1

_WITHOUT_DATA = {"num_classes": 10, "in_chans": 3}
# Each further axis triples the neighbours.
_MOST_AXES_COMBINED = 4


def space(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help=options.CONFIG_HELP)],
    data: options.Data = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Show a space's sizes, its share within the budget, and its legal neighbours."""
    from s4ext.cli.bars import Bars
    from s4ext.cli.origins import naming_origins
    from s4ext.pipeline.latency import budget_here
    from s4ext.pipeline.preparation import beyond_weights, open_pretrained

    with naming_origins(config, overrides, {"data": data}):
        loaded = options.load_config(config, overrides, data=data)
        pretrained = open_pretrained(loaded)
        start = start_space(loaded, pretrained)
        with Bars() as progress:
            budget = budget_here(loaded, start, progress, moves=1)
        (print_json if json else _print)(
            _overview(start, budget, partial(beyond_weights, pretrained))
        )
        # After the figures, which help to mend a space that `s4ext run` would refuse.
        start.check_legal(budget)


def start_space(config: "Config", pretrained: "Pretrained | None") -> "SearchSpace":
    """For the config's data or, with a warning, for none."""
    from s4ext.pipeline.preparation import space_for, space_on_data

    if config.data is not None:
        return space_on_data(config, pretrained, config.data)
    start = space_for(config, pretrained, **_WITHOUT_DATA)
    taken = start.family.to_dict().keys() - config.family.keys()
    if guessed := [f"family.{k}={v}" for k, v in _WITHOUT_DATA.items() if k in taken]:
        complain("warning", f"with no --data, the sizes assume {' and '.join(guessed)}")
    return start


def _overview(
    space: "SearchSpace", budget: "Budget", rule_out: Callable[["SearchSpace"], str | None]
) -> dict[str, Any]:
    from s4ext.space.budget import RULES
    from s4ext.space.chain.table import Estimate

    def size(subnet: "Subnet") -> dict[str, int]:
        costs = (*space.family.costs, *budget.limits)
        return {cost: int(budget.count(space.family, subnet, cost)) for cost in costs}

    combines = sum(map(bool, space.steps.values())) <= _MOST_AXES_COMBINED
    neighbors = space.neighbors() if combines else _along_one_axis(space)
    legal: list[dict[str, Any]] = []
    ruled_out = []
    for direction, neighbor in neighbors.items():
        move = {"direction": dict(zip(space.axes, direction, strict=True))}
        if reason := rule_out(neighbor):
            ruled_out.append(move | {"reason": reason})
        elif neighbor.is_legal(budget):
            share = neighbor.share_within(budget)
            legal.append(move | {"center": size(neighbor.center), "share_within": share})
    share = space.share_within(budget)
    shares = [share, *(each["share_within"] for each in legal)]
    estimated = any(isinstance(each, Estimate) for each in shares)
    return {
        "format": FORMAT,
        "family": space.family.to_dict(),
        "space": dict(space.choices),
        "dimensions": {name: each.scope for name, each in space.family.declared.items()},
        "steps": space.steps,
        "subnets": space.num_subnets,
        "sizes": {rule: size(getattr(space, rule)) for rule in RULES},
        "budget": budget.to_dict(),
        **({"timed": True} if budget.latency_table else {}),
        "rule": budget.rule,
        "legal": space.is_legal(budget),
        "share_within": share,
        **({"shares_are_estimates": True} if estimated else {}),
        "combines_axes": combines,
        "neighbors": sorted(legal, key=lambda each: each["center"]["params"], reverse=True),
        "blocked": len(neighbors) - len(legal) - len(ruled_out),
        "ruled_out": ruled_out,
    }


def _along_one_axis(space: "SearchSpace") -> dict["Direction", "SearchSpace"]:
    neighbors = {}
    for axis, sign in (
        (axis, sign) for axis, step in space.steps.items() if step for sign in (-1, 1)
    ):
        direction = tuple(sign * (other == axis) for other in space.axes)
        with suppress(S4Error):
            neighbors[direction] = space.shifted(direction)
    return neighbors


def _print(described: dict[str, Any]) -> None:
    def percent(entry: dict[str, Any]) -> str:
        about = "about " if described.get("shares_are_estimates") else ""
        return f"{about}{100 * entry['share_within']:.3g}%"

    choices = table("Space", "Dimension", "Choices", "Step")
    for axis, step in described["steps"].items():
        name, block = wording.split_axis(axis)
        own = described["space"][name] if block is None else described["space"][name][block]
        choices.add_row(axis, wording.values_text(own), f"{step:g}" if step else "fixed")

    timed = "timed" in described
    costs = tuple(wording.cost_name(cost).capitalize() for cost in described["sizes"]["center"])
    sizes = table("Sizes", "Subnet", *costs, numeric=costs)
    for name, size in described["sizes"].items():
        sizes.add_row(
            name, *(time_text(n) if timed and k == "latency" else f"{n:,}" for k, n in size.items())
        )

    fit, count = table("Budget"), described["subnets"]
    fit.add_row("Limit", wording.budget_text(described["budget"], timed))
    fit.add_row("Subnets", f"{count:,}" if count < 10**12 else f"about 10^{len(str(count)) - 1}")
    fit.add_row("Within the budget", f"{percent(described)} of random draws")
    fit.add_row(
        "Legal", f"{'yes' if described['legal'] else 'no'}, by its {described['rule']} subnet"
    )

    legal, figures = described["neighbors"], ("Centre's parameters", "Within")
    built = len(legal) + described["blocked"] + len(described["ruled_out"])
    kind = "" if described["combines_axes"] else " along one axis"
    neighbors = table(
        f"Legal neighbours{kind}: {len(legal)} of {built}", "Move", *figures, numeric=figures
    )
    for each in legal:
        move = wording.move_text(each["direction"], described["dimensions"])
        neighbors.add_row(move, f"{each['center']['params']:,}", percent(each))
    print_sections(choices, sizes, fit, neighbors, *wording.ruled_out_lines(described))
