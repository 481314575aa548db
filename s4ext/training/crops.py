"""Random resized crops of whole batches, with timm's boxes and Pillow's bicubic filter."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from s4ext.data.source import to_device

# As in timm, a box is drawn again until it fits, but only so often.
_ATTEMPTS = 10
# 384 px for a network of 224, which is about what ImageNet's photographs have.
_MOST_STORED = 12 / 7
_MAX_ASPECT = 4 / 3
_LEAST_SIDE_ALONE = 128

Floats = NDArray[np.float64]


def drawn_sizes(count: int, low: float, high: float, max_aspect: float) -> Floats:
    """[height and width, attempt, image], with areas from `low` to `high`."""
    area = np.random.uniform(low, high, (_ATTEMPTS, count))
    aspect = max_aspect ** np.random.uniform(-1, 1, (_ATTEMPTS, count))
    return np.sqrt([area / aspect, area * aspect])


def first_fitting(sizes: Floats, fits: NDArray[np.bool_], otherwise: Floats | int) -> Floats:
    """[height and width, image]"""
    return np.where(fits.any(0), sizes[:, fits.argmax(0), np.arange(fits.shape[1])], otherwise)


def random_boxes(aspects: Floats, min_area: float) -> Floats:
    """[start and size, down and across, image], as shares of the sides.

    Each box has an aspect ratio from 3:4 to 4:3 in an original of width / height = `aspects`.
    """
    sides = np.sqrt([1 / aspects, aspects])
    sizes = drawn_sizes(len(aspects), min_area, 1, _MAX_ASPECT) / sides[:, None]
    fits = sizes.max(0) <= 1
    size = first_fitting(sizes, fits, np.minimum(_MAX_ASPECT * sides[::-1] / sides, 1))
    place = np.where(fits.any(0), np.random.random(size.shape), 0.5)
    return np.stack([(1 - size) * place, size])


def resized_crops(images: Tensor, boxes: Floats, side: int) -> Tensor:
    """Each image's box at this side, as float32. Shrinking averages, so nothing aliases."""
    start, size = to_device(torch.from_numpy(boxes).float(), images.device)
    down, across = (_filter(start[i], size[i], images.shape[2 + i], side) for i in range(2))
    if not images.is_cpu or images.shape[2] < _LEAST_SIDE_ALONE:
        return _filtered(images, _dense(*down, images.shape[2]), _dense(*across, images.shape[3]))
    # A CPU is faster on one large image at a time, and on just the pixels that its box reads.
    crops = torch.empty(*images.shape[:2], side, side)
    for i, image in enumerate(images):
        (rows, own_down), (columns, own_across) = (
            _narrowed(inputs[i], weights[i]) for inputs, weights in (down, across)
        )
        crops[i] = own_down @ image[:, rows, columns].float() @ own_across.T
    return crops


def _filtered(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    # With the channels between the two axes, each pass is one matrix multiplication an image.
    pixels = images.transpose(1, 2).contiguous().float()
    shortened = (down @ pixels.flatten(2)).view(len(images), -1, images.shape[3])
    return (shortened @ across.mT).unflatten(1, (down.shape[1], -1)).transpose(1, 2).contiguous()


def _filter(start: Tensor, size: Tensor, pixels: int, side: int) -> tuple[Tensor, Tensor]:
    """[image, output pixel, band]: the input pixels along one axis, and their weights."""
    step, device = size[:, None, None] * (pixels / side), start.device
    outputs = torch.arange(side, device=device)[:, None] + 0.5
    centres = start[:, None, None] * pixels + step * outputs - 0.5
    # Only a band of each row is not zero. At an edge it slides inwards, to stay whole.
    band = min(math.ceil(4 * max(pixels / side, 1)) + 2, pixels)
    first = (centres - band / 2).ceil().clamp(0, pixels - band).long()
    inputs = first + torch.arange(band, device=device)
    away = ((inputs - centres) / step.clamp(min=1)).abs().clamp(max=2)
    near, far = (1.5 * away - 2.5) * away * away + 1, -0.5 * (away - 1) * (away - 2) ** 2
    weights = torch.where(away < 1, near, far)
    return inputs, weights / weights.sum(2, keepdim=True)


def _dense(inputs: Tensor, weights: Tensor, pixels: int) -> Tensor:
    """[..., output pixel, input pixel]"""
    return weights.new_zeros(*weights.shape[:-1], pixels).scatter_(-1, inputs, weights)


def _narrowed(inputs: Tensor, weights: Tensor) -> tuple[slice, Tensor]:
    """The pixels that one image's filter reads, and its matrix over those."""
    first, end = int(inputs[0, 0]), int(inputs[-1, -1]) + 1
    return slice(first, end), _dense(inputs - first, weights, end - first)


def stored_side(image_size: int, min_area: float) -> int:
    """The side of whole images whose smallest crop, within reason, need not be enlarged."""
    return math.ceil(image_size * min(min_area**-0.5, _MOST_STORED))
