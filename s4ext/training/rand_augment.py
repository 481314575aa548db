"""timm's RandAugment, `rand-mM-mstd0.5-inc1`, on whole batches.

The operations are drawn on the host, which thus knows how many images each one gets. It runs once,
on just those, and nothing waits for the device. Each takes pixels from 0 to 255 as floats, and a
strength for each image from -1 to 1, whose sign is the direction. They round as Pillow does.

kornia and torchvision do not serve, since they pick the operations once for a whole batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.data.source import to_device

_LAYERS = 2
_APPLIED_SHARE = 0.5
_MAGNITUDE_STD = 0.5
_MAX_MAGNITUDE = 10


def _auto_contrast(pixels: Tensor, _: Tensor) -> Tensor:
    low, high = pixels.amin((2, 3), keepdim=True), pixels.amax((2, 3), keepdim=True)
    return torch.where(high > low, (pixels - low) * 255 / (high - low), pixels)


def _equalize(pixels: Tensor, _: Tensor) -> Tensor:
    levels = pixels.flatten(2).long()
    counts = levels.new_zeros(*levels.shape[:2], 256)
    counts.scatter_add_(2, levels, levels.new_ones(()).expand_as(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = (counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)
    return torch.where(step > 0, table.gather(2, levels), levels).view_as(pixels).float()


def _posterize(pixels: Tensor, strength: Tensor) -> Tensor:
    lost_bits = 4 + (4 * strength.abs()).int()
    return (pixels.int() >> lost_bits << lost_bits).float()


def _solarize(pixels: Tensor, strength: Tensor) -> Tensor:
    return torch.where(pixels < 256 - (256 * strength.abs()).floor(), pixels, 255 - pixels)


def _solarize_add(pixels: Tensor, strength: Tensor) -> Tensor:
    return torch.where(pixels < 128, pixels + (110 * strength.abs()).floor(), pixels)


def _grey(pixels: Tensor) -> Tensor:
    if pixels.shape[1] != 3:
        return pixels.mean(1, keepdim=True)
    red, green, blue = pixels.split(1, dim=1)
    return (0.299 * red + 0.587 * green + 0.114 * blue).round()


def _smooth(pixels: Tensor) -> Tensor:
    """All but the border."""
    smooth = pixels.clone()
    sums = F.avg_pool2d(pixels, 3, stride=1, padding=1, divisor_override=1)
    smooth[..., 1:-1, 1:-1] = ((sums + 4 * pixels) / 13).round()[..., 1:-1, 1:-1]
    return smooth


def _enhance(lacking: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Moves away from a version of the image that lacks some quality, or towards it."""
    return lambda pixels, strength: pixels + 0.9 * strength * (pixels - lacking(pixels))


def _rotation(x: Tensor, y: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
    angle = math.radians(30) * strength
    centre_x, centre_y = x.shape[-1] / 2, y.shape[-2] / 2
    x, y, cos, sin = x - centre_x, y - centre_y, angle.cos(), angle.sin()
    return cos * x - sin * y + centre_x, sin * x + cos * y + centre_y


_RECOLOURINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "auto_contrast": _auto_contrast,
    "equalize": _equalize,
    "invert": lambda pixels, _: 255 - pixels,
    "posterize": _posterize,
    "solarize": _solarize,
    "solarize_add": _solarize_add,
    "colour": _enhance(_grey),
    "contrast": _enhance(lambda pixels: _grey(pixels).mean((2, 3), keepdim=True).round()),
    "brightness": _enhance(torch.zeros_like),
    "sharpness": _enhance(_smooth),
}
# From the place of each output pixel to the place that it is read from.
_WARPS: dict[str, Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "rotate": _rotation,
    "shear_x": lambda x, y, strength: (x + 0.3 * strength * y, y),
    "shear_y": lambda x, y, strength: (x, y + 0.3 * strength * x),
    "translate_x": lambda x, y, strength: (x + 0.45 * strength * x.shape[-1], y),
    "translate_y": lambda x, y, strength: (x, y + 0.45 * strength * y.shape[-2]),
}
OPERATIONS = (*_RECOLOURINGS, *_WARPS)


def apply_operation(name: str, images: Tensor, strengths: Tensor, fill: Tensor) -> Tensor:
    """On uint8 images. `fill`, of shape [channels, 1, 1], is the colour that a warp uncovers."""
    pixels, strength = images.float(), strengths.view(-1, 1, 1, 1)
    if name in _RECOLOURINGS:
        return _RECOLOURINGS[name](pixels, strength).clamp(0, 255).byte()
    height, width = images.shape[2:]
    y, x = (torch.arange(side, device=images.device) + 0.5 for side in (height, width))
    x, y = torch.broadcast_tensors(*_WARPS[name](x, y[:, None], strength))
    grid = torch.stack([2 * x[:, 0] / width - 1, 2 * y[:, 0] / height - 1], dim=-1)
    warped = F.grid_sample(pixels, grid, "bicubic", "border", align_corners=False)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return torch.where(inside, warped, fill.round()).clamp(0, 255).byte()


def rand_augment(images: Tensor, magnitude: int, fill: Tensor) -> Tensor:
    """Two operations for each uint8 image, each of which is applied half of the time."""
    images, count = images.clone(), len(images)
    for _ in range(_LAYERS):
        applied = np.flatnonzero(np.random.random(count) < _APPLIED_SHARE)
        drawn = np.random.randint(len(OPERATIONS), size=len(applied))
        levels = np.random.normal(magnitude, _MAGNITUDE_STD, len(applied)) / _MAX_MAGNITUDE
        signed = levels.clip(0, 1) * np.random.choice([-1, 1], len(applied))
        sizes = np.bincount(drawn, minlength=len(OPERATIONS)).tolist()
        rows = to_device(torch.from_numpy(applied[drawn.argsort(kind="stable")]), images.device)
        strengths = to_device(torch.from_numpy(signed).float(), images.device)
        groups = zip(OPERATIONS, rows.split(sizes), strengths.split(sizes), strict=True)
        for name, own_rows, own_strengths in groups:
            if len(own_rows):
                images[own_rows] = apply_operation(name, images[own_rows], own_strengths, fill)
    return images


def rand_augment_floats(images: Tensor, magnitude: int) -> Tensor:
    """However they were normalised: each channel's range in the batch stands for 0 to 255."""
    low, high = images.amin((0, 2, 3))[:, None, None], images.amax((0, 2, 3))[:, None, None]
    level = ((high - low) / 255).clamp(min=torch.finfo(images.dtype).tiny)
    pixels = ((images - low) / level).round().byte()
    changed = rand_augment(pixels, magnitude, fill=-low / level)
    return images + (changed.float() - pixels) * level
