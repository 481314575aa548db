"""All subnets of a space in one set of weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families import Family
from s4ext.ops.pytorch import leading
from s4ext.preprocessing import Levels, Preprocessing
from s4ext.seen import Seen
from s4ext.space import SearchSpace, Subnet
from s4ext.space.layout import width_dimensions
from s4ext.space.steps import resolved
from s4ext.space.values import Number
from s4ext.steps.step import Step
from s4ext.supernet.model import Model
from s4ext.supernet.network import Network
from s4ext.supernet.storage import load_network, save_network

_FILE = "supernet.safetensors"


class Supernet(Network):
    """One set of weights for all subnets of a space.

    A subnet uses the first blocks, and the leading slice of each weight or, in a family with
    `refit`, a least-squares fit. There is no current subnet: each call names its own. `seen` lists
    the images of `load_data` that it has trained on, and those that were held out beside them.

    Args:
        space: the subnets to hold, and their family.
        preprocessing: how uint8 images become inputs. The default is the family's own, or else a
            mean and a deviation of 0.5.
        class_names: a name for each output.

    Raises:
        S4Error: if these do not fit the family.

    Example:
        >>> supernet = Supernet(space)
        >>> logits = supernet(images, space.center)
        >>> model = supernet.extract(space.center)
    """

    def __init__(
        self,
        space: SearchSpace,
        preprocessing: Preprocessing | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(space, SearchSpace):
            raise S4Error(f"a supernet needs a SearchSpace, not {space!r}")
        if getattr(space.family, "cuts_keys", False) and not cast(Family, space.family).refit:
            raise S4Error("only a supernet that is refitted from pretrained weights has a key_dim")
        super().__init__(cast(Family, space.family), space.largest, preprocessing, class_names)
        self.space = space
        self.seen: Seen | None = None

    def forward(
        self, images: Tensor, subnet: Subnet, drop_path: float = 0.0, *, fused: bool = False
    ) -> Tensor:
        """Run one subnet, differentiably.

        Args:
            images: [images, channels, height, width]. Floats count as normalised, and uint8 images
                of any size get `preprocessing`.
            subnet: one of this supernet's.
            drop_path: in training mode, the last branch's chance to be dropped for an image.
            fused: run as `train` does, which is faster: on the training kernels, and only the
                tokens that the head reads. It gives first derivatives only, by `backward`.

        Returns:
            [images, num_classes]: logits, or a backbone's features.

        Raises:
            S4Error: if the images have the wrong shape or type, or the subnet is outside it.
        """
        return self._run(self.steps(subnet), images, drop_path, fused)

    def steps(self, subnet: Subnet) -> tuple[Step, ...]:
        outline, values = resolved(self.family, subnet)
        # AutoFormer runs any slice, and published a subnet that lies outside its search space.
        takes_less = self.family.refit or getattr(self.family, "moving_qkv_bias", False)
        for name, given in values.items():
            places = outline.places.get(name)
            for place, value in zip(places, given, strict=True) if places else [(None, given)]:
                choices = self._choices.get((name, place), ())
                if value in choices:
                    continue
                is_less = takes_less and value < max(choices, default=0)
                if not is_less or name in width_dimensions(self.family):
                    raise S4Error(self._outside(name, value, choices))
        return outline.filled(values)

    def _outside(self, name: str, value: Number, choices: Sequence[Number]) -> str:
        if not choices:
            return f"this subnet has {name} for more blocks than the supernet holds"
        where = "" if choices == self.space.choices[name] else " for that block"
        listed = ", ".join(map(str, choices))
        return f"{name} {value} is outside the supernet, whose choices{where} are {listed}"

    @cached_property
    def _choices(self) -> dict[tuple[str, int | None], tuple[Number, ...]]:
        """By dimension and block or stage, which is None for the whole network."""
        genes = self.space._encoding.genes
        return {(g.dimension, place): g.choices for g in genes for place in g.places or [None]}

    @cached_property
    def covering_subnets(self) -> Sequence[Subnet]:
        subnets = [self.space.largest]
        for name in width_dimensions(self.family):
            choices = self.space.choices[name]
            subnets = [self.space.with_choice(s, name, v) for s in subnets for v in choices]
        # A stage's layers may be derived anew for each of its heads or windows.
        declared = self.family.declared
        lesser = [
            (axis, value)
            for axis, choices in self.space.axes.items()
            if declared[axis.partition(".")[0]].scope == "stage"
            for value in choices[:-1]
        ]
        return [*(self.space.with_choice(s, *each) for s in subnets for each in lesser), *subnets]

    def record_training(self, seen: Seen | None, levels: Levels | None) -> None:
        super().record_training(seen, levels)
        if seen:
            self.seen = seen | self.seen

    def extract(self, subnet: Subnet) -> Model:
        """A plain module with a copy of the weights that the subnet inherits.

        Args:
            subnet: one of this supernet's.

        Returns:
            A `Model` that computes what `self(images, subnet)` does. Refitted layers are solved,
            so its family has `refit=False`, and it holds none of their statistics. With a smaller
            `image_size`, it takes images of that size, to which its preprocessing resizes.

        Raises:
            S4Error: if the subnet is outside the supernet.
        """
        steps = self.steps(subnet)
        tensors = self._refitted(steps, statistics=False)
        for step in steps:
            tensors |= step.extracted(tensors.__getitem__)
        family = replace(self.family, refit=False) if self.family.refit else self.family
        with torch.device("meta"):
            model = Model(family, subnet, self.preprocessing, self.class_names)
        for name, own in model.state_dict().items():
            # A Swin that slices its heads keeps their weights in more dimensions.
            if own.dim() != tensors[name].dim():
                tensors[name] = tensors[name].reshape(own.shape)
        model._adopt(tensors)
        return model.train(self.training)

    def narrowed(self, space: SearchSpace) -> Self:
        """A copy that holds only what a smaller space needs.

        Args:
            space: of the same family, with subnets that this supernet serves.

        Returns:
            A supernet that computes the same for those subnets. Where widths are refitted twice,
            the ridge is applied twice, which changes a layer by about one part in 10,000.

        Raises:
            S4Error: if the space is of another family, or reaches outside this supernet.
        """
        self._check_family(space.family)
        with torch.device("meta"):
            supernet = type(self)(space, self.preprocessing, self.class_names)
        for subnet in supernet.covering_subnets:
            self.steps(subnet)
        supernet._adopt(self._refitted(self.steps(space.largest)))
        supernet.seen = self.seen
        return supernet.train(self.training)

    def extended(self, **choices: Any) -> Self:
        """A supernet on the same tensors, not on copies, whose subnets have more to choose.

        Args:
            **choices: for a ViT's `image_size`, `merged_tokens` or `key_dim`, as for `SearchSpace`.

        Raises:
            S4Error: if the family cannot have such a dimension, or it changes the weights.

        Example:
            >>> supernet.extended(image_size=[160, 192, 224], merged_tokens=[0, 4, 8])
        """
        if own := [name for name in choices if name in self.family.choosing(()).declared]:
            raise S4Error(f"the weights are for this supernet's own {own[0]}: use narrowed")
        with torch.device("meta"):
            supernet = type(self)(
                self.space.extended(**choices), self.preprocessing, self.class_names
            )
        supernet.load_state_dict(self.state_dict(keep_vars=True), assign=True)
        supernet.seen = self.seen
        return supernet.train(self.training)

    @torch.no_grad()
    def copy_overlap_from(self, other: Supernet) -> None:
        """Start from the slices that `other`, of the same family, shares with this supernet."""
        self._check_family(other.family)
        self.record_training(other.seen, None)
        # A refitted layer holds what it predicts of the inputs that it lacks, so a larger one
        # takes only the change. For a sliced layer that comes to a plain copy.
        theirs = other._refitted(self.steps(self.space.largest))
        before = self._refitted(other.steps(other.space.largest))
        for name, mine in self.state_dict().items():
            if name in theirs:
                overlap = list(map(min, mine.shape, theirs[name].shape))
                own = leading(mine, *overlap)
                rest = own - leading(before[name], *overlap)
                own.copy_(leading(theirs[name], *overlap)).add_(rest)

    def _check_family(self, family: object) -> None:
        if family != self.family:
            raise S4Error(f"weights of {family} do not fit {self.family}")

    def _refitted(self, steps: Sequence[Step], statistics: bool = True) -> dict[str, Tensor]:
        """The state, with each layer refitted to the size that it has in these steps."""
        tensors = self.state_dict()
        for layer in (layer for step in steps for layer in step.refits()):
            if f"{layer.name}.weight" in tensors:
                tensors |= layer.parameters(tensors.__getitem__)
                tensors |= layer.narrowed(tensors.__getitem__) if statistics else {}
        return tensors

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `supernet.safetensors` into `folder`, whole or not at all."""
        save_network(self, Path(folder, _FILE), {"space": self.space.to_dict()}, self.seen)

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """The supernet that `save` wrote to `folder`, on the CPU and in evaluation mode.

        Raises:
            S4Error: if its file is missing, damaged, or from a newer release.
        """
        return load_network(
            Path(folder, _FILE),
            lambda header, family, *rest: cls(
                SearchSpace.from_dict(family, header["space"]), *rest
            ),
        ).eval()

    def extra_repr(self) -> str:
        return repr(self.space)
