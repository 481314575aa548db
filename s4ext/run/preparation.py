"""Turns a config into the objects of a run, and refuses what would fail later on."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from s4ext.data.demo import DEMO
from s4ext.data.load import classes_and_channels
from s4ext.devices import named_device, named_dtype
from s4ext.errors import BackendError, S4Error
from s4ext.ops import library
from s4ext.run.config import Config
from s4ext.search.gradient import check_gradient_arguments
from s4ext.space import Budget, SearchSpace

# A float32 weight, its gradient and AdamW's two moments.
_TRAINING_BYTES_A_PARAMETER = 16


@dataclass(frozen=True)
class Setup:
    config: Config
    data: str
    space: SearchSpace
    budget: Budget
    device: torch.device
    backend: str
    dtype: torch.dtype

    def resolved(self) -> dict[str, Any]:
        """The config with every default filled in, in one spelling. It reads back as itself."""
        settings = self.config.model_dump(exclude={"retrain": {"sampling"}})
        family = self.space.family.to_dict()
        return settings | {"data": self.data, "family": family, "space": self.space.to_dict()}


def set_up(config: Config) -> Setup:
    """Everything that can be checked without decoding the images."""
    if config.data is None:
        raise S4Error(f"there are no images to run on: pass --data FOLDER, or --data {DEMO}")
    space, budget = space_on_data(config, config.data, ("train", "test")), config.budget.build()
    space.check_legal(budget)
    check_gradient_arguments(space, config.explore.samples, config.explore.estimator)
    device = named_device(config.device)
    _check_memory(space, device)
    # "auto" reads a clock, and on a CPU a seed should repeat a run exactly.
    backend = config.evaluate.backend or ("native" if device.type == "cpu" else "auto")
    dtype = named_dtype(config.evaluate.dtype) or library.fastest_dtype(device)
    if backend == "native" and (obstacle := library.why_unsupported(device, dtype)):
        raise BackendError(f"{obstacle}. --set evaluate.backend=torch runs anywhere")
    data = DEMO if config.data == DEMO else str(Path(config.data).expanduser().resolve())
    return Setup(config, data, space, budget, device, backend, dtype)


def space_on_data(config: Config, data: str, splits: tuple[str, ...] = ()) -> SearchSpace:
    """The start space, for the classes and channels of this data."""
    classes, channels = classes_and_channels(data, splits)
    family = config.build_family(num_classes=classes, in_chans=channels)
    if family.num_classes != classes:
        raise S4Error(
            f"family.num_classes is {family.num_classes}, but {data} has {classes} classes: "
            "leave it out, and the data sets it"
        )
    if family.in_chans not in (1, 3):
        raise S4Error(f"family.in_chans is 1 or 3 for image files, not {family.in_chans}")
    return config.space.build(family)


def _check_memory(space: SearchSpace, device: torch.device) -> None:
    params = int(space.family.count_params(space.largest))
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (needed := params * _TRAINING_BYTES_A_PARAMETER) > memory:
        raise S4Error(
            f"training the supernet's {params:,} parameters takes over {needed / 2**30:.1f} GiB, "
            f"and {device} has {memory / 2**30:.1f} GiB: lower the space's largest choices"
        )
