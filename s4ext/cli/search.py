"""`s4ext search`"""

from typing import Annotated

import typer

from s4ext.cli import options
from s4ext.cli.output import by_class_sections, candidates_table, print_json, print_sections

_PARAMS_HELP = "The most parameters, as in 150k or 30M. The default is the supernet's own budget."


def search(
    supernet: options.SavedSupernet,
    params: Annotated[str | None, typer.Option(metavar="SIZE", help=_PARAMS_HELP)] = None,
    macs: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most multiply-adds.")
    ] = None,
    latency: options.Latency = None,
    runtime: options.Runtime = None,
    latency_dtype: options.LatencyDtype = None,
    latency_table: options.LatencyTableFile = None,
    space: options.SpaceYaml = None,
    data: options.Data = None,
    split: options.Split = "val",
    seed: options.Seed = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    overrides: options.Overrides = None,
    rank_timeout: options.RankTimeout = options.RANK_TIMEOUT,
    json: options.Json = False,
) -> None:
    """Find a saved supernet's best subnet within a budget."""
    from s4ext.cli.launch import launched
    from s4ext.cli.origins import naming_origins
    from s4ext.config.digits import SCALES
    from s4ext.config.schema import ScoringConfig
    from s4ext.pipeline.commands import search_supernet
    from s4ext.pipeline.saved import open_supernet
    from s4ext.pipeline.wording import budget_text, latency_text, scored_on_text
    from s4ext.validation import validated

    flags = {"data": data, "seed": seed, "device": device, "evaluate.dtype": dtype}
    flags |= {"budget.params": params, "budget.macs": macs, "budget.latency": latency}
    flags |= {"target.runtime": runtime, "target.table": latency_table}
    flags["target.dtype"] = latency_dtype
    with launched(rank_timeout) as (ranks, progress):
        saved = ranks.from_first(lambda: open_supernet(supernet, space))
        with naming_origins(None, overrides, flags, saved.settings):
            with ranks.together():
                settings = options.load_settings(None, overrides, flags, saved.settings)
                config = validated(ScoringConfig, settings)
                options.refuse_idle_target(
                    settings, overrides, runtime, latency_dtype, latency_table
                )
            result = search_supernet(saved, config, split, progress, ranks)
    if not ranks.is_first:
        return
    if json:
        print_json(result)
    else:
        best, images, scale = result["best"], result["images"], SCALES[result["metric"]]
        timed = [latency_text(result["latency"])] if "latency" in result else []
        budget = budget_text(result["budget"], bool(timed))
        print_sections(
            candidates_table(f"Best subnet: {budget}", [best], images),
            *timed,
            *by_class_sections("Accuracy by class", result | best, result["class_names"]),
            f"{scored_on_text(result)} Its {scale.name} of {scale.text(best['score'], images)} is "
            "the best of many, so it flatters the subnet.",
        )
