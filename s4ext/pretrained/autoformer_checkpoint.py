"""AutoFormer's checkpoints, as supernets."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from s4ext.data.classes import imagenet_names
from s4ext.errors import S4Error, S4Warning
from s4ext.families import ViT
from s4ext.geometry import Geometry
from s4ext.ops.operands import MAX_OFFSET, OFFSET_ENTRIES
from s4ext.pretrained.filling import filled
from s4ext.pretrained.weight_files import OF_THE_TRAINING, prefix_of, read_checkpoint
from s4ext.space import SearchSpace, Subnet, autoformer
from s4ext.space.autoformer import dimensions_of, read_yaml
from s4ext.supernet import Preprocessing, Supernet

SupernetT = TypeVar("SupernetT", bound=Supernet)

PUBLISHED = ViT(**autoformer.PUBLISHED)

# AutoFormer normalises every data set with ImageNet's statistics.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# It scores the central 224 of 256 px, but takes images as small as CIFAR's whole.
_RESIZED, _UNCROPPED = 256 / 224, 32
_NORM_EPS = 1e-5
# The width, depth and heads of the tiny, small and base supernets.
_PUBLISHED_SIZES = ((256, 14, 4), (448, 14, 7), (640, 16, 10))
_REQUIRED_OPTIONS = {"change_qkv": True, "no_abs_pos": False, "post_norm": False}
_RENAMED = {
    "patch_embed_super.": "patch_embed.",
    ".attn_layer_norm.": ".norm1.",
    ".ffn_layer_norm.": ".norm2.",
    ".fc": ".mlp.fc",
}
_KNOWN = re.compile(
    r"cls_token|pos_embed|(patch_embed_super\.proj|norm|head)\.(weight|bias)|blocks\.\d+\.("
    r"(attn\.(qkv|proj)|(attn|ffn)_layer_norm|fc[12])\.(weight|bias)"
    r"|attn\.rel_pos_embed_[kv]\.embeddings_table_[vh])"
)
_FIRST_TABLE = "blocks.0.attn.rel_pos_embed_k.embeddings_table_v"


def read_supernet(
    kind: type[SupernetT],
    checkpoint: str | PathLike[str],
    yaml: str | PathLike[str],
    pool: str | None,
) -> SupernetT:
    """See `Supernet.from_autoformer`."""
    origin = str(checkpoint)
    weights, options = _load(checkpoint)
    _refuse_variants(weights, options, origin)
    try:
        family = _family(weights, pool or _pool(options, weights, origin))
        limits, tensors = _limits(weights), _converted(weights)
    except KeyError as error:
        raise S4Error(
            f"{origin} lacks {error.args[0]}, which AutoFormer's supernets have"
        ) from None
    space = _space(yaml, family)
    _check_stored_sizes(yaml, limits, origin)
    for name, limit in limits.items():
        if (asked := space.choices[name][-1]) > limit:
            raise S4Error(
                f"the space asks for {name} {asked}, but the weights of {origin} fill {limit} at "
                "most: lower its choices, or start from a larger model"
            )
    preprocessing, names = _preprocessing(family), _class_names(family, options)
    return filled(lambda: kind(space, preprocessing, names), tensors, origin)


def _load(path: str | PathLike[str]) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """The weights, and the options of the command that trained them."""
    checkpoint = read_checkpoint(Path(path).expanduser())
    prefix = prefix_of(checkpoint.weights, str(path))
    weights = {
        name.removeprefix(prefix): value.float()
        for name, value in checkpoint.weights.items()
        if not OF_THE_TRAINING.search(name)
    }
    return weights, checkpoint.options


def _refuse_variants(weights: dict[str, Tensor], options: Mapping[str, Any], origin: str) -> None:
    found = [
        f"{'without' if required else 'with'} --{option}"
        for option, required in _REQUIRED_OPTIONS.items()
        if bool(options.get(option, required)) != required
    ]
    if _FIRST_TABLE in weights:
        entries = len(weights[_FIRST_TABLE])
        offset = options.get("max_relative_position", MAX_OFFSET)
        offset = offset if entries == OFFSET_ENTRIES else entries // 2 - 1
        if offset != MAX_OFFSET:
            found.append(f"with --max_relative_position {offset} (not {MAX_OFFSET})")
    if found:
        raise S4Error(f"{origin} was trained {' and '.join(found)}, which s4ext does not support")
    if unknown := [name for name in weights if not _KNOWN.fullmatch(name)]:
        raise S4Error(f"{origin} holds {unknown[0]}, which AutoFormer's supernets do not have")
    if bool(options.get("relative_position", _FIRST_TABLE in weights)) != (_FIRST_TABLE in weights):
        raise S4Error(f"the weights of {origin} contradict its --relative_position option")


def _pool(options: Mapping[str, Any], weights: dict[str, Tensor], origin: str) -> str:
    if "gp" in options:
        return "mean" if options["gp"] else "cls"
    if _FIRST_TABLE not in weights or tuple(_limits(weights).values()) not in _PUBLISHED_SIZES:
        raise S4Error(
            f"{origin} does not record its options, and is not of a published size. If it was "
            'trained with --change_qkv, pass pool="mean" for --gp and pool="cls" without, or save '
            'it as {"model": weights, "args": {"gp": True, "change_qkv": True}} with its own values'
        )
    warnings.warn(
        f"{origin} does not record its options, so --gp and --change_qkv are assumed, as for "
        'the published models: pass pool="mean" to confirm that, or pool="cls" without --gp',
        S4Warning,
        stacklevel=4,
    )
    return "mean"


def _space(yaml: str | PathLike[str], family: ViT) -> SearchSpace:
    """The file's, grown only if the supernet would otherwise lack weights for its RETRAIN."""
    space = SearchSpace.from_autoformer(yaml, family)
    if "RETRAIN" not in read_yaml(yaml):
        return space
    subnet, choices = Subnet.from_autoformer(yaml), space.choices
    for name, own in choices.items():
        needed = np.max(getattr(subnet, name)).item()
        if needed > own[-1] or (name == "embed_dim" and needed not in own):
            choices[name] = (*own, needed)
    return SearchSpace.from_dict(family, choices)


def _preprocessing(family: ViT) -> Preprocessing:
    size, is_rgb = family.image_size, family.in_chans == len(_MEAN)
    mean, std = (_MEAN, _STD) if is_rgb else ((0.5,) * family.in_chans,) * 2
    cropped = Geometry("center", size / int(_RESIZED * size))
    return Preprocessing(size, mean, std, cropped if size > _UNCROPPED else Geometry("squash"))


def _class_names(family: ViT, options: Mapping[str, Any]) -> Sequence[str] | None:
    on_imagenet = str(options.get("data_set", "IMNET")).endswith("IMNET")
    return imagenet_names() if on_imagenet and family.num_classes == PUBLISHED.num_classes else None


def _family(weights: dict[str, Tensor], pool: str) -> ViT:
    _, channels, patch, _ = weights["patch_embed_super.proj.weight"].shape
    relative = _FIRST_TABLE in weights
    return replace(
        PUBLISHED,
        image_size=patch * math.isqrt(weights["pos_embed"].shape[1] - 1),
        patch_size=patch,
        in_chans=channels,
        num_classes=len(weights["head.weight"]),
        pool=pool,
        relative_position=relative,
        norm_eps=None if relative else _NORM_EPS,
    )


def _limits(weights: dict[str, Tensor]) -> dict[str, int]:
    return {
        "embed_dim": len(weights["norm.weight"]),
        "depth": sum(name.endswith(".fc1.weight") for name in weights),
        "num_heads": len(weights["blocks.0.attn.qkv.weight"]) // (3 * PUBLISHED.head_dim),
    }


def _check_stored_sizes(yaml: str | PathLike[str], limits: dict[str, int], origin: str) -> None:
    """Another supernet's file may fit these weights too, with choices that were never trained."""
    document = read_yaml(yaml)
    stated = dimensions_of(document, "SUPERNET") if "SUPERNET" in document else limits
    for name in ("embed_dim", "depth"):
        if stated[name] != limits[name]:
            raise S4Error(
                f"{yaml} is for a SUPERNET with {name.upper()} {stated[name]!r}, but {origin} has "
                f"{limits[name]}: give the file that it was trained with"
            )


def _converted(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under our names. The QKV bias keeps its order: see `ViT.moving_qkv_bias`."""
    tensors = {}
    for name, value in weights.items():
        for theirs, ours in _RENAMED.items():
            name = name.replace(theirs, ours)
        tensors[name] = value
    limits, head_dim = _limits(weights), PUBLISHED.head_dim
    for block in range(limits["depth"]):
        attention = f"blocks.{block}.attn"
        rows = tensors[f"{attention}.qkv.weight"][: 3 * head_dim * limits["num_heads"]]
        by_head = rows.unflatten(0, (-1, head_dim, 3))
        tensors[f"{attention}.qkv.weight"] = by_head.transpose(1, 2).flatten(0, 2)
        for ours in ("key", "value") if _FIRST_TABLE in weights else ():
            table = f"{attention}.rel_pos_embed_{ours[0]}.embeddings_table_"
            tensors[f"{attention}.{ours}_tables"] = torch.stack([tensors[table + a] for a in "vh"])
    return tensors
