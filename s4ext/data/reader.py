"""Checks a caller's batches, and counts their labels along a network's classes."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from s4ext.data.samples import Batch, checked_batch
from s4ext.data.scale import ScaleCheck
from s4ext.data.shard import positions_among
from s4ext.data.source import check_labels
from s4ext.errors import S4Error


class Reader:
    def __init__(
        self,
        own: tuple[str, ...] | None,
        num_classes: int | None,
        class_names: Sequence[str] | None,
        labelled: bool,
        check_scale: ScaleCheck,
    ) -> None:
        self._own, self._labelled, self._check_scale = own or (), labelled, check_scale
        self._num_classes = len(class_names) if class_names else num_classes
        self.class_names = (tuple(class_names) if class_names else own) if labelled else None
        positions: Sequence[int | None] = range(len(self._own))
        if own and labelled and class_names:
            positions = positions_among(own, class_names)
        elif own and labelled and num_classes and _are_some_positions(own, num_classes):
            positions, self.class_names = [int(name) for name in own], None
        self.renumbers = list(positions) != list(range(len(positions)))
        self._lookup = torch.tensor([-1 if each is None else each for each in positions])

    def __call__(self, batch: Any) -> Batch:
        images, labels = checked_batch(batch, self._labelled)
        self._check_scale(images)
        return images, self.labels(labels) if self._labelled else labels

    def labels(self, labels: Tensor) -> Tensor:
        if not self.renumbers:
            if self._num_classes is not None:
                check_labels(labels, self._num_classes)
            return labels
        check_labels(labels, len(self._own))
        renumbered = self._lookup.to(labels.device)[labels]
        if len(unknown := labels[renumbered < 0]):
            raise S4Error(
                f"the data has images of class {self._own[int(unknown[0])]!r}, and the network's "
                f"classes are {reprlib.repr(list(self.class_names or ()))}: name the class alike "
                "in both, or make the network with the data's class_names"
            )
        return renumbered


def _are_some_positions(names: Sequence[str], count: int) -> bool:
    """As when a split of bare numbers lacks some of a network's classes."""
    return len(names) < count and all(name.isdecimal() and int(name) < count for name in names)
