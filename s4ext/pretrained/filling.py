"""Puts tensors from elsewhere into a network."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.supernet.network import Network

NetworkT = TypeVar("NetworkT", bound=Network)


def filled(build: Callable[[], NetworkT], tensors: dict[str, Tensor], origin: str) -> NetworkT:
    """What `build` makes, with a copy of each tensor's leading slice and in evaluation mode."""
    with torch.device("meta"):
        network = build()
    for name, wanted in network.state_dict().items():
        if name not in tensors:
            raise S4Error(f"{origin} has no weights for {name}")
        shape = tensors[name].shape
        if len(shape) != wanted.dim() or any(map(int.__lt__, shape, wanted.shape)):
            raise S4Error(
                f"{name} needs the shape {list(wanted.shape)}, but {origin} holds {list(shape)}"
            )
    network._adopt(tensors)
    return network.eval()
