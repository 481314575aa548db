"""Turns tensors with timm's names and order into those of a ViT or a Swin."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F

from s4ext.errors import S4Error
from s4ext.families import Swin, ViT
from s4ext.pretrained.original import (
    BLOCK,
    Architecture,
    Original,
    blocks_in,
    check_known,
    shapes_of,
    unsupported,
)
from s4ext.space import Subnet
from s4ext.space.values import plain
from s4ext.timm_layout import LEAVES, TABLE, Tensors, add_missing_biases, convert_block


def from_timm_layout(state: Tensors, architecture: Architecture, origin: str) -> Original:
    """Copies `state`. Queries, keys and values may lie apart, and so may a gate and its values."""
    check_known(state, origin)
    try:
        return _converted(state, architecture, origin)
    except KeyError as error:
        raise S4Error(f"{origin} has no weights for {error.args[0]}") from None
    except RuntimeError as error:
        raise S4Error(f"the tensors of {origin} do not fit its architecture: {error}") from None


def _converted(state: Tensors, architecture: Architecture, origin: str) -> Original:
    family, tensors = architecture.family, _copied(state, architecture.family)
    if not (blocks := blocks_in(tensors)):
        raise unsupported(origin, "no blocks")
    heads, channels = [], []
    for block in blocks:
        table = tensors.get(f"{block}.{TABLE}")
        heads.append(architecture.heads if table is None else table.shape[1])
        channels.append(tensors[f"{block}.mlp.fc2.weight"].shape[1])
        convert_block(tensors, block, heads[-1], isinstance(family, ViT) and family.gated)
    width, in_chans, *_ = tensors["patch_embed.proj.weight"].shape
    limits: dict[str, Any] = {"embed_dim": width, "depth": len(blocks)}
    if isinstance(family, ViT):
        family, limits["num_heads"] = _vit(tensors, family, architecture, origin), heads[0]
    else:
        stages = [sum(block.startswith(f"layers.{i}.") for block in blocks) for i in range(4)]
        limits["depth"] = stages.pop(2)
        family = replace(family, outer_depths=tuple(stages))
    subnet = Subnet(embed_dim=width, depth=limits["depth"], num_heads=heads, mlp_channels=channels)
    ratios = {Fraction(*tensors[f"{block}.mlp.fc2.weight"].shape[::-1]) for block in blocks}
    if len(ratios) > 1:
        raise unsupported(origin, "blocks of different sizes")

    outputs = len(tensors.get("head.bias", tensors[f"{blocks[-1]}.mlp.fc2.bias"]))
    has_classifier = architecture.has_classifier(state)
    options: dict[str, Any] = {"num_classes": outputs, "outputs_features": not has_classifier}
    if "head.weight" in tensors and not has_classifier:
        options["feature_head"] = True
    family = replace(family, by_channels=True, in_chans=in_chans, **options)
    tensors = _shaped(tensors, shapes_of(family, subnet), origin)
    if architecture.fits_positions and isinstance(family, ViT):
        size = architecture.preprocessing.image_size
        family = replace(family, image_size=size - size % family.patch_size)
    names, descriptions = (
        tuple(each) if has_classifier and each and len(each) == outputs else None
        for each in (architecture.class_names, architecture.class_descriptions)
    )
    mean, std = architecture.preprocessing.mean, architecture.preprocessing.std
    if len(mean) != in_chans:
        mean, std = ((sum(values) / len(values),) * in_chans for values in (mean, std))
    return Original(
        family,
        subnet,
        limits | {"mlp_ratio": plain(ratios.pop())},
        tensors,
        replace(architecture.preprocessing, image_size=family.image_size, mean=mean, std=std),
        architecture,
        names,
        descriptions,
    )


def _copied(state: Tensors, family: ViT | Swin) -> Tensors:
    """With a bias for every layer. A Swin's blocks keep their numbers, which decide the shifts."""
    numbered = {block: f"blocks.{index}" for index, block in enumerate(blocks_in(state))}
    tensors = {}
    for name, value in state.items():
        name = BLOCK.sub(lambda old: numbered[old[0]], name) if isinstance(family, ViT) else name
        tensors[name.removeprefix("fc_")] = value.detach().to("cpu", torch.float32, copy=True)
    add_missing_biases(tensors)
    return tensors


def _vit(tensors: Tensors, family: ViT, architecture: Architecture, origin: str) -> ViT:
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    kinds = [f"{kind}_token" for kind in ("cls", "dist", "reg")]
    tokens = [tensors.pop(name).view(1, -1, width) for name in kinds if name in tensors]
    tensors["cls_token"] = torch.cat([torch.zeros(1, 0, width), *tokens], 1)
    prefix, placed = tensors["cls_token"].shape[1], architecture.placed

    own_size = architecture.preprocessing.image_size
    positions = tensors.get("pos_embed", torch.zeros(placed + (own_size // patch) ** 2, width))
    positions = positions.view(1, -1, width)
    grid = math.isqrt(positions.shape[1] - placed)
    if positions.shape[1] != placed + grid**2:
        raise unsupported(origin, f"{positions.shape[1]} positions, so images that are not square")
    unplaced = torch.zeros(1, prefix - placed, width)
    tensors["pos_embed"] = torch.cat([positions[:, :placed], unplaced, positions[:, placed:]], 1)

    options: dict[str, Any] = {}
    if family.pool == "attention":
        options["pool_channels"] = _convert_attention_pool(tensors)
    elif family.pool == "cls_dist" or "head_dist.weight" in tensors:
        options["pool"] = _join_heads(tensors, width)
    elif architecture.joins_mean and tensors.get("head.weight", positions).shape[-1] == 2 * width:
        options["pool"] = "cls_mean"
    return replace(
        family,
        image_size=patch * grid,
        patch_size=patch,
        head_dim=tensors["blocks.0.attn.proj.weight"].shape[1] // architecture.heads,
        prefix_tokens=prefix,
        **options,
    )


def _convert_attention_pool(tensors: Tensors) -> int:
    """Returns the channels of its MLP. The query is the same for every image."""
    for leaf in LEAVES:
        rows = [tensors.pop(f"attn_pool.{part}.{leaf}", None) for part in ("qkv", "q", "kv")]
        parts = torch.cat([each for each in rows if each is not None]).chunk(3)
        tensors |= {f"attn_pool.{n}.{leaf}": part for n, part in zip("qkv", parts, strict=True)}
    query = (tensors.pop(f"attn_pool.{name}") for name in ("latent", "q.weight", "q.bias"))
    tensors["attn_pool.query"] = F.linear(*query)
    return tensors["attn_pool.mlp.fc2.weight"].shape[1]


def _join_heads(tensors: Tensors, width: int) -> str:
    """A distilled DeiT averages the outputs for its two tokens, whether it has 2 heads, 1 or 0."""
    weight = tensors.get("head.weight", torch.eye(width))
    bias = tensors.get("head.bias", torch.zeros(width))
    tensors["head.weight"] = torch.cat([weight, tensors.pop("head_dist.weight", weight)], 1) / 2
    tensors["head.bias"] = (bias + tensors.pop("head_dist.bias", bias)) / 2
    return "cls_dist"


def _shaped(tensors: Tensors, shapes: dict[str, tuple[int, ...]], origin: str) -> Tensors:
    """Only the tensors that the family reads, each of which must have the size that it expects."""
    for name, shape in shapes.items():
        if tensors[name].numel() != math.prod(shape):
            found = f"a {name} of shape {list(tensors[name].shape)}, where {list(shape)} fits"
            raise unsupported(origin, found)
    return {name: tensors[name].reshape(shape) for name, shape in shapes.items()}
