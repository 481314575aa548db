"""Summaries of decoded images."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator

import torch
from torch import Tensor

from s4ext.data.split import Split
from s4ext.data.splits import Data

_IMAGES_AT_ONCE = 1024
_LEVELS = 256


def channel_statistics(images: Tensor | Split) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, with uint8 pixels scaled to [0, 1].

    They come from whole-number counts, so the number of threads cannot change them.
    """
    counts = torch.zeros(images.shape[1], _LEVELS, dtype=torch.int64)
    for part in _parts(images):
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
    outline = [data.class_names, [split.shape for split in splits]]
    digest = hashlib.sha256(json.dumps(outline).encode())
    for split in splits:
        for part in _parts(split):
            digest.update(part.contiguous().numpy().data)
        digest.update(split.labels.contiguous().numpy().data)
    return digest.hexdigest()


def _parts(images: Tensor | Split) -> Iterator[Tensor]:
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        part = slice(start, start + _IMAGES_AT_ONCE)
        yield images.read(part)[0] if isinstance(images, Split) else images[part]
