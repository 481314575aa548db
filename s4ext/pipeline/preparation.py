"""Turns a config into the objects of a run, and refuses what would fail later on."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from s4ext.config.schema import CommonConfig, Config, EvaluateConfig
from s4ext.data.demo import DEMO
from s4ext.data.load import classes_and_channels
from s4ext.devices import named_dtype
from s4ext.errors import BackendError, BudgetError, S4Error
from s4ext.evaluation import contenders
from s4ext.families import Family
from s4ext.ops import library
from s4ext.pipeline.journal import Record
from s4ext.pipeline.preflight import check_memory
from s4ext.pretrained.pretrained import Pretrained
from s4ext.ranks import ALONE, Ranks
from s4ext.search.gradient import check_gradient_arguments
from s4ext.space import Budget, SearchSpace


@dataclass(frozen=True)
class Setup:
    config: Config
    data: str
    space: SearchSpace
    budget: Budget
    device: torch.device
    backend: str
    dtype: torch.dtype
    pretrained: Pretrained | None
    ranks: Ranks

    def borrowed_weights(self) -> str | None:
        """A digest of the pretrained model or the backbone, if the run has either."""
        source = self.pretrained or self.space.family.front_end(self.space.largest)
        return None if source is None else source.digest.hex()

    def resolved(self) -> dict[str, Any]:
        """The config with every default filled in, in one spelling. It reads back as itself."""
        settings = self.config.model_dump(exclude={"retrain": {"sampling"}})
        family = self.space.family.to_dict()
        settings |= {"data": self.data, "family": family, "space": self.space.to_dict()}
        if self.config.pretrained:
            settings["pretrained"] = _absolute(self.config.pretrained)
        # As the journal will hold it, with lists for tuples.
        return json.loads(json.dumps(settings))


def set_up(
    config: Config,
    splits: tuple[str, ...] = ("train", "test"),
    ranks: Ranks = ALONE,
    format_1: Record | None = None,
) -> Setup:
    """Everything that can be checked without decoding the images.

    `format_1` is the header of a run of that format, whose data may now read in another way.
    """
    data, pretrained = data_source(config), open_pretrained(config)
    space, budget = space_on_data(config, pretrained, data, splits, format_1), config.budget.build()
    try:
        space.check_legal(budget)
    except BudgetError as error:
        classes, size = space.family.num_classes, space.family.image_size
        raise BudgetError(
            f"{error}. Sizes are for the data's {classes:,} classes, at {size} px"
        ) from None
    check_gradient_arguments(space, config.explore.samples, config.explore.estimator)
    device = ranks.device(config.device)
    check_memory(space, device)
    backend, dtype = backend_and_dtype(config.evaluate, device)
    return Setup(config, data, space, budget, device, backend, dtype, pretrained, ranks)


def data_source(config: CommonConfig) -> str:
    if config.data is None:
        raise S4Error(f"there are no images to run on: pass --data FOLDER, or --data {DEMO}")
    return _absolute(config.data)


def _absolute(source: str) -> str:
    """Names, such as the demo's or a timm model's, are no paths."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def backend_and_dtype(settings: EvaluateConfig, device: torch.device) -> tuple[str, torch.dtype]:
    # "auto" reads a clock, and on a CPU a seed should repeat a run exactly.
    backend = settings.backend or ("native" if device.type == "cpu" else "auto")
    dtype = named_dtype(settings.dtype) or library.fastest_dtype(device)
    if backend != "auto" and (obstacle := contenders.why_unsupported(backend, device, dtype)):
        raise BackendError(f"{obstacle}. --set evaluate.backend=torch runs anywhere")
    return backend, dtype


def open_pretrained(config: Config) -> Pretrained | None:
    return None if config.pretrained is None else Pretrained(config.pretrained)


def beyond_weights(pretrained: Pretrained | None, space: SearchSpace) -> str | None:
    """Why the pretrained weights cannot fill this space's supernet, if they cannot."""
    for name, limit in pretrained.limits.items() if pretrained else ():
        if (largest := space.choices[name][-1]) > limit:
            return f"{name} {largest:g} is past the {limit:g} of the pretrained weights"
    return None


def space_for(config: Config, pretrained: Pretrained | None, **from_data: int) -> SearchSpace:
    """The start space. Pretrained weights decide the family, and any dimension that is left out."""
    if pretrained is None:
        return config.space.build(config.build_family(**from_data))
    family = _pretrained_family(config, pretrained, from_data["num_classes"])
    space = config.space.build(family, **pretrained.limits)
    if reason := beyond_weights(pretrained, space):
        raise S4Error(f"{reason}: lower the space's choices")
    return space


def space_on_data(
    config: Config,
    pretrained: Pretrained | None,
    data: str,
    splits: tuple[str, ...] = (),
    format_1: Record | None = None,
) -> SearchSpace:
    """The start space, for the classes and channels of this data."""
    if format_1:
        classes, channels = len(format_1["class_names"]), format_1["config"]["family"]["in_chans"]
    else:
        classes, channels = classes_and_channels(data, splits)
    space = space_for(config, pretrained, num_classes=classes, in_chans=channels)
    family = space.family
    if family.num_classes != classes:
        raise S4Error(
            f"{data} has {classes} classes, and the config's num_classes is {family.num_classes}: "
            "pass the data that it is for, or use a config that leaves the number to the data"
        )
    if family.in_chans not in (1, 3):
        owner = "family.in_chans" if "in_chans" in config.family else "the pretrained model"
        raise S4Error(f"{owner} asks for {family.in_chans} channels, and images have 1 or 3")
    return space


def _pretrained_family(config: Config, pretrained: Pretrained, classes: int) -> Family:
    wanted = config.build_family(**pretrained.family(num_classes=classes).to_dict())
    family = pretrained.family(num_classes=wanted.num_classes, image_size=wanted.image_size)
    for name, value in family.to_dict().items():
        if (given := wanted.to_dict().get(name)) != value:
            raise S4Error(
                f"family.{name} is {given}, but {config.pretrained} has {value}: leave it out"
            )
    return family
