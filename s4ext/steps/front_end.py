"""A family's frozen front end: what turns images into the first step's input."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# PyTorch picks its kernels, and so its rounding, by the batch size. A GPU needs a batch to be busy.
_GROUP_ON_CPU, _GROUP_ON_GPU = 1, 32


class Features(NamedTuple):
    """A front end's output. A network takes it in place of the images."""

    tensor: Tensor


class FrontEnd(nn.Module, ABC):
    """Maps normalised images to [images, *shape], on their device and in their type.

    It has no parameters and never changes, so all subnets share its output, which may be kept.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """One image's features."""

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """Front ends of one identity agree on the leading slice that their features share."""

    @property
    @abstractmethod
    def digest(self) -> bytes:
        """Of its weights."""

    @property
    @abstractmethod
    def scratch_elements(self) -> int:
        """A bound on the temporaries of one image."""

    @staticmethod
    def group_size(device: torch.device) -> int:
        return _GROUP_ON_CPU if device.type == "cpu" else _GROUP_ON_GPU

    @torch.no_grad()
    def in_groups(self, images: Tensor) -> Tensor:
        """The features, from groups of one size, so that they do not depend on the batch."""
        size = self.group_size(images.device)
        features = images.new_empty((len(images), *self.shape))
        with torch.autocast(images.device.type, enabled=False):
            for start in range(0, len(images), size):
                group = images[start : start + size]
                whole = F.pad(group, (0, 0) * 3 + (0, size - len(group))).contiguous()
                features[start : start + size] = self(whole)[: len(group)]
        return features

    def natively(self, images: Tensor) -> Tensor:
        """The same for the native back end. A subclass may use the kernels, at any batch size."""
        return self.in_groups(images)
