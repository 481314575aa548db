"""Summaries of decoded images."""

from __future__ import annotations

import hashlib
import json

import torch
from torch import Tensor

from s4ext.data.splits import Data

_IMAGES_AT_ONCE = 1024
_LEVELS = 256


def channel_statistics(images: Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, with uint8 pixels scaled to [0, 1].

    They come from whole-number counts, so the number of threads cannot change them.
    """
    counts = torch.zeros(images.shape[1], _LEVELS, dtype=torch.int64)
    for part in images.split(_IMAGES_AT_ONCE):
        for channel, pixels in enumerate(part.unbind(1)):
            counts[channel] += pixels.flatten().bincount(minlength=_LEVELS)
    shares = counts.double() / counts.sum(1, keepdim=True)
    levels = torch.arange(_LEVELS, dtype=torch.float64) / (_LEVELS - 1)
    mean = (shares * levels).sum(1)
    std = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt()
    # A channel that never varies must still be safe to divide by.
    return tuple(mean.tolist()), tuple(std.clamp(min=1 / (_LEVELS - 1)).tolist())


def data_digest(data: Data) -> str:
    """A SHA-256 of the class names, and of each split's images and labels in order."""
    splits = data.splits.values()
    outline = [data.class_names, [split.images.shape for split in splits]]
    digest = hashlib.sha256(json.dumps(outline).encode())
    for split in splits:
        digest.update(split.images.contiguous().numpy().data)
        digest.update(split.labels.contiguous().numpy().data)
    return digest.hexdigest()
