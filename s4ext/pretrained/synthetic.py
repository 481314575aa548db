"""Pictures that stand in for photographs, where a refit is given too few.

Variety counts for more than realism: a layer that is fitted to one kind of picture fails on others.
"""

from __future__ import annotations

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from s4ext.data.demo import demo_splits

_BLOTS, _GARMENTS, _DISCS = 5, 4, 200
_SMALLEST_RADIUS, _GREY_SHARE, _LEAST_SHARPNESS = 0.03, 0.6, 0.2


@lru_cache(maxsize=2)
def synthetic_images(count: int, channels: int, side: int) -> Tensor:
    """uint8 pictures, always the same: blots, discs or the demo's garments, often blurred."""
    generator = torch.Generator().manual_seed(0)
    painter, pictures = _Painter(channels, side, generator), []
    kinds = 2 * [painter.garment, painter.blots, painter.collage] + [painter.discs]
    for index in range(count):
        picture = kinds[index % len(kinds)](painter.paint())
        if index % 3:
            coarse = 1 + int(side * _LEAST_SHARPNESS ** float(painter.uniform(1)))
            picture = _resized(_resized(picture, coarse), side)
        pictures.append((255 * picture.clamp(0, 1)).byte())
    return torch.cat(pictures)


def _resized(picture: Tensor, side: int) -> Tensor:
    return F.interpolate(picture, side, mode="bicubic", antialias=True)


class _Painter:
    """Draws on pictures of [1, channels, side, side], with levels from about 0 to 1."""

    def __init__(self, channels: int, side: int, generator: Generator) -> None:
        self._channels, self._side, self._generator = channels, side, generator
        self._garments = demo_splits()["train"]

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _colour(self) -> Tensor:
        return self.uniform(1, self._channels, 1, 1).lerp(self.uniform(1), _GREY_SHARE)

    def _clouds(self, channels: int, roughness: float) -> Tensor:
        """Noise with a deviation of 1, which fades toward finer scales, as in photographs."""
        noise, fading = torch.zeros(1, channels, 1, 1), roughness - float(self.uniform(1))
        for octave in range(1, self._side.bit_length() + 1):
            cells = min(2**octave, self._side)
            detail = self._normal(cells, cells) + 0.4 * self._normal(1, channels, cells, cells)
            noise = _resized(noise, cells) + detail * cells**fading
        return noise / noise.square().mean().sqrt()

    def paint(self, contrast: float = 0.15) -> Tensor:
        colour, strength = self._colour(), 0.3 + 1.7 * self.uniform(1)
        return colour + contrast * strength * self._clouds(self._channels, -0.2)

    def blots(self, picture: Tensor) -> Tensor:
        for blot in range(_BLOTS):
            height = self._clouds(1, -0.5) - (blot + 1) / 4
            picture = picture.lerp(self.paint(), (10 * height).sigmoid())
        return picture

    def discs(self, picture: Tensor) -> Tensor:
        places = (torch.arange(self._side) + 0.5) / self._side
        for disc in range(_DISCS):
            radius, (row, column) = (
                _SMALLEST_RADIUS * (_DISCS / (disc + 0.5)) ** 0.5,
                self.uniform(2),
            )
            inside = (places[:, None] - row) ** 2 + (places - column) ** 2 < radius**2
            picture = torch.where(inside, self._colour(), picture)
        return picture

    def garment(self, picture: Tensor, distortion: float = 0.15) -> Tensor:
        chosen = (len(self._garments) * self.uniform(1)).long()
        placing = 1.2 * torch.eye(2, 3) + distortion * self._normal(1, 2, 3)
        grid = F.affine_grid(placing, list(picture.shape), align_corners=False)
        grid += distortion**2 * _resized(self._normal(1, 2, 4, 4), self._side).movedim(1, -1)
        levels = self._garments.read(chosen)[0] / 255
        levels = F.grid_sample(levels, grid, "bicubic", align_corners=False)
        cloth = self.paint(0.07).lerp(2 * self.paint(0.07) - 0.5, levels)
        return picture.lerp(cloth, (6 * levels).clamp(0, 1))

    def collage(self, picture: Tensor) -> Tensor:
        for _ in range(_GARMENTS):
            picture = self.garment(picture, 0.45)
        return picture
