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
from s4ext.refitting import least_images, refit_supernet
from s4ext.refitting.supernet import OnStep, ignore_steps
from s4ext.space import SearchSpace
from s4ext.supernet import Model, Supernet

SupernetT = TypeVar("SupernetT", bound=Supernet)

_DISCS, _SMALLEST_RADIUS, _GREY_SHARE = 400, 0.02, 0.6


def whole_supernet(original: Model, images: Any, on_step: OnStep = ignore_steps) -> Supernet:
    """On the model's device. Synthetic pictures make up for too few images, or for None."""
    preprocessing, given = original.preprocessing, list[Tensor]()
    lacking = least_images(original)
    if images is not None:
        images = as_source(images, preprocessing=preprocessing, labelled=False)
        if not len(images):
            raise S4Error("the refit needs at least one image: leave images out for synthetic ones")
        lacking -= len(images)
    if lacking > 0:
        if images is not None:
            given.append(images.read(torch.arange(len(images)))[0].cpu())
        given.append(
            _synthetic_images(lacking, len(preprocessing.mean), preprocessing.resized_side)
        )
        inputs = torch.cat([original.to_input(each, torch.float32) for each in given])
        images = as_source(inputs, labelled=False)
    is_fast = fastest_dtype(next(original.parameters()).device) == torch.bfloat16
    dtype = torch.bfloat16 if is_fast else torch.float32
    return refit_supernet(original, images, dtype=dtype, on_step=on_step)[0]


def within(whole: Supernet, space: SearchSpace, kind: type[SupernetT]) -> SupernetT:
    """As `whole.narrowed`, but the space may go by ratios, and have any width."""
    space = with_refit(space, True)
    tensors = whole._refitted(space.family.steps(space.largest))
    return filled(lambda: kind(space, whole.preprocessing, whole.class_names), tensors, "the refit")


def with_refit(space: SearchSpace, refit: bool) -> SearchSpace:
    return SearchSpace.from_dict(replace(space.family, refit=refit), space.to_dict())


def _synthetic_images(count: int, channels: int, side: int) -> Tensor:
    """uint8 pictures of overlapping discs, which have edges at every scale, as photographs do."""
    generator = torch.Generator().manual_seed(0)
    places = (torch.arange(side) + 0.5) / side
    images = torch.zeros(count, channels, side, side, dtype=torch.uint8)
    for disc in range(_DISCS):
        radius = _SMALLEST_RADIUS * (_DISCS / (disc + 0.5)) ** 0.5
        row, column, grey = torch.rand(3, count, 1, 1, 1, generator=generator)
        colour = torch.rand(count, channels, 1, 1, generator=generator).lerp(grey, _GREY_SHARE)
        inside = (places[:, None] - row) ** 2 + (places - column) ** 2 < radius**2
        images = torch.where(inside, (255 * colour).byte(), images)
    return images
