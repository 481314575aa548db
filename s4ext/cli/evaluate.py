"""`s4ext evaluate`"""

import sys
from collections.abc import Mapping
from csv import DictWriter
from pathlib import Path
from typing import Annotated, Any

import typer

from s4ext.cli import options
from s4ext.cli.output import by_class_sections, candidates_table, print_json, print_sections, table
from s4ext.errors import S4Error
from s4ext.pipeline import files

_SOURCE_HELP = f"A run's folder, for its final model. For subnets: {options.SUPERNET_HELP}"
_SPLIT_HELP = "val, test or train. By default val for subnets, and test for a final model."
_RANDOM_HELP = "Draw this many subnets, within any budget.* given by --set."


def evaluate(
    supernet: Annotated[Path, typer.Argument(metavar="SOURCE", help=_SOURCE_HELP)],
    subnets: Annotated[Path | None, typer.Option(metavar="FILE", help=options.SUBNETS_HELP)] = None,
    random: Annotated[int | None, typer.Option(metavar="N", min=1, help=_RANDOM_HELP)] = None,
    space: options.SpaceYaml = None,
    data: options.Data = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help=_SPLIT_HELP)] = None,
    no_labels: options.NoLabels = False,
    seed: options.Seed = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    overrides: options.Overrides = None,
    rank_timeout: options.RankTimeout = options.RANK_TIMEOUT,
    json: options.Json = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print the result as CSV.")] = False,
) -> None:
    """Score a run's final model, or subnets with the weights that they inherit from a supernet."""
    if json and csv:
        raise S4Error("pass either --json or --csv, not both")
    flags = {"data": data, "seed": seed, "device": device, "evaluate.dtype": dtype}
    folder = options.model_folder(supernet)
    is_supernet = folder.is_file() or (folder / files.SUPERNET).exists()
    if (subnets, random, space) == (None, None, None) and not is_supernet:
        why = "a final model is scored as its users run it"
        options.refuse_unused(overrides, ["search", "budget", "evaluate"], why)
        if dtype is not None:
            raise S4Error(f"--dtype would have no effect: {why}")
        result = _of_model(folder, overrides, flags, split, no_labels, rank_timeout)
        if result and json:
            print_json(result)
        elif result:
            _print_model(result, csv)
        return
    if (subnets is None) == (random is None):
        raise S4Error("pass either --subnets FILE or --random N, or a folder with a final model")
    if no_labels:
        raise S4Error("subnets are scored by their accuracy: leave --no-labels out")
    options.refuse_unused(overrides, ["search"], "it is for 's4ext search'")
    if subnets is not None:
        options.refuse_unused(overrides, ["budget"], "a budget only limits what --random draws")

    from s4ext.cli.launch import launched
    from s4ext.cli.origins import naming_origins
    from s4ext.config.schema import ScoringConfig
    from s4ext.config.subnet_file import read_subnets
    from s4ext.pipeline.commands import evaluate_subnets
    from s4ext.pipeline.latency import budget_here
    from s4ext.pipeline.saved import open_supernet
    from s4ext.pipeline.wording import scored_on_text
    from s4ext.space import Subnet
    from s4ext.validation import validated

    with launched(rank_timeout) as (ranks, progress):
        saved = ranks.from_first(lambda: open_supernet(supernet, space))
        defaults: dict[str, Any] = saved.settings | {"budget": {}}
        network = saved.supernet
        with ranks.together():
            settings = options.load_settings(None, overrides, flags, defaults)
            config = validated(ScoringConfig, settings)

        def drawn() -> list[Subnet]:
            budget = budget_here(config, network.space, progress)
            return list(network.space.sample(random or 0, config.seed, budget))

        chosen = ranks.from_first(
            lambda: read_subnets(subnets, network.steps) if subnets else drawn()
        )
        with naming_origins(None, overrides, flags, defaults):
            result = evaluate_subnets(saved, config, chosen, split or "val", progress, ranks)
    if not ranks.is_first:
        return
    if json:
        print_json(result)
    elif csv:
        shared = {name: result[name] for name in ("baseline", "dtype")}
        _print_csv([row | shared for row in result["subnets"]])
    else:
        rows = result["subnets"]
        best = max(rows, key=lambda row: row["accuracy"])
        title = "Accuracy by class" if len(rows) == 1 else "The most accurate subnet, by class"
        print_sections(
            candidates_table("Inherited accuracy", rows, result["images"]),
            *by_class_sections(title, result | best, result["class_names"]),
            scored_on_text(result),
        )


def _of_model(
    folder: Path,
    overrides: list[str] | None,
    flags: Mapping[str, object],
    split: str | None,
    no_labels: bool,
    rank_timeout: float,
) -> dict[str, Any] | None:
    """None on the ranks after the first."""
    from s4ext.cli.launch import launched
    from s4ext.config.schema import ScoringConfig
    from s4ext.pipeline.final_model import evaluate_model
    from s4ext.validation import validated

    with launched(rank_timeout) as (ranks, progress):
        header = ranks.from_first(lambda: files.read_header(folder / files.JOURNAL))
        own = header["config"] if header else {}
        with ranks.together():
            defaults = {name: own[name] for name in ("data", "seed") if name in own}
            config = validated(
                ScoringConfig, options.load_settings(None, overrides, flags, defaults)
            )
        labels = not no_labels and (config.data != own.get("data") or own.get("labels", True))
        result = evaluate_model(folder, config, split, labels, progress, ranks)
    return result if ranks.is_first else None


def _print_model(result: dict[str, Any], as_csv: bool) -> None:
    from s4ext.config.digits import percent, percent_and_error
    from s4ext.pipeline.wording import scored_on_text

    if as_csv:
        return _print_csv([{k: own for k, own in result.items() if k != "class_names"}])
    made, images, classes = table("The final model"), result["images"], []
    made.add_row("Size", f"{result['params']:,} parameters, {result['macs']:,} multiply-adds")
    if result["accuracy"] is not None:
        made.add_row(
            "Accuracy", percent_and_error(result["accuracy"], result["standard_error"], images)
        )
        classes = by_class_sections("Accuracy by class", result, result["class_names"])
    if result["agreement"] is not None:
        made.add_row("Agreement with the original", percent(result["agreement"], images))
    if result["divergence"] is not None:
        made.add_row("Divergence from the original", f"{result['divergence']:z.3f}")
    print_sections(made, *classes, scored_on_text(result))


def _print_csv(scored: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return " ".join("nan" if own is None else str(own) for own in value)

    def flat(subnet: dict[str, Any], **figures: Any) -> dict[str, Any]:
        cells = subnet | figures
        return {name: cell(value) for name, value in cells.items()}

    rows = [flat(**row) for row in scored]
    writer = DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
