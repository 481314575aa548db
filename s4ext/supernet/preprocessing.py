"""How uint8 images become a network's input."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error


@dataclass(frozen=True)
class Preprocessing:
    """Crop to the central square, resize it (bicubic), scale to [0, 1] and normalise.

    `mean` and `std` hold one value for each channel.
    """

    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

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

    def __call__(self, images: Tensor) -> Tensor:
        """Normalised float32 images from uint8 ones of shape [images, channels, height, width]."""
        if images.shape[-2:] != (self.image_size, self.image_size):
            images = self._resize(images)
        scale, shift = self._affine(images.device)
        return (images * scale).sub_(shift)

    def _resize(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        side = min(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        square = images[..., top : top + side, left : left + side].float().contiguous()
        resized = F.interpolate(square, self.image_size, mode="bicubic", antialias=True)
        return resized.clamp_(0, 255)

    # Cached, since a copy to a GPU would otherwise make every batch wait for the device.
    @lru_cache(maxsize=32)  # noqa: B019
    def _affine(self, device: torch.device) -> tuple[Tensor, Tensor]:
        scale = [1 / (255 * std) for std in self.std]
        shift = [mean / std for mean, std in zip(self.mean, self.std, strict=True)]
        with torch.inference_mode(False):
            both = torch.tensor([scale, shift], dtype=torch.float32, device=device)
            return both[0, :, None, None], both[1, :, None, None]
