"""Refuses float images that were plainly not normalised."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.preprocessing import Preprocessing

_IMAGES_LOOKED_AT = 64
# Normalised pixels have a root mean square of about 1, and of 4 by another set's statistics.
_MAX_NORMALISED = 16
# Fewer, as in a batch of zeros and ones, may be whole levels by chance.
_MIN_TELLING_LEVELS = 5
_ADVICE = "pass them as uint8, which the network normalises itself"


class ScaleCheck:
    """It soon stops looking, which would stall a GPU."""

    def __init__(self, preprocessing: Preprocessing | None) -> None:
        self._seen, self._squares, self._preprocessing = 0, 0.0, preprocessing

    def __call__(self, images: Tensor) -> None:
        is_due = self._seen < _IMAGES_LOOKED_AT and images.is_floating_point()
        if not is_due or images.is_meta or not images.numel():
            return
        sample = images[:: math.ceil(len(images) / _IMAGES_LOOKED_AT)]
        # By rows, since a copy of the images in fp32 would cost a twentieth of scoring them.
        squares = torch.linalg.vector_norm(sample, dim=-1).float().square() / sample.shape[-1]
        low, high, square = torch.stack([*sample.aminmax(), squares.mean()]).tolist()
        self._seen += len(images)
        self._squares += square * len(images)
        typical = math.sqrt(self._squares / self._seen)
        # Normalising leaves dark pixels below 0. NaN and infinity have errors of their own.
        if math.isfinite(high - low) and max(typical, high * (low >= 0)) > _MAX_NORMALISED:
            raise S4Error(
                f"float images must be normalised, and these run from {low:.4g} to {high:.4g}: "
                f"{_ADVICE}"
            )
        own = self._preprocessing
        if not (own and not own.is_assumed and len(own.mean) == images.shape[1]):
            return
        if low >= 0 and high <= 1 and _are_only_scaled(sample.cpu().float(), images.dtype, own):
            mean, std = (", ".join(f"{x:.4g}" for x in each) for each in (own.mean, own.std))
            raise S4Error(
                "float images must be normalised, and these are pixels divided by 255, as ToTensor "
                f"gives them: add Normalize([{mean}], [{std}]), or {_ADVICE}"
            )


def _are_only_scaled(images: Tensor, dtype: torch.dtype, preprocessing: Preprocessing) -> bool:
    """Whether all are whole levels over 255, and several are none that normalising gives."""
    tolerance = max(255 * torch.finfo(dtype).eps / 2, 0.01)

    def are_whole(levels: Tensor) -> Tensor:
        return (levels - levels.round()).abs() <= tolerance

    if not are_whole(levels := 255 * images).all():
        return False
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]
    telling = levels[~are_whole(levels * std + 255 * mean)]
    return len(telling.round().unique()) >= _MIN_TELLING_LEVELS
