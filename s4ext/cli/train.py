"""`s4ext train`"""

from pathlib import Path
from typing import Annotated

import typer

from s4ext.cli import options
from s4ext.cli.output import print_json, print_sections
from s4ext.errors import S4Error

_START_HELP = f"Go on from these weights, with their family and space. {options.SUPERNET_HELP}"
_SUBNET_HELP = f"Train one subnet, by the retrain settings. {options.SUBNETS_HELP}"


def train(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A folder for the weights.")],
    config: Annotated[
        str | None, typer.Argument(metavar="CONFIG", help=options.CONFIG_HELP)
    ] = None,
    data: options.Data = None,
    start: Annotated[Path | None, typer.Option(metavar="SUPERNET", help=_START_HELP)] = None,
    space: options.SpaceYaml = None,
    subnet: Annotated[Path | None, typer.Option(metavar="FILE", help=_SUBNET_HELP)] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    overrides: options.Overrides = None,
    rank_timeout: options.RankTimeout = options.RANK_TIMEOUT,
    json: options.Json = False,
) -> None:
    """Train the supernet of a config's space, or one subnet, and save it.

    Repeat the command to resume.
    """
    from s4ext.cli.launch import launched
    from s4ext.cli.origins import naming_origins
    from s4ext.config.schema import Config, TrainingConfig
    from s4ext.pipeline import files
    from s4ext.pipeline.commands import train_anew, train_further
    from s4ext.pipeline.migration import with_former_defaults
    from s4ext.pipeline.saved import open_supernet
    from s4ext.pipeline.wording import counted
    from s4ext.validation import validated

    _refuse_unused(overrides, is_subnet=subnet is not None, has_start=start is not None)
    flags, out = {"data": data, "seed": seed, "device": device}, out.expanduser()
    if start is None and (config is None or space is not None):
        raise S4Error("pass a CONFIG, or a supernet as --start (with --space if AutoFormer's)")
    if start and out.resolve() in (own := start.expanduser().resolve(), own.parent):
        raise S4Error(f"--start is in {out}, whose weights would be replaced: pass another --out")
    with launched(rank_timeout, out) as (ranks, progress):
        saved = ranks.from_first(lambda: start and open_supernet(start, space))
        defaults = saved.settings if saved else {}
        header = ranks.from_first(lambda: files.read_header(out / files.JOURNAL))
        with naming_origins(config, overrides, flags, defaults):
            with ranks.together():
                settings = options.load_settings(config, overrides, flags, defaults)
                settings = with_former_defaults(settings, header, None, has_start=bool(saved))
                unused = Config.model_fields.keys() - TrainingConfig.model_fields.keys()
                used = {name: value for name, value in settings.items() if name not in unused}
                loaded = validated(TrainingConfig, used) if saved else validated(Config, settings)
            if saved:
                result = train_further(loaded, saved, subnet, out, progress, ranks)
            else:
                assert isinstance(loaded, Config)
                result = train_anew(loaded, subnet, out, progress, ranks)
    if not ranks.is_first:
        return
    if json:
        print_json(result)
    else:
        epochs = result["epochs"]
        print_sections(
            f"The {result['trained']} is in {out}, after {counted(len(epochs), 'epoch')} and with "
            f"a last loss of {epochs[-1]['loss']:.3f}."
        )
    if result["failure"]:
        raise S4Error(f"{result['failure']}. The model is kept in {out}")


def _refuse_unused(overrides: list[str] | None, is_subnet: bool, has_start: bool) -> None:
    if is_subnet:
        options.refuse_unused(overrides, ["train"], "--subnet trains by the retrain settings")
    else:
        options.refuse_unused(overrides, ["retrain"], "a supernet trains by the train settings")
    if has_start:
        why = "--start brings its own weights, family and space"
        options.refuse_unused(overrides, ["pretrained", "family", "space"], why)
    why = "'s4ext train' scores and searches nothing"
    options.refuse_unused(overrides, ["explore", "search", "evaluate"], why)
