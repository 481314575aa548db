"""How an image of any shape becomes a network's square."""

from __future__ import annotations

import math
from dataclasses import dataclass

from s4ext.errors import S4Error

MODES = ("whole", "squash", "center", "square")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")


@dataclass(frozen=True)
class Geometry:
    """Resize to `image_size / crop_pct`, then crop `image_size` from the centre.

    Args:
        mode: "whole" resizes both sides and cuts nothing off, for training from scratch. "squash"
            and "center" resize both sides, or the shorter one, exactly as timm does. "square"
            resizes the central square, and reads files as networks of format 1 did.
        crop_pct: the share of the resized side that is kept, under "squash" and "center".
        interpolation: a filter of Pillow's. For tensors, "lanczos" becomes "bicubic", and "box"
            and "hamming" become "bilinear".
        round_down: a crop that starts between two pixels goes to the first, as in transformers,
            and not to the even one, as in timm.

    Raises:
        S4Error: a value is unknown or out of range.

    Example:
        >>> Geometry("center", crop_pct=0.875).resized_side(224)
        256
    """

    mode: str = "whole"
    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    round_down: bool = False

    def __post_init__(self) -> None:
        for name, choices in {"mode": MODES, "interpolation": INTERPOLATIONS}.items():
            if (value := getattr(self, name)) not in choices:
                raise S4Error(f"{name} is one of {', '.join(choices)}, not {value!r}")
        if not (isinstance(self.crop_pct, int | float) and 0 < self.crop_pct <= 1):
            raise S4Error(f"crop_pct must be above 0 and at most 1, not {self.crop_pct!r}")
        if self.crop_pct < 1 and not self.is_exact:
            raise S4Error(f'crop_pct goes with the mode "center" or "squash", not {self.mode!r}')

    @property
    def is_exact(self) -> bool:
        """Whether it must give another library's pixels, level for level."""
        return self.mode in ("squash", "center")

    @property
    def keeps_aspect(self) -> bool:
        return self.mode in ("center", "square")

    def resized_side(self, image_size: int) -> int:
        """The shorter side before the crop to `image_size`."""
        # The margin lets a crop_pct of 224 / 249 give 249.
        return math.floor(image_size / self.crop_pct + 1e-9)

    def crop_start(self, length: int, image_size: int) -> int:
        """Of `image_size` pixels among `length`, in arithmetic that an export can trace."""
        margin = length - image_size
        return margin // 2 if self.round_down else (margin + margin // 2 % 2) // 2


WHOLE, CENTRAL_SQUARE = Geometry(), Geometry("square")
