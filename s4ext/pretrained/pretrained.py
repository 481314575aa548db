"""A pretrained ViT or Swin of timm or transformers, as a model and as a supernet."""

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
from s4ext.families import Swin, ViT
from s4ext.pretrained import importance
from s4ext.pretrained.autoformer_checkpoint import read_supernet
from s4ext.pretrained.filling import check_within, filled
from s4ext.pretrained.heads import head_for, known_rows
from s4ext.pretrained.original import classifying, shapes_of
from s4ext.space import SearchSpace, Subnet
from s4ext.space.values import Number, shown
from s4ext.supernet import Model, Preprocessing
from s4ext.supernet import Supernet as PlainSupernet

_MOST_IMAGES, _SYNTHETIC_IMAGES = 32, 8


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
        self, num_classes: int | None = None, image_size: int | None = None, **choices: Any
    ) -> SearchSpace:
        """A space of `family(num_classes, image_size)` that cannot move past `limits`.

        Args:
            num_classes: by default the model's own.
            image_size: by default the model's own.
            **choices: as for `SearchSpace`. A dimension left out has the model's own size.

        Raises:
            S4Error: if a choice is larger than the model.
        """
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
        The classifier keeps the model's rows for those of `class_names` that it knows.
        """
        family = self._checked_family(space)
        if images is not None and not order:
            raise S4Error("images only serve to order the weights: leave them out with order=False")
        preprocessing = replace(self.preprocessing, image_size=family.image_size)
        tensors = self._original.tensors_at(family.image_size)
        if order:
            tensors |= self._ordered(preprocessing, images)
        if class_names is None and family.num_classes == len(self.class_names or ()):
            class_names = self.class_names
        tensors |= self._head(family, class_names)
        shapes = shapes_of(family, Subnet(**self.limits))
        tensors = {name: tensors[name].view(shape) for name, shape in shapes.items()}
        return filled(lambda: Supernet(space, preprocessing, class_names), tensors, self._origin)

    def __repr__(self) -> str:
        return f"Pretrained({self._origin!r})"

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
        family = space.family
        theirs, own = map(_options, (family, self.family(family.num_classes, family.image_size)))
        for option, value in own.items():
            if theirs[option] != value:
                raise S4Error(
                    f"{self._origin} has {option}={value!r}, but the space's family has "
                    f"{theirs[option]!r}: build the space on the pretrained model's family"
                )
        check_within(space, self.limits, self._origin)
        return family

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _ordered(self, preprocessing: Preprocessing, images: Any) -> dict[str, Tensor]:
        if getattr(self._original.family, "pool", "attention") == "attention":
            raise S4Error("a Swin, or a ViT with attention pooling, needs order=False")
        if images is None:
            shape = len(preprocessing.mean), preprocessing.resized_side
            images = importance.synthetic_images(_SYNTHETIC_IMAGES, *shape)
        # The features stand in for the logits, since the user's head may be untrained.
        model = self._original.features(preprocessing.image_size)
        inputs = model.to_input(_few(images, preprocessing).cpu(), torch.float32)
        if not (len(inputs) and inputs.isfinite().all()):
            raise S4Error("ordering needs at least one image, with no NaN or infinity")
        return importance.ordered(model, inputs)


class Supernet(PlainSupernet):
    # This is `s4ext.Supernet`. The readers build on the plain class, which so cannot call them.
    __doc__ = PlainSupernet.__doc__

    @staticmethod
    def from_pretrained(
        name: str | PathLike[str] | nn.Module | Mapping[str, Any],
        *,
        architecture: str | PathLike[str] | None = None,
        num_classes: int | None = None,
        image_size: int | None = None,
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
            class_names: the classifier keeps the model's rows for those that it knows.
            order: put each block's most important heads and channels first.
            images: a tensor, or any data that an evaluator takes, to order by. The default is
                synthetic ones.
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


def _few(images: Any, preprocessing: Preprocessing) -> Tensor:
    """Evenly spread, since data is often sorted by class."""
    if not isinstance(images, Tensor):
        images = as_source(images, preprocessing=preprocessing, labelled=False)
    count = min(len(images), _MOST_IMAGES)
    picked = torch.arange(count) * len(images) // max(count, 1)
    return images.detach()[picked] if isinstance(images, Tensor) else images.read(picked)[0]
