"""A pretrained ViT or Swin of timm or transformers, as a model and as a supernet."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from s4ext.errors import S4Error
from s4ext.families import Swin, ViT
from s4ext.families.vit import largest_image_size
from s4ext.pretrained.autoformer_checkpoint import read_supernet
from s4ext.pretrained.filling import filled
from s4ext.pretrained.heads import head_for, known_rows
from s4ext.pretrained.original import classifying, shapes_of
from s4ext.pretrained.refitted import whole_supernet, with_refit, within
from s4ext.space import SearchSpace, Subnet
from s4ext.space.values import Number, is_collection, shown
from s4ext.steps.units import Refittable
from s4ext.supernet import Model, Preprocessing
from s4ext.supernet import Supernet as PlainSupernet

ImageSizes = int | Sequence[int] | None


class Pretrained:
    """A pretrained ViT or Swin, read once. It gives the whole model, and fills supernets.

    Args:
        name: a timm name, a Hugging Face repository, a folder saved by timm, transformers or peft,
            a checkpoint's file, a state dict, or a module that holds the model and stays as it is.
        architecture: the name, repository or folder of the model that a checkpoint or an adapter
            was trained from, where they do not record it.

    Raises:
        S4Error: if the model cannot be found, or computes something that s4ext cannot represent.

    Example:
        >>> model = Pretrained("facebook/dinov2-small").model(image_size=112)
        >>> features = model(images)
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
        """Of its classifier, if it has one and they are on record."""
        return self._original.class_names

    @property
    def digest(self) -> bytes:
        """Of the model's weights."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self._original.tensors.items()):
            digest.update(tensor.contiguous().numpy().data)
        return digest.digest()

    def known_classes(self, names: Sequence[str]) -> list[int | None]:
        """Match the names of your classes to those of the model's classifier.

        Args:
            names: your classes.

        Returns:
            For each name, its row of the classifier, or None for a class that the model lacks.
        """
        return self._rows(names)

    def model(
        self, image_size: int | None = None, class_names: Sequence[str] | None = None
    ) -> Model:
        """The whole model, in a family that goes `by_channels`.

        Args:
            image_size: the side of its input. The default is that of the model's image processor,
                and 224 for a DINOv2 that is built for 518.
            class_names: give it a classifier for these classes: its own rows for those that it
                knows, and random ones for the rest. By default it keeps its own outputs, which for
                a model with no classifier are features (`family.outputs_features`).

        Returns:
            A model with its own copy of the weights, on the CPU and in evaluation mode.

        Raises:
            S4Error: if the model's patches do not divide `image_size`.
        """
        original = self._original
        if image_size is None:
            image_size = original.architecture.usual_size or original.family.image_size
        family = replace(original.family, image_size=image_size)
        if class_names is None:
            return original.model(family, {}, self.class_names)
        family = classifying(family, len(class_names))
        return original.model(family, self._head(family, class_names), class_names)

    def family(self, num_classes: int | None = None, image_size: int | None = None) -> ViT | Swin:
        """The family of the model's supernets, which have a classifier.

        Args:
            num_classes: by default the model's own.
            image_size: by default the model's own.

        Raises:
            S4Error: if the model has no classifier and `num_classes` is left out.
        """
        own = self._original.family
        if num_classes is None and own.outputs_features:
            raise S4Error(f"{self._origin} has no classifier: give num_classes")
        family = classifying(own, own.num_classes if num_classes is None else num_classes)
        image_size = own.image_size if image_size is None else image_size
        return replace(family, by_channels=False, image_size=image_size)

    def space(
        self, num_classes: int | None = None, image_size: ImageSizes = None, **choices: Any
    ) -> SearchSpace:
        """A space of `family(num_classes, image_size)` that cannot move past `limits`.

        Args:
            num_classes: by default the model's own.
            image_size: by default the model's own. A list makes it a dimension of a ViT.
            **choices: as for `SearchSpace`. A dimension left out has the model's own size. With
                `mlp_channels`, or a Swin's `num_heads`, the family goes `by_channels`.

        Raises:
            S4Error: if a choice is larger than the model.
        """
        size: Any = image_size
        if is_collection(size):
            choices["image_size"], size = size, largest_image_size(size)
        space = self.completed(self.family(num_classes, size), choices)
        self._check_within(space)
        limits = self._limits(space.family) | space.limits
        return SearchSpace.from_dict(space.family, space.to_dict() | {"limits": limits})

    def completed(self, family: ViT | Swin, choices: Mapping[str, Any]) -> SearchSpace:
        """The space of these `choices`, with the model's own sizes for the rest of `family`'s."""
        whole, family = self._original.subnet.to_dict(), family.choosing(choices)
        if choices.keys() & whole.keys() - self.limits.keys():
            family = replace(family, by_channels=True)
        sizes: dict[str, Any] = self._limits(family)
        if isinstance(family, Swin) and family.by_channels:
            # Its blocks differ, and those that a shallower space lacks end the third stage.
            depth = self.space(1, depth=choices.get("depth", whole["depth"])).largest.depth
            end = sum(family.outer_depths[:2]) + whole["depth"]
            kept = end - whole["depth"] + depth
            for name in ("num_heads", "mlp_channels"):
                sizes[name] = [[size] for size in (*whole[name][:kept], *whole[name][end:])]
        return SearchSpace.from_dict(family, sizes | dict(choices))

    def excess(self, space: SearchSpace) -> str | None:
        """Which choice of `space` the weights cannot fill, in words, or None if they fill all."""
        for name, limit in self._limits(space.family).items():
            if (largest := space.values[name][-1]) > limit:
                return f"{name} {largest:g} is past the {limit:g} of the pretrained weights"
        steps = self._original.family.steps(self._original.subnet)
        sizes = {step.writer: step.size for step in steps if isinstance(step, Refittable)}
        for step in space.family.steps(space.largest):
            if isinstance(step, Refittable) and step.size > (size := sizes[step.writer]):
                branch = step.writer.rpartition(".")[0]
                return f"{step.size} in {branch} is past the {size} of the pretrained weights"
        return None

    def supernet(
        self,
        space: SearchSpace,
        class_names: Sequence[str] | None = None,
        order: bool = True,
        images: Any = None,
    ) -> Supernet:
        """A supernet whose subnets follow the model as closely as least squares allows.

        Args:
            space: of `family()`, which may go `by_channels`.
            class_names: the classifier keeps the model's rows for those that it knows.
            order: put each block's most useful heads and channels first, and refit each subnet's
                layers. The supernet's family then has `refit`. False slices the stored weights.
            images: a tensor, or any data that an evaluator takes, to order and refit by. Labels are
                not read. Synthetic pictures make up for too few, or for none.

        Returns:
            The supernet, on the CPU and in evaluation mode, with the model's preprocessing.

        Raises:
            S4Error: if the space is of another family or larger than the model, or the images do
                not fit it.
        """
        family = self._checked_family(space)
        if images is not None and not order:
            raise S4Error("images only serve to order the weights: leave them out with order=False")
        if class_names is None and family.num_classes == len(self.class_names or ()):
            class_names = self.class_names
        head, whole = self._head(family, class_names), replace(family, by_channels=True)
        if order:
            self.check_refittable(space)
            with torch.inference_mode(False):
                model = self._original.model(whole, head, class_names)
                is_trained = None not in self._rows(class_names or family.num_classes)
                refitted = whole_supernet(model, images, head_is_trained=is_trained)
            return within(refitted, space, Supernet)
        preprocessing = replace(self.preprocessing, image_size=family.image_size)
        tensors = self._original.tensors_at(family.image_size) | head
        largest = self._original.subnet if family.by_channels else Subnet(**self.limits)
        tensors = {k: tensors[k].view(shape) for k, shape in shapes_of(family, largest).items()}
        space = with_refit(space, False)
        return filled(lambda: Supernet(space, preprocessing, class_names), tensors, self._origin)

    def check_refittable(self, space: SearchSpace) -> None:
        """Raise `S4Error` if only plain slices of the weights can fill `space`."""
        width = self.limits["embed_dim"]
        if isinstance(space.family, Swin) and space.values["embed_dim"][0] < width:
            raise S4Error(
                f"a Swin is refitted at its own embed_dim, {width}: leave that dimension out or, "
                "in Python, take plain slices with order=False"
            )

    def __repr__(self) -> str:
        return f"Pretrained({self._origin!r})"

    def _limits(self, family: ViT | Swin) -> dict[str, Number]:
        if not family.by_channels:
            return self.limits
        return {name: int(np.max(own)) for name, own in self._original.subnet.to_dict().items()}

    def _check_within(self, space: SearchSpace) -> None:
        if reason := self.excess(space):
            raise S4Error(f"{reason}: lower the space's choices, or start from a larger model")

    def _rows(self, classes: Sequence[str] | int) -> list[int | None]:
        original = self._original
        count = 0 if original.family.outputs_features else original.family.num_classes
        return known_rows(classes, count, original.class_names, original.class_descriptions)

    def _head(self, family: ViT | Swin, names: Sequence[str] | None) -> dict[str, Tensor]:
        if names is not None and len(names) != family.num_classes:
            raise S4Error(f"{len(names)} class names for {family.num_classes} classes")
        step = replace(family, by_channels=True).steps(self._original.subnet)[-1]
        return head_for(step, self._rows(names or family.num_classes), self._original.tensors)

    def _checked_family(self, space: SearchSpace) -> ViT | Swin:
        kind = type(self._original.family)
        if not isinstance(space, SearchSpace) or not isinstance(space.family, kind):
            raise S4Error(f"{self._origin} fills a SearchSpace of a {kind.__name__}, not {space!r}")
        family = replace(space.family, refit=False).choosing(())
        mine = self.family(family.num_classes, family.image_size)
        theirs, own = _options(family), _options(replace(mine, by_channels=family.by_channels))
        for option, value in own.items():
            if theirs[option] != value:
                raise S4Error(
                    f"{self._origin} has {option}={value!r}, but the space's family has "
                    f"{theirs[option]!r}: build the space on the pretrained model's family"
                )
        self._check_within(space)
        return family


class Supernet(PlainSupernet):
    # This is `s4ext.Supernet`. The readers build on the plain class, which so cannot call them.
    __doc__ = PlainSupernet.__doc__

    @staticmethod
    def from_pretrained(
        name: str | PathLike[str] | nn.Module | Mapping[str, Any],
        *,
        architecture: str | PathLike[str] | None = None,
        num_classes: int | None = None,
        image_size: ImageSizes = None,
        class_names: Sequence[str] | None = None,
        order: bool = True,
        images: Any = None,
        **choices: Any,
    ) -> Supernet:
        """A supernet that starts from a model of timm or transformers.

        Args:
            name: a model's name, folder, checkpoint, state dict or module, as for `Pretrained`.
            architecture: the model that a checkpoint or an adapter was trained from, if it does not
                record that.
            num_classes: by default the number of `class_names`, or else the model's own.
            image_size: by default the model's own. Positions are resampled as its library does.
                A list makes it a dimension of a ViT, whose supernet takes the largest.
            class_names: the classifier keeps the model's rows for those that it knows.
            order: put each block's most useful heads and channels first, and refit each subnet's
                layers by least squares. False gives plain slices of the stored weights.
            images: a tensor, or any data that an evaluator takes, to order and refit by. Synthetic
                pictures make up for too few, or for none.
            **choices: as for `SearchSpace`. A dimension left out has the model's own size.

        Returns:
            The supernet, on the CPU and in evaluation mode, with the model's preprocessing.

        Raises:
            S4Error: if the model cannot be read, or a choice is larger than it.

        Example:
            >>> Supernet.from_pretrained("vit_small_patch16_224", num_heads=[3, 6], depth=[6, 12])
        """
        if num_classes is None and class_names is not None:
            num_classes = len(class_names)
        pretrained = Pretrained(name, architecture)
        space = pretrained.space(num_classes, image_size, **choices)
        return pretrained.supernet(space, class_names, order, images)

    @staticmethod
    def from_autoformer(
        checkpoint: str | PathLike[str], yaml: str | PathLike[str], *, pool: str | None = None
    ) -> Supernet:
        """One of AutoFormer's supernets.

        Args:
            checkpoint: its file, of which only the weights are loaded.
            yaml: the file with its `SEARCH_SPACE`.
            pool: "mean" (`--gp`) or "cls", for a checkpoint that does not record its options.

        Raises:
            S4Error: if the two files disagree, or it was trained with options that s4ext lacks.
        """
        return read_supernet(Supernet, checkpoint, yaml, pool)


def _options(family: ViT | Swin) -> dict[str, Any]:
    return asdict(family) | ({"norm_eps": family._eps} if isinstance(family, ViT) else {})
