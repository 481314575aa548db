"""How uint8 images become a network's input."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.geometry import WHOLE, Geometry

Levels = tuple[int, int]
"""The values of black and of white."""

# PyTorch lacks the last three, so tensors get the closest that it has. Files get Pillow's own.
_TORCH_FILTERS = {
    "nearest": "nearest-exact",
    "bilinear": "bilinear",
    "bicubic": "bicubic",
    "lanczos": "bicubic",
    "box": "bilinear",
    "hamming": "bilinear",
}


@dataclass(frozen=True)
class Preprocessing:
    """Fit an image to `image_size` by `geometry`, scale it to [0, 1] and normalise.

    Args:
        image_size: the side of the network's input.
        mean: one value for each channel, which is subtracted.
        std: one value for each channel, which divides.
        geometry: how other shapes become that square.
        levels: the values that become 0 and 255 when files of more than 8 bits are read.
        is_assumed: marks the default of a network that has not trained on uint8 images, whose
            floats may have any scale.

    Raises:
        S4Error: the statistics are not finite, or differ in length.

    Example:
        >>> Preprocessing(32, [0.5] * 3, [0.25] * 3)(torch.zeros(1, 3, 48, 64).byte()).shape
        torch.Size([1, 3, 32, 32])
    """

    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    geometry: Geometry = WHOLE
    levels: Levels | None = None
    is_assumed: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        try:
            mean, std = tuple(map(float, self.mean)), tuple(map(float, self.std))
        except (TypeError, ValueError):
            mean = std = ()
        finite = all(map(math.isfinite, mean + std))
        if not (mean and len(mean) == len(std) and finite and min(std) > 0):
            raise S4Error(
                "mean and std need one finite number for each channel, and std must be positive, "
                f"not {self.mean!r} and {self.std!r}"
            )
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "std", std)
        # JSON gives a dict and a list.
        if isinstance(self.geometry, dict):
            object.__setattr__(self, "geometry", Geometry(**self.geometry))
        if not isinstance(self.geometry, Geometry):
            raise S4Error(f"geometry must be an s4ext.Geometry, not {self.geometry!r}")
        if self.levels is not None:
            if len(self.levels) != 2 or self.levels[0] >= self.levels[1]:
                raise S4Error(f"levels are black and then a higher white, not {self.levels!r}")
            object.__setattr__(self, "levels", tuple(map(int, self.levels)))

    @property
    def resized_side(self) -> int:
        """The side of square images that need no resizing, only the crop."""
        return self.geometry.resized_side(self.image_size)

    def __call__(self, images: Tensor) -> Tensor:
        """Normalised float32 images from uint8 ones of shape [images, channels, height, width]."""
        return self.normalised(self.fitted(images))

    def fitted(self, images: Tensor) -> Tensor:
        """`images` at `image_size`, from 0 to 255: uint8 if only cropped, and else float32."""
        if images.shape[-2:] != (self.resized_side,) * 2:
            return self.resampled(images)
        start = self.geometry.crop_start(self.resized_side, self.image_size)
        return images[..., start : start + self.image_size, start : start + self.image_size]

    def normalised(self, pixels: Tensor) -> Tensor:
        """The network's input, from `pixels` that run from 0 to 255."""
        scale, shift = self._affine(pixels.device)
        return (pixels * scale).sub_(shift)

    def resampled(self, images: Tensor, rounded: bool = True) -> Tensor:
        """`fitted` with no branch on the images' size, so that one trace serves them all.

        `rounded` keeps whole levels after each pass, as Pillow does.
        """
        geometry, side = self.geometry, self.resized_side
        height, width = images.shape[-2:]
        short = cast(int, torch.sym_min(height, width))
        if geometry.mode == "square":
            images = _cropped(images, (height - short) // 2, (width - short) // 2, short)
        pixels = images.float().contiguous()
        if not geometry.is_exact:
            return self._resized(pixels, side, side)
        tall, wide = (side * n // short if geometry.keeps_aspect else side for n in (height, width))
        # Pillow resizes the rows and then the columns, and keeps whole levels after each.
        for size in ((height, wide), (tall, wide)):
            pixels = self._resized(pixels, *size)
            pixels = (pixels + 0.5).floor() if rounded else pixels
        top, left = (geometry.crop_start(length, self.image_size) for length in (tall, wide))
        return _cropped(pixels, top, left, self.image_size)

    def _resized(self, pixels: Tensor, height: int, width: int) -> Tensor:
        mode = _TORCH_FILTERS[self.geometry.interpolation]
        antialias = mode != "nearest-exact"
        return F.interpolate(pixels, (height, width), mode=mode, antialias=antialias).clamp(0, 255)

    # Cached, since a copy to a GPU would otherwise make every batch wait for the device.
    @lru_cache(maxsize=32)  # noqa: B019
    def _affine(self, device: torch.device) -> tuple[Tensor, Tensor]:
        scale = [1 / (255 * std) for std in self.std]
        shift = [mean / std for mean, std in zip(self.mean, self.std, strict=True)]
        with torch.inference_mode(False):
            both = torch.tensor([scale, shift], dtype=torch.float32, device=device)
            return both[0, :, None, None], both[1, :, None, None]


def _cropped(images: Tensor, top: int, left: int, side: int) -> Tensor:
    """A copy: a view's strides would tie a trace to wide images, or to tall ones."""
    rows, columns = (torch.arange(side, device=images.device) + start for start in (top, left))
    return images.index_select(-2, rows).index_select(-1, columns)
