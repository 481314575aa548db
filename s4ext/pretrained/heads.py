"""A head for the user's classes, from one that was trained on others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from s4ext.data.classes import match_classes
from s4ext.pretrained.filling import filled
from s4ext.space import SearchSpace
from s4ext.steps.step import Step
from s4ext.supernet import Supernet


def known_rows(
    classes: Sequence[str] | int, own_count: int, *wordings: Sequence[str] | None
) -> list[int | None]:
    """For each class, its row in a head of `own_count` rows. `classes` are names, or a count.

    Each of `wordings` names the head's classes, and the first to know a name decides.
    """
    count = classes if isinstance(classes, int) else len(classes)
    if isinstance(classes, int) or not any(wordings):
        return [row if count == own_count else None for row in range(count)]
    rows: dict[int, int] = {}
    for wording in filter(None, wordings):
        taken = {None, *rows.values()}
        found = enumerate(match_classes(classes, wording))
        rows = {at: row for at, row in found if row is not None and row not in taken} | rows
    return [rows.get(at) for at in range(count)]


def head_for(
    step: Step, rows: Sequence[int | None], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The head of a last step: these rows of the head in `tensors`, and new ones for None."""
    head, known = {}, {at: row for at, row in enumerate(rows) if row is not None}
    for name in ("head.weight", "head.bias"):
        shape = step.shapes()[name]
        head[name] = step.initial(name, shape) if None in rows else torch.empty(shape)
        if known:
            head[name][list(known)] = tensors[name][list(known.values())]
    return head


def with_classes(supernet: Supernet, names: Sequence[str]) -> Supernet:
    """A copy of a ViT's supernet whose head has these classes."""
    tensors = supernet.state_dict()
    family: Any = replace(supernet.family, num_classes=len(names))
    space = SearchSpace.from_dict(family, supernet.space.to_dict())
    rows = known_rows(names, supernet.family.num_classes, supernet.class_names)
    tensors |= head_for(family.steps(space.largest)[-1], rows, tensors)
    return filled(lambda: Supernet(space, supernet.preprocessing, names), tensors, "the supernet")
