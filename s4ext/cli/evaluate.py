"""`s4ext evaluate`"""

import sys
from csv import DictWriter
from pathlib import Path
from typing import Annotated, Any

import typer

from s4ext.cli import options
from s4ext.cli.output import by_class_sections, candidates_table, print_json, print_sections
from s4ext.errors import S4Error

_RANDOM_HELP = "Draw this many subnets, within any budget.* given by --set."


def evaluate(
    supernet: options.SavedSupernet,
    subnets: Annotated[Path | None, typer.Option(metavar="FILE", help=options.SUBNETS_HELP)] = None,
    random: Annotated[int | None, typer.Option(metavar="N", min=1, help=_RANDOM_HELP)] = None,
    space: options.SpaceYaml = None,
    data: options.Data = None,
    split: options.Split = "val",
    seed: options.Seed = None,
    device: options.Device = None,
    overrides: options.Overrides = None,
    rank_timeout: options.RankTimeout = options.RANK_TIMEOUT,
    json: options.Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print the result as CSV.")] = False,
) -> None:
    """Score subnets with the weights that they inherit from a saved supernet."""
    if (subnets is None) == (random is None):
        raise S4Error("pass either --subnets FILE or --random N")
    if json and csv:
        raise S4Error("pass either --json or --csv, not both")
    options.refuse_unused(overrides, ["search"], "it is for 's4ext search'")
    if subnets is not None:
        options.refuse_unused(overrides, ["budget"], "a budget only limits what --random draws")

    from s4ext.cli.launch import launched
    from s4ext.cli.origins import naming_origins
    from s4ext.config.schema import ScoringConfig
    from s4ext.config.subnet_file import read_subnets
    from s4ext.pipeline.commands import evaluate_subnets
    from s4ext.pipeline.saved import open_supernet
    from s4ext.pipeline.wording import scored_on_text
    from s4ext.validation import validated

    flags = {"data": data, "seed": seed, "device": device}
    with launched(rank_timeout) as (ranks, progress):
        saved = ranks.from_first(lambda: open_supernet(supernet, space))
        defaults: dict[str, Any] = saved.settings | {"budget": {}}
        network = saved.supernet
        with ranks.together():
            settings = options.load_settings(None, overrides, flags, defaults)
            config = validated(ScoringConfig, settings)
        chosen = ranks.from_first(
            lambda: (
                read_subnets(subnets, network.steps)
                if subnets
                else list(network.space.sample(random or 0, config.seed, config.budget.build()))
            )
        )
        with naming_origins(None, overrides, flags, defaults):
            result = evaluate_subnets(saved, config, chosen, split, progress, ranks)
    if not ranks.is_first:
        return
    if json:
        print_json(result)
    elif csv:
        _print_csv(result["subnets"], result["baseline"])
    else:
        rows = result["subnets"]
        best = max(rows, key=lambda row: row["accuracy"])
        title = "Accuracy by class" if len(rows) == 1 else "The most accurate subnet, by class"
        print_sections(
            candidates_table("Inherited accuracy", rows, result["images"]),
            *by_class_sections(title, result | best, result["class_names"]),
            scored_on_text(result),
        )


def _print_csv(scored: list[dict[str, Any]], baseline: float) -> None:
    def cell(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return " ".join("nan" if own is None else str(own) for own in value)

    def flat(subnet: dict[str, Any], **figures: Any) -> dict[str, Any]:
        cells = subnet | figures | {"baseline": baseline}
        return {name: cell(value) for name, value in cells.items()}

    rows = [flat(**row) for row in scored]
    writer = DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
