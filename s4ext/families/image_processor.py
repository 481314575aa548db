"""Reads the normalisation of a Hugging Face image processor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

Statistics = tuple[tuple[float, ...], tuple[float, ...]]


def processor_statistics(settings: Mapping[str, Any], config: Any) -> Statistics:
    """The mean and std for pixels in [0, 1]. What `settings` lack is the model type's usual."""
    from timm.data import constants

    usual_mean, usual_std = {
        "vit": ((0.5,), (0.5,)),
        "clip_vision_model": (constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD),
    }.get(config.model_type, (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD))
    mean, std = settings.get("image_mean", usual_mean), settings.get("image_std", usual_std)
    if not settings.get("do_normalize", True):
        mean, std = 0, 1
    white = 255 * settings.get("rescale_factor", 1 / 255)
    white = white if settings.get("do_rescale", True) else 255

    def per_channel(values: Any) -> tuple[float, ...]:
        scaled = tuple((np.ravel(values) / white).tolist())
        return scaled * config.num_channels if len(scaled) == 1 else scaled

    return per_channel(mean), per_channel(std)
