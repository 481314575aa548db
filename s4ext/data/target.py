"""What images are decoded to."""

from __future__ import annotations

from dataclasses import dataclass

from s4ext.geometry import WHOLE, Geometry
from s4ext.preprocessing import Levels, Preprocessing


@dataclass(frozen=True)
class Target:
    """None leaves a choice to the images."""

    channels: int | None = None
    image_size: int | None = None
    geometry: Geometry = WHOLE
    levels: Levels | None = None

    @classmethod
    def of(cls, preprocessing: Preprocessing) -> Target:
        channels = len(preprocessing.mean)
        return cls(channels, preprocessing.image_size, preprocessing.geometry, preprocessing.levels)

    @property
    def side(self) -> int | None:
        """Of the stored square. Any `crop_pct` is left to the network, which always applies it."""
        return self.image_size and self.geometry.resized_side(self.image_size)

    @property
    def is_format_1(self) -> bool:
        return self.geometry.mode == "square"
