"""Describes the ViT and DINOv2 models of Hugging Face's transformers, from their configs."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from huggingface_hub.errors import HFValidationError

from s4ext.errors import S4Error, S4Warning
from s4ext.hub import processor_settings
from s4ext.image_processor import processor_geometry, processor_size, processor_statistics
from s4ext.pretrained.original import Architecture, class_names_in, unsupported
from s4ext.supernet import Preprocessing

# What a config.json may leave out.
_USUAL = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "image_size": 224,
    "num_channels": 3,
    "qkv_bias": True,
}
_MODEL_TYPES = {
    "vit": {"layer_norm_eps": 1e-12, "patch_size": 16},
    "dinov2": {"layer_norm_eps": 1e-6, "patch_size": 14},
}
# It resamples its positions by itself, so its processor decides the image size.
_FITS_POSITIONS = "dinov2"
# To timm's names, from those of transformers 4 and 5. They apply in this order.
_RENAMED = {
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


def of_config(settings: Mapping[str, Any], origin: str, homes: Sequence[str]) -> Architecture:
    """`homes` are the folders or repositories in which to look for its image processor."""
    if (model_type := settings.get("model_type")) not in _MODEL_TYPES:
        raise S4Error(
            f"{origin} has the model type {model_type}, and a pretrained start from "
            f"transformers needs {' or '.join(_MODEL_TYPES)}"
        )
    config = SimpleNamespace(**{**_USUAL, **_MODEL_TYPES[model_type], **settings})
    if settings.get("use_swiglu_ffn"):
        raise unsupported(origin, "SwiGLU layers (use_swiglu_ffn)")
    if config.hidden_act not in ("gelu", "gelu_python"):
        raise unsupported(origin, f"the activation {config.hidden_act}")
    config.image_size, config.patch_size = (
        _side(sizes, origin) for sizes in (config.image_size, config.patch_size)
    )
    return Architecture(
        width=config.hidden_size,
        heads=config.num_attention_heads,
        eps=config.layer_norm_eps,
        pool="cls",
        parts=_parts(config),
        renamed=_renamed,
        preprocessing=_preprocessing(config, origin, homes),
        fits_positions=model_type == _FITS_POSITIONS,
        antialias=False,
        class_names=class_names_in(settings.get("id2label"), origin),
    )


def _side(sizes: Any, origin: str) -> int:
    if isinstance(sizes, Sequence) and sizes[0] != sizes[1]:
        raise unsupported(origin, f"images or patches that are not square ({sizes})")
    return sizes[0] if isinstance(sizes, Sequence) else sizes


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _parts(config: Any) -> frozenset[str]:
    block = ["norm1", "norm2", "attn.proj", "mlp.fc1", "mlp.fc2"]
    layers = ["patch_embed.proj", "norm", *(f"blocks.0.{layer}" for layer in block)]
    qkv = [f"blocks.0.attn.{part}" for part in "qkv"]
    parts = ["cls_token", "pos_embed", *(f"{layer}.weight" for layer in layers + qkv)]
    parts += [f"{layer}.bias" for layer in (layers + qkv if config.qkv_bias else layers)]
    if config.model_type == "dinov2":
        parts += ["blocks.0.ls1.gamma", "blocks.0.ls2.gamma"]
    return frozenset(parts)


def _preprocessing(config: Any, origin: str, homes: Sequence[str]) -> Preprocessing:
    settings = None
    for home in homes:
        # A module's repository may be out of reach, or its name no repository's.
        with suppress(OSError, HFValidationError):
            settings = processor_settings(home) if settings is None else settings
    mean, std = processor_statistics(settings or {}, config)
    if homes and settings is None:
        message = f"{homes[0]} has no image processor: using mean {mean} and std {std}"
        warnings.warn(message, S4Warning, stacklevel=2)
    size = config.image_size
    if config.model_type == _FITS_POSITIONS and (stated := processor_size(settings or {})):
        size = size if stated % config.patch_size else stated
    geometry = processor_geometry(settings or {}, config.model_type, origin)
    return Preprocessing(size, mean, std, geometry)
