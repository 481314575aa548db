"""Another library's ViT, in our terms."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families import ViT
from s4ext.space.values import Number, plain
from s4ext.supernet import Preprocessing

_KNOWN = re.compile(
    r"cls_token|pos_embed|blocks\.\d+\.ls[12]\.gamma|"
    r"(patch_embed\.proj|norm|head|blocks\.\d+\.(norm[12]|attn\.(qkv|proj)|mlp\.fc[12]))"
    r"\.(weight|bias)"
)
_SCALED_LAYERS = {"ls1.gamma": "attn.proj", "ls2.gamma": "mlp.fc2"}


@dataclass(frozen=True)
class Original:
    """`tensors` has our names and order, and no head if the model has none."""

    family: ViT
    limits: dict[str, Number]
    tensors: dict[str, Tensor]
    preprocessing: Preprocessing
    class_names: tuple[str, ...] | None


def unsupported(origin: str, feature: str) -> S4Error:
    return S4Error(f"{origin} has {feature}, which s4ext's ViT cannot represent: use a plain ViT")


def from_timm_layout(
    state: dict[str, Tensor],
    origin: str,
    *,
    heads: int,
    eps: float,
    pool: str,
    mean: Sequence[float],
    std: Sequence[float],
    class_names: Sequence[str] | None,
) -> Original:
    """From tensors with timm's names and order, and a position for every token."""
    if unknown := [name for name in state if not _KNOWN.fullmatch(name)]:
        raise unsupported(origin, f"the parameter {unknown[0]}")
    tensors = {name: value.to("cpu", torch.float32, copy=True) for name, value in state.items()}
    for name in [name for name in tensors if name.endswith(".weight")]:
        tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(tensors[name])))
    depth = sum(name.endswith(".fc1.weight") for name in tensors)
    for block in range(depth):
        _fold_layer_scales(tensors, f"blocks.{block}")
        for name in (f"blocks.{block}.attn.qkv.weight", f"blocks.{block}.attn.qkv.bias"):
            tensors[name] = tensors[name].unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)

    width, channels, patch, _ = tensors["patch_embed.proj.weight"].shape
    family = ViT(
        image_size=patch * math.isqrt(tensors["pos_embed"].shape[1] - 1),
        patch_size=patch,
        in_chans=channels,
        num_classes=len(tensors["head.bias"]) if "head.bias" in tensors else ViT.num_classes,
        head_dim=len(tensors["blocks.0.attn.qkv.bias"]) // (3 * heads),
        pool=pool,
        norm_eps=None if eps == ViT()._eps else eps,
    )
    ratio = plain(Fraction(len(tensors["blocks.0.mlp.fc1.bias"]), width))
    if len(mean) != channels:
        mean, std = ([sum(values) / len(values)] * channels for values in (mean, std))
    named = class_names and "head.bias" in tensors and len(class_names) == family.num_classes
    return Original(
        family,
        {"embed_dim": width, "depth": depth, "num_heads": heads, "mlp_ratio": ratio},
        tensors,
        Preprocessing(family.image_size, tuple(mean), tuple(std)),
        tuple(class_names) if class_names and named else None,
    )


def _fold_layer_scales(tensors: dict[str, Tensor], block: str) -> None:
    for scale, layer in _SCALED_LAYERS.items():
        if (gamma := tensors.pop(f"{block}.{scale}", None)) is not None:
            tensors[f"{block}.{layer}.weight"] *= gamma[:, None]
            tensors[f"{block}.{layer}.bias"] *= gamma
