"""Reads how a pretrained model takes images: its Hugging Face processor, or timm's config."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Resampling

from s4ext.errors import S4Warning
from s4ext.geometry import Geometry

Statistics = tuple[tuple[float, ...], tuple[float, ...]]

_CROPPING = {"resample": Resampling.BICUBIC, "do_center_crop": True, "crop_size": 224}
# By the start of a processor's class name: what its older files leave out. ViT's is the last.
_USUAL: dict[tuple[str, ...], dict[str, Any]] = {
    ("clip", "bit"): _CROPPING | {"size": 224, "default_to_square": False},
    ("deit", "beit"): _CROPPING | {"size": 256},
    ("dinov2",): _CROPPING | {"size": 256, "default_to_square": False},
    ("siglip",): {"resample": Resampling.BICUBIC, "size": 224},
    ("",): {"resample": Resampling.BILINEAR, "size": 224},
}


def processor_statistics(settings: Mapping[str, Any], config: Any) -> Statistics:
    """The mean and std for pixels in [0, 1]. What `settings` lack is the model type's usual."""
    from timm.data import constants

    usual_mean, usual_std = {
        **dict.fromkeys(("vit", "siglip_vision_model"), ((0.5,), (0.5,))),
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


def processor_size(settings: Mapping[str, Any]) -> int | None:
    """The side of the images that the processor gives, if the settings state it."""
    crop = settings.get("do_center_crop", True) and settings.get("crop_size")
    return _side(crop or settings.get("size"))


def processor_geometry(settings: Mapping[str, Any], model_type: str, name: str) -> Geometry:
    stated = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    kind = (stated or model_type).lower()
    usual = next(own for starts, own in _USUAL.items() if kind.startswith(starts))
    own = usual | {key: value for key, value in settings.items() if value is not None}
    size, is_square = own["size"], own.get("default_to_square", True)
    is_square = "shortest_edge" not in size if isinstance(size, Mapping) else is_square
    resized, crop = _side(size), own.get("do_center_crop") and _side(own.get("crop_size"))
    crop_pct = crop / resized if crop and resized else 1.0
    interpolation = Resampling(own["resample"]).name.lower()
    return _geometry(name, "squash" if is_square else "center", crop_pct, interpolation, True)


def timm_geometry(pretrained_cfg: Mapping[str, Any], name: str) -> Geometry:
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg={"crop_mode": None, **pretrained_cfg})
    return _geometry(name, data["crop_mode"], data["crop_pct"], data["interpolation"], False)


def _geometry(name: str, mode: str, crop_pct: float, filter: str, round_down: bool) -> Geometry:
    if mode == "border" or crop_pct > 1:
        message = f"{name} pads its images with a border, and s4ext fills the square with them"
        warnings.warn(message, S4Warning, stacklevel=2)
    return Geometry("squash" if mode == "border" else mode, min(crop_pct, 1.0), filter, round_down)


def _side(size: Any) -> int | None:
    if isinstance(size, Mapping):
        return size.get("height") or size.get("shortest_edge")
    return size[0] if isinstance(size, list) else size
