"""Turns a config into the objects of a run, and refuses what would fail later on."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from s4ext.config.schema import CommonConfig, Config, EvaluateConfig, Section
from s4ext.data import Data
from s4ext.data.demo import DEMO
from s4ext.data.load import Undivided, classes_and_channels, decode_data
from s4ext.data.target import Target
from s4ext.devices import named_dtype, total_bytes
from s4ext.errors import BackendError, BudgetError, S4Error
from s4ext.evaluation.backend import default_backend, why_refused
from s4ext.families import Family, Swin, ViT
from s4ext.geometry import CENTRAL_SQUARE, Geometry
from s4ext.latency import LatencyTable
from s4ext.ops import library
from s4ext.pipeline.files import Record
from s4ext.pipeline.folder import stated_options
from s4ext.pipeline.latency import given_table
from s4ext.pipeline.progress import Progress
from s4ext.preprocessing import Preprocessing
from s4ext.pretrained.pretrained import Pretrained
from s4ext.ranks import ALONE, Ranks
from s4ext.search.gradient import check_gradient_arguments
from s4ext.space import Budget, SearchSpace, Subnet
from s4ext.training.batches import divided_batch
from s4ext.training.recipe import Recipe

# A float32 weight, its gradient and AdamW's two moments.
_TRAINING_BYTES_A_PARAMETER = 16
_GIB = 1 << 30


@dataclass(frozen=True)
class Setup:
    config: Config
    data: Any
    """Anything that `load_data` takes."""
    space: SearchSpace
    budget: Budget
    """Without a measured latency, which `Stages` adds."""
    device: torch.device
    backend: str
    dtype: torch.dtype
    pretrained: Pretrained | None
    ranks: Ranks
    latency_table: LatencyTable | None = None
    """That of the file `target.table`."""

    def borrowed_weights(self, begun: Record | None = None) -> str | None:
        """A digest of the pretrained model or the backbone, if the run has either.

        `begun` is the run's header. One of an earlier release keeps its digest of weights alone.
        """
        if self.pretrained:
            is_older = begun and begun["weights"] == (bare := self.pretrained.digest.hex())
            return bare if is_older else pretrained_digest(self.pretrained)
        backbone = self.space.family.front_end(self.space.largest)
        return None if backbone is None else backbone.digest.hex()

    def check_supernet(self) -> None:
        """Raise `S4Error` if single subnets of the space can be trained, but no supernet."""
        if getattr(self.space.family, "cuts_keys", False) and not self.pretrained:
            raise S4Error(
                "a supernet with space.key_dim starts from pretrained weights: set pretrained, "
                "or leave key_dim out"
            )

    def resolved(self) -> Record:
        return resolved(self.config, self.space)

    def load(self, progress: Progress, format_1: Record | None = None) -> Data:
        """With the header of a run of `format_1`, the squares and the splits that it began with."""
        family, seed = self.space.family, self.config.seed
        if format_1 is None:
            geometry = self.pretrained.preprocessing.geometry if self.pretrained else None
            return load_for(family, self.data, seed, progress, geometry)
        target = Target(family.in_chans, family.image_size, CENTRAL_SQUARE)
        images = decoded(family, target, format_1["class_names"], progress, self.data, True)
        return images.divided(seed, as_format_1=True)


def resolved(config: Section, space: SearchSpace | None = None) -> Record:
    """The config with every default filled in, in one spelling. It reads back as itself."""
    settings = config.model_dump(exclude={"retrain": {"sampling"}})
    settings |= {
        key: _absolute(settings[key])
        for key in ("data", "pretrained", "model")
        if settings.get(key)
    }
    if table := settings.get("target", {}).get("table"):
        settings["target"]["table"] = _absolute(table)
    if space:
        settings |= {"family": space.family.to_dict(), "space": space.to_dict()}
    # As the journal will hold it, with lists for tuples.
    return dict(json.loads(json.dumps(settings)))


def set_up(
    config: Config,
    splits: tuple[str, ...] = ("train", "test"),
    ranks: Ranks = ALONE,
    format_1: Record | None = None,
    data: Any = None,
) -> Setup:
    """Everything that can be checked without decoding the images.

    `format_1` is the header of a run of that format, whose data may now read in another way.
    `data` takes the place of the config's.
    """
    data, pretrained = data_source(config) if data is None else data, open_pretrained(config)
    space, budget = space_on_data(config, pretrained, data, splits, format_1), config.budget.build()
    check_legal(space, budget)
    check_gradient_arguments(space, config.explore.samples, config.explore.estimator)
    device = ranks.device(config.device)
    check_memory(space, device)
    backend, dtype = backend_and_dtype(config.evaluate, device)
    table = given_table(config.target, space, config.explore.moves) if config.budget.timed else None
    return Setup(config, data, space, budget, device, backend, dtype, pretrained, ranks, table)


def check_legal(space: SearchSpace, budget: Budget) -> None:
    try:
        space.check_legal(budget)
    except BudgetError as error:
        classes, size = space.family.num_classes, space.family.image_size
        raise BudgetError(
            f"{error}. Sizes are for the data's {classes:,} classes, at {size} px"
        ) from None


def data_source(config: CommonConfig) -> str:
    if config.data is None:
        raise S4Error(f"there are no images to run on: pass --data FOLDER, or --data {DEMO}")
    return _absolute(config.data)


def _absolute(source: str) -> str:
    """Names, such as the demo's or a timm model's, are no paths."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


def backend_for(settings: EvaluateConfig, device: torch.device) -> str:
    """The default does not follow the type: one that our kernels lack is refused."""
    return settings.backend or default_backend(device, torch.float32)


def backend_and_dtype(settings: EvaluateConfig, device: torch.device) -> tuple[str, torch.dtype]:
    """The type is that of reported scores. int8 only screens, beside the fastest float type."""
    backend = backend_for(settings, device)
    dtype = named_dtype(settings.dtype) or library.fastest_dtype(device)
    is_int8 = dtype == torch.int8
    if obstacle := why_refused(backend, device, dtype):
        fix = "dtype=auto takes a float type" if is_int8 else "backend=torch runs anywhere"
        raise BackendError(f"{obstacle}. --set evaluate.{fix}")
    return backend, library.fastest_dtype(device) if is_int8 else dtype


def open_pretrained(config: Config) -> Pretrained | None:
    return None if config.pretrained is None else Pretrained(config.pretrained)


def pretrained_digest(pretrained: Pretrained) -> str:
    """Its labels, options or processor may be corrected while the weights stay the same."""
    own, options = pretrained.preprocessing, stated_options(pretrained.family(num_classes=1))
    about = options, pretrained.class_names, own.image_size, own.mean, own.std
    text = json.dumps([about, astuple(own.geometry)], sort_keys=True)
    return hashlib.sha256(pretrained.digest + text.encode()).hexdigest()


def beyond_weights(pretrained: Pretrained | None, space: SearchSpace) -> str | None:
    """Why the pretrained weights cannot fill this space's supernet, if they cannot."""
    return pretrained.excess(space) if pretrained else None


def space_for(config: Config, pretrained: Pretrained | None, **from_data: int) -> SearchSpace:
    """The start space. Pretrained weights decide the family, and any dimension that is left out."""
    if pretrained is None:
        return config.space.build(config.build_family(**from_data))
    family = _pretrained_family(config, pretrained, from_data["num_classes"])
    space = pretrained.completed(family, config.space.model_dump(exclude_none=True))
    if reason := beyond_weights(pretrained, space):
        raise S4Error(f"{reason}: lower the space's choices")
    pretrained.check_refittable(space)
    return space


def space_on_data(
    config: Config,
    pretrained: Pretrained | None,
    data: Any,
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
            f"{_named(data)} has {classes} classes, and the config's num_classes is "
            f"{family.num_classes}: "
            "pass the data that it is for, or use a config that leaves the number to the data"
        )
    if family.in_chans not in (1, 3):
        owner = "family.in_chans" if "in_chans" in config.family else "the pretrained model"
        raise S4Error(f"{owner} asks for {family.in_chans} channels, and images have 1 or 3")
    return space


def _pretrained_family(config: Config, pretrained: Pretrained, classes: int) -> ViT | Swin:
    if config.family.get("by_stage"):
        raise S4Error(
            f"the weights of {config.pretrained} cannot fill a family by_stage: leave that out, "
            "and give num_heads and mlp_channels a list for each block"
        )
    if config.family.get("stem_channels"):
        raise S4Error(
            f"{config.pretrained} has no weights for the convolutions of family.stem_channels: "
            "leave that out, or train from scratch"
        )
    wanted = config.build_family(**pretrained.family(num_classes=classes).to_dict()).choosing(())
    family = pretrained.family(num_classes=wanted.num_classes, image_size=wanted.image_size)
    family = replace(family, by_channels=wanted.to_dict().get("by_channels", False))
    for name, value in family.to_dict().items():
        if (given := wanted.to_dict().get(name)) != value:
            raise S4Error(
                f"family.{name} is {given}, but {config.pretrained} has {value}: leave it out"
            )
    return family


def load_for(
    family: Family, source: Any, seed: int, progress: Progress, geometry: Geometry | None = None
) -> Data:
    """For new networks. The geometry is by default the family's own, or the whole image."""
    own = Preprocessing(family.image_size, *(family.preprocessing() or ([0], [1]))).geometry
    target = Target(family.in_chans, family.image_size, geometry or own)
    return decoded(family, target, None, progress, source).divided(seed)


def decoded(
    family: Family | None,
    target: Target,
    class_names: Sequence[str] | None,
    progress: Progress,
    source: Any,
    format_1: bool = False,
) -> Undivided:
    """With a trained network's `class_names`, labels count along those."""
    on_progress = partial(progress.advance, "Decode images")
    images = decode_data(source, target, class_names, on_progress, format_1)
    if family and len(images.class_names) != family.num_classes:
        raise S4Error(
            f"the supernet has {family.num_classes} classes, and {_named(source)} has "
            f"{len(images.class_names)}: pass data with the classes that it was trained on"
        )
    return images


def _named(data: Any) -> str:
    return str(data) if isinstance(data, str | PathLike) else "the data"


def check_memory(space: SearchSpace, device: torch.device) -> None:
    """The supernet's weights, which need no look at the images."""
    params, memory = int(space.family.count_params(space.largest)), total_bytes(device)
    if (needed := params * _TRAINING_BYTES_A_PARAMETER) > memory:
        raise S4Error(
            f"training the supernet's {params:,} parameters takes over {needed / _GIB:,.1f} GiB, "
            f"and {device} has {memory / _GIB:.1f} GiB. It is for {space.family.num_classes:,} "
            f"classes at {space.family.image_size} px: lower the space's largest choices"
        )


def check_batches(
    space: SearchSpace,
    device: torch.device,
    images: int,
    recipes: Mapping[str, Recipe],
    ranks: Ranks = ALONE,
) -> None:
    """Each section's recipe, "train" or "retrain", on so many training images."""
    for section, recipe in recipes.items():
        try:
            _, own = divided_batch(recipe, images, ranks)
        except S4Error as error:
            raise S4Error(f"{section}: {error}") from None
        batch = own.stop - own.start
        # The winner is not known yet, and may be this small.
        subnet = space.largest if section == "train" else space.smallest
        needed, memory = batch * least_kept_bytes(space.family, subnet), total_bytes(device)
        if needed > memory:
            raise S4Error(
                f"a training step on {batch:,} images takes over {needed / _GIB:,.1f} GiB at "
                f"{space.family.image_size} px, and {device} has {memory / _GIB:.1f} GiB: set a "
                f"lower {section}.batch_size or family.image_size"
            )


def least_kept_bytes(family: Family, subnet: Subnet) -> int:
    """A floor on what one image holds until the backward pass: itself, and each step's output."""
    outputs = sum(step.output_elements for step in family.steps(subnet) if step.params)
    pixels = family.in_chans * family.image_size**2
    return pixels * torch.float32.itemsize + outputs * torch.bfloat16.itemsize
