"""Supernets that start from a pretrained ViT of timm or transformers."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from s4ext.data import as_source
from s4ext.errors import S4Error
from s4ext.families import ViT
from s4ext.pretrained import importance
from s4ext.pretrained.filling import check_within, filled
from s4ext.pretrained.heads import head_for
from s4ext.space import SearchSpace, Subnet
from s4ext.space.values import Number, shown
from s4ext.supernet import Model, Preprocessing, Supernet

_MOST_IMAGES, _SYNTHETIC_IMAGES = 32, 8


class Pretrained:
    """A pretrained ViT, read once, which can fill the supernet of any space within its `limits`.

    `name` is a timm name, a Hugging Face repository, a folder saved by timm, transformers or peft,
    a checkpoint's file, a state dict, or a module that holds a ViT, which is left as it is.
    `architecture` is the name, repository or folder of the model that a checkpoint or an adapter
    was trained from, where they do not record it.
    """

    def __init__(
        self,
        name: str | PathLike[str] | nn.Module | Mapping[str, Any],
        architecture: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(name, str | PathLike | nn.Module | Mapping):
            raise S4Error(
                "a pretrained model is a name, a folder or a module, or else a checkpoint or a "
                f"state dict, not {shown(name)}"
            )
        if architecture is not None and not isinstance(architecture, str | PathLike):
            raise S4Error(f"architecture is a name or a folder, not {shown(architecture)}")
        self._origin = str(name) if isinstance(name, str | PathLike) else "the given model"
        # Late, since both import timm, which takes seconds.
        from s4ext.pretrained.modules import read_module
        from s4ext.pretrained.sources import read_source

        if not isinstance(name, nn.Module):
            self._original = read_source(name, architecture, self._origin)
        elif architecture is None:
            self._original = read_module(name, self._origin)
        else:
            raise S4Error("a module has its own architecture: leave that argument out")

    @property
    def limits(self) -> dict[str, Number]:
        """The largest `embed_dim`, `depth`, `num_heads` and `mlp_ratio` that the weights fill."""
        return dict(self._original.limits)

    @property
    def preprocessing(self) -> Preprocessing:
        """At the model's own image size."""
        return self._original.preprocessing

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self._original.class_names

    @property
    def digest(self) -> bytes:
        """Of the model's weights."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self._original.tensors.items()):
            digest.update(tensor.contiguous().numpy().data)
        return digest.digest()

    def family(self, num_classes: int | None = None, image_size: int | None = None) -> ViT:
        """The model's family, by default with its own classes and image size."""
        if num_classes is None and "head.weight" not in self._original.tensors:
            raise S4Error(f"{self._origin} has no classifier: give num_classes")
        given: dict[str, Any] = {"num_classes": num_classes, "image_size": image_size}
        return replace(self._original.family, **{k: v for k, v in given.items() if v is not None})

    def space(
        self, num_classes: int | None = None, image_size: int | None = None, **choices: Any
    ) -> SearchSpace:
        """A space that cannot move past `limits`. A dimension left out has the model's own size."""
        family = self.family(num_classes, image_size)
        space = SearchSpace.from_dict(family, self.limits | choices)
        check_within(space, self.limits, self._origin)
        return SearchSpace.from_dict(
            family, space.to_dict() | {"limits": self.limits | space.limits}
        )

    def supernet(
        self,
        space: SearchSpace,
        class_names: Sequence[str] | None = None,
        order: bool = True,
        images: Any = None,
    ) -> Supernet:
        """The supernet of a space of `family()`, on the CPU and in evaluation mode.

        `order` puts each block's most important heads and MLP channels first. It judges by up to
        32 of `images` (a tensor, or any data that an evaluator takes), or else by synthetic ones.
        """
        family = self._checked_family(space)
        if images is not None and not order:
            raise S4Error("images only serve to order the weights: leave them out with order=False")
        preprocessing = replace(self.preprocessing, image_size=family.image_size)
        tensors = self._original.tensors | {"pos_embed": self._original.positions(family)}
        if order:
            tensors |= self._ordered(tensors, preprocessing, images)
        if class_names is None and family.num_classes == len(self.class_names or ()):
            class_names = self.class_names
        wordings = self.class_names, self._original.class_descriptions
        tensors |= head_for(family, class_names, tensors, *wordings)
        return filled(lambda: Supernet(space, preprocessing, class_names), tensors, self._origin)

    def __repr__(self) -> str:
        return f"Pretrained({self._origin!r})"

    def _checked_family(self, space: SearchSpace) -> ViT:
        if not isinstance(space, SearchSpace) or not isinstance(space.family, ViT):
            raise S4Error(f"{self._origin} fills a SearchSpace of a ViT, not {space!r}")
        family = space.family
        theirs = asdict(family) | {"norm_eps": family._eps}
        own = self.family(family.num_classes, family.image_size)
        for option, value in (asdict(own) | {"norm_eps": own._eps}).items():
            if theirs[option] != value:
                raise S4Error(
                    f"{self._origin} has {option}={value!r}, but the space's family has "
                    f"{theirs[option]!r}: build the space on the pretrained model's family"
                )
        check_within(space, self.limits, self._origin)
        return family

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _ordered(
        self, tensors: dict[str, Tensor], preprocessing: Preprocessing, images: Any
    ) -> dict[str, Tensor]:
        limits: dict[str, Any] = self.limits
        if images is None:
            shape = len(preprocessing.mean), preprocessing.resized_side
            images = importance.synthetic_images(_SYNTHETIC_IMAGES, *shape)
        # The features stand in for the logits, since the user's head may be untrained.
        width = limits["embed_dim"]
        family = self.family(width, preprocessing.image_size)
        features = tensors | {"head.weight": torch.eye(width), "head.bias": torch.zeros(width)}
        model = filled(
            lambda: Model(family, Subnet(**limits), preprocessing), features, self._origin
        )
        inputs = model.to_input(_few(images, preprocessing).cpu(), torch.float32)
        if not (len(inputs) and inputs.isfinite().all()):
            raise S4Error("ordering needs at least one image, with no NaN or infinity")
        return importance.ordered(model, inputs)


def _few(images: Any, preprocessing: Preprocessing) -> Tensor:
    """Evenly spread, since data is often sorted by class."""
    if not isinstance(images, Tensor):
        images = as_source(images, preprocessing=preprocessing, labelled=False)
    count = min(len(images), _MOST_IMAGES)
    picked = torch.arange(count) * len(images) // max(count, 1)
    return images.detach()[picked] if isinstance(images, Tensor) else images.read(picked)[0]
