"""A head for the user's classes, from one that was trained on others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from s4ext.data.classes import match_classes
from s4ext.families import ViT
from s4ext.pretrained.filling import filled
from s4ext.space import SearchSpace
from s4ext.supernet import Supernet


def head_for(
    family: ViT,
    names: Sequence[str] | None,
    tensors: dict[str, Tensor],
    *wordings: Sequence[str] | None,
) -> dict[str, Tensor]:
    """The rows in `tensors` of the classes that they know, and new rows for the rest.

    Each of `wordings` names the classes of `tensors`, and the first to know a name decides.
    """
    step = family._last_steps(len(tensors["norm.weight"]))[-1]
    shapes = {name: shape for name, shape in step.shapes().items() if name.startswith("head")}
    if names is not None and len(names) != family.num_classes:
        names = None  # The network's constructor refuses them.
    rows = _rows(family.num_classes, names, len(tensors.get("head.bias", ())), wordings)
    is_whole = len(rows) == family.num_classes
    head = {
        name: torch.empty(shape) if is_whole else step.initial(name, shape)
        for name, shape in shapes.items()
    }
    for name, tensor in head.items() if rows else ():
        tensor[list(rows)] = tensors[name][list(rows.values())]
    return head


def with_classes(supernet: Supernet, names: Sequence[str]) -> Supernet:
    """A copy of a ViT's supernet whose head has these classes."""
    tensors = supernet.state_dict()
    family = replace(supernet.space.family, num_classes=len(names))
    space = SearchSpace.from_dict(family, supernet.space.to_dict())
    tensors |= head_for(family, names, tensors, supernet.class_names)
    return filled(lambda: Supernet(space, supernet.preprocessing, names), tensors, "the supernet")


def _rows(
    count: int,
    names: Sequence[str] | None,
    own_count: int,
    wordings: Sequence[Sequence[str] | None],
) -> dict[int, int]:
    """For the position of each class that is known, its row."""
    if names is None or not any(wordings):
        return {row: row for row in range(count)} if count == own_count else {}
    rows: dict[int, int] = {}
    for wording in filter(None, wordings):
        taken = {None, *rows.values()}
        found = enumerate(match_classes(names, wording))
        rows = {at: row for at, row in found if row is not None and row not in taken} | rows
    return rows
