"""A model's refitted supernet from any images or none, and the part of it that a space needs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from s4ext.data import as_source
from s4ext.errors import S4Error
from s4ext.ops.library import fastest_dtype
from s4ext.pretrained.filling import filled
from s4ext.pretrained.synthetic import synthetic_images
from s4ext.refitting import least_images, refit_supernet
from s4ext.refitting.supernet import RIDGE, OnStep, holding, ignore_steps
from s4ext.space import SearchSpace
from s4ext.supernet import Model, Supernet

SupernetT = TypeVar("SupernetT", bound=Supernet)

# What predicts a dropped unit on synthetic pictures holds only in part on real ones.
_SYNTHETIC_RIDGE = 0.15
_SYNTHETIC_PICTURES = 128


def whole_supernet(
    original: Model, images: Any, on_step: OnStep = ignore_steps, *, head_is_trained: bool
) -> Supernet:
    """On the model's device. Synthetic pictures make up for too few images, or for None."""
    preprocessing, least = original.preprocessing, least_images(original)
    lacking, views, given = max(least, _SYNTHETIC_PICTURES), None, list[Tensor]()
    if images is None:
        views = lacking
    else:
        images = as_source(images, preprocessing=preprocessing, labelled=False)
        if not len(images):
            raise S4Error("the refit needs at least one image: leave images out for synthetic ones")
        lacking = least - len(images)
    if lacking > 0:
        if images is not None:
            given.append(images.read(torch.arange(len(images)))[0].cpu())
        given.append(synthetic_images(lacking, len(preprocessing.mean), preprocessing.resized_side))
        inputs = torch.cat([original.to_input(each, torch.float32) for each in given])
        images = as_source(inputs, labelled=False)
    ridge = max(RIDGE, _SYNTHETIC_RIDGE * lacking / len(images))
    is_fast = fastest_dtype(next(original.parameters()).device) == torch.bfloat16
    dtype = torch.bfloat16 if is_fast else torch.float32
    options: dict[str, Any] = {"views": views, "dtype": dtype, "on_step": on_step, "ridge": ridge}
    whole, _ = refit_supernet(original, images, head_is_trained=head_is_trained, **options)
    # Its keys are in order, but only `extended` makes every subnet name a key_dim.
    choices = {name: own for name, own in whole.space.to_dict().items() if name != "key_dim"}
    choices.pop("steps", None)
    space = SearchSpace.from_dict(whole.family.choosing(()), choices)
    return holding(lambda: Supernet(space, preprocessing, whole.class_names), whole.state_dict())


def within(whole: Supernet, space: SearchSpace, kind: type[SupernetT]) -> SupernetT:
    """As `whole.narrowed`, but the space may go by ratios, and have any width."""
    space = with_refit(space, True)
    tensors = whole._refitted(space.family.steps(space.largest))
    return filled(lambda: kind(space, whole.preprocessing, whole.class_names), tensors, "the refit")


def with_refit(space: SearchSpace, refit: bool) -> SearchSpace:
    return SearchSpace.from_dict(replace(space.family, refit=refit), space.to_dict())
