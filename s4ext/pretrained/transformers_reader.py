"""Describes the ViTs and Swins of Hugging Face's transformers, from their configs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from huggingface_hub.errors import HFValidationError

from s4ext.errors import S4Error, S4Warning
from s4ext.families import Swin, ViT
from s4ext.hub import processor_settings
from s4ext.image_processor import processor_geometry, processor_size, processor_statistics
from s4ext.pretrained.original import (
    DINOV2_SIZE,
    Architecture,
    check_swin,
    class_names_in,
    stated_eps,
    unsupported,
)
from s4ext.supernet import Preprocessing
from s4ext.timm_layout import TABLE, from_transformers

# What a config.json may leave out: for any model, and then for each type.
_USUAL = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
    "qkv_bias": True,
    "use_swiglu_ffn": False,
    "num_register_tokens": 0,
}
_CLIP, _SIGLIP = "clip_vision_model", "siglip_vision_model"
_TYPES: dict[str, dict[str, Any]] = {
    **{name: {"layer_norm_eps": 1e-12} for name in ("vit", "deit", "vit_mae")},
    "dinov2": {"patch_size": 14},
    "dinov2_with_registers": {"num_register_tokens": 4},
    _CLIP: {"layer_norm_eps": 1e-5, "patch_size": 32, "hidden_act": "quick_gelu"},
    _SIGLIP: {"hidden_act": "gelu_pytorch_tanh", "vision_use_head": True},
    "swin": {
        "layer_norm_eps": 1e-5,
        "patch_size": 4,
        "embed_dim": 96,
        "num_heads": (3, 6, 12, 24),
        "window_size": 7,
    },
}
_WITH_TEXT = {"clip": _CLIP, "siglip": _SIGLIP}
MODEL_TYPES = (*_TYPES, *_WITH_TEXT)
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "quick_gelu": "quick_gelu",
}
_UNUSED = r"(position_ids|position_index|logit_scale|logit_bias)$|(^|\.)text_(model|projection)\."


def of_config(settings: Mapping[str, Any], origin: str, homes: Sequence[str]) -> Architecture:
    """`homes` are the folders or repositories in which to look for its image processor."""
    config, saved_as = _completed(settings, origin), "".join(settings.get("architectures") or ())
    kind, is_classifier = config.model_type, "ForImageClassification" in saved_as
    unused = [_UNUSED, *([r"(^|\.)pooler\."] if is_classifier else [])]
    if kind == "vit_mae" or saved_as.endswith("ForMaskedImageModeling"):
        unused.append(r"(^|\.)decoder\.")
    preprocessing, usual_size = _preprocessing(config, origin, homes)
    return Architecture(
        family=_swin(config, origin) if kind == "swin" else _vit(config, is_classifier),
        width=config.embed_dim if kind == "swin" else config.hidden_size,
        heads=config.num_attention_heads,
        parts=_parts(config),
        placed={"deit": 2, _SIGLIP: 0}.get(kind, 1),
        renamed=from_transformers,
        unused="|".join(unused),
        projection=settings.get("projection_dim", 512) if kind == _CLIP else None,
        joins_mean=config.is_dinov2,
        pools_two_ways=kind in (_CLIP, _SIGLIP) and not is_classifier,
        preprocessing=preprocessing,
        usual_size=usual_size,
        fits_positions=config.is_dinov2,
        antialias=kind == "dinov2_with_registers",
        class_names=class_names_in(settings.get("id2label"), origin),
    )


def _completed(settings: Mapping[str, Any], origin: str) -> SimpleNamespace:
    """The settings of the model that takes images, with those that were left out."""
    if (kind := settings.get("model_type")) not in MODEL_TYPES:
        raise S4Error(
            f"{origin} has the model type {kind}, and of those of transformers s4ext reads "
            f"{', '.join(MODEL_TYPES)}"
        )
    if kind in _WITH_TEXT:
        kind = _WITH_TEXT[kind]
        settings = (settings.get("vision_config") or {}) | (
            settings.get("vision_config_dict") or {}
        )
    config = SimpleNamespace(**{**_USUAL, **_TYPES[kind], **settings, "model_type": kind})
    config.is_dinov2 = kind.startswith("dinov2")
    config.activation = "silu" if config.use_swiglu_ffn else _ACTIVATIONS.get(config.hidden_act)
    if config.activation is None:
        raise unsupported(origin, f"the activation {config.hidden_act}")
    config.image_size, config.patch_size = (
        _side(sizes, origin) for sizes in (config.image_size, config.patch_size)
    )
    return config


def _vit(config: Any, is_classifier: bool) -> ViT:
    options: dict[str, Any] = {}
    if config.model_type == _SIGLIP and config.vision_use_head and not is_classifier:
        options = {"pool": "attention", "pool_channels": config.intermediate_size}
    elif config.model_type == _SIGLIP:
        options = {"pool": "mean"}
    elif config.model_type == _CLIP and is_classifier:
        options = {"pool": "mean", "final_norm": False}
    tokens = {"deit": 2, _SIGLIP: 0}.get(config.model_type, 1 + config.num_register_tokens)
    return ViT(
        prefix_tokens=tokens,
        pre_norm=config.model_type == _CLIP,
        norm_eps=stated_eps(config.layer_norm_eps),
        activation=config.activation,
        gated=config.use_swiglu_ffn,
        **options,
    )


def _swin(config: Any, origin: str) -> Swin:
    stages, size, window = len(config.num_heads), config.image_size, config.window_size
    check_swin(stages, config.patch_size, config.layer_norm_eps, config.activation, origin)
    if getattr(config, "use_absolute_embeddings", False):
        raise unsupported(origin, "absolute positions (use_absolute_embeddings)")
    # transformers pads a map and then shifts it. timm, which s4ext follows, shifts it first.
    if size % (32 * window):
        raise unsupported(origin, f"maps that it pads to windows of {window}, at {size} px")
    return Swin(image_size=size, num_heads=tuple(config.num_heads), window_size=window)


def _side(sizes: Any, origin: str) -> int:
    if isinstance(sizes, Sequence) and sizes[0] != sizes[1]:
        raise unsupported(origin, f"images or patches that are not square ({sizes})")
    return sizes[0] if isinstance(sizes, Sequence) else sizes


def _parts(config: Any) -> frozenset[str]:
    kind, block = config.model_type, ["norm1", "norm2", "attn.proj", "mlp.fc1", "mlp.fc2"]
    layers = ["norm", *(f"blocks.0.{layer}" for layer in block)]
    weights = ["patch_embed.proj", *(f"blocks.0.attn.{part}" for part in "qkv")]
    biases = weights[kind == _CLIP : None if config.qkv_bias else 1]
    others = ["pos_embed"] if kind == _SIGLIP else ["cls_token", "pos_embed"]
    if kind == "swin":
        merges = [f"layers.{stage}.downsample" for stage in (1, 2, 3)]
        layers += ["patch_embed.norm", *(f"{merge}.norm" for merge in merges)]
        weights += [f"{merge}.reduction" for merge in merges]
        others = [f"blocks.0.{TABLE}"]
    elif kind == _SIGLIP and config.vision_use_head:
        layers += [f"attn_pool.{part}" for part in ("qkv", "proj", "norm", "mlp.fc1", "mlp.fc2")]
        others += ["attn_pool.latent"]
    elif kind == _CLIP:
        layers += ["norm_pre"]
    elif config.is_dinov2:
        others += ["blocks.0.ls1.gamma", "blocks.0.ls2.gamma"]
    others += {"deit": ["dist_token"], "dinov2_with_registers": ["reg_token"]}.get(kind, [])
    others += [f"{layer}.weight" for layer in layers + weights]
    return frozenset(others + [f"{layer}.bias" for layer in layers + biases])


def _preprocessing(
    config: Any, origin: str, homes: Sequence[str]
) -> tuple[Preprocessing, int | None]:
    """With the usual image size, if its processor does not state one."""
    settings = None
    for home in homes:
        # A module's repository may be out of reach, or its name no repository's.
        with suppress(OSError, HFValidationError):
            settings = processor_settings(home) if settings is None else settings
    mean, std = processor_statistics(settings or {}, config)
    if homes and settings is None:
        message = f"{homes[0]} has no image processor: using mean {mean} and std {std}"
        warnings.warn(message, S4Warning, stacklevel=2)
    size, usual_size = config.image_size, None
    # It resamples its positions by itself, so its processor decides the image size.
    if config.is_dinov2 and (stated := processor_size(settings or {})):
        size = size if stated % config.patch_size else stated
    elif config.is_dinov2:
        usual_size = DINOV2_SIZE.get(size)
    geometry = processor_geometry(settings or {}, config.model_type, origin)
    return Preprocessing(size, mean, std, geometry), usual_size
