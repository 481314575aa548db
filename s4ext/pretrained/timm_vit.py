"""Describes timm's ViTs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from timm.layers import Mlp, PatchEmbed
from timm.layers.activations import GELU
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

from s4ext.errors import S4Error
from s4ext.image_processor import timm_geometry
from s4ext.pretrained.original import (
    Architecture,
    check_known,
    class_names_in,
    parts_of,
    unsupported,
)
from s4ext.supernet import Preprocessing


def published_weights(name: str) -> dict[str, Tensor]:
    return _created(name, pretrained=True).state_dict()


def named(name: str, config: Mapping[str, Any] | None = None) -> Architecture:
    """From a name that timm knows and what a config.json changes. No weights are fetched."""
    config = config or {}
    with torch.device("meta"):
        model = _created(name, **config.get("model_args") or {})
    architecture = of_model(model, name, config)
    check_known(sorted(architecture.parts), name)
    return architecture


def of_model(model: Any, origin: str, config: Mapping[str, Any] | None = None) -> Architecture:
    """`config` is a config.json, as timm or its wrapper in transformers writes it."""
    if not isinstance(model, VisionTransformer):
        raise not_a_vit(model, origin)
    if feature := next(_variants(model), None):
        raise unsupported(origin, feature)
    config = config or {}
    settings = {**(config.get("pretrained_cfg") or getattr(model, "pretrained_cfg", {})), **config}
    data, block = resolve_data_config(pretrained_cfg=settings, model=model), _blocks(model)[0]
    size, geometry = model.patch_embed.img_size[0], timm_geometry(settings, origin)
    architecture = Architecture(
        width=model.embed_dim,
        heads=block.attn.num_heads,
        eps=block.norm1.eps,
        pool="mean" if model.global_pool == "avg" else "cls",
        parts=parts_of(model.state_dict()),
        preprocessing=Preprocessing(size, data["mean"], data["std"], geometry),
        antialias=True,
    )
    return _with_classes(architecture, settings, origin)


def not_a_vit(model: nn.Module, origin: str) -> S4Error:
    return S4Error(
        f"{origin} is a {type(model).__name__}, and a pretrained start needs timm's "
        "VisionTransformer, or a ViT or DINOv2 of transformers"
    )


def _created(name: str, **options: Any) -> nn.Module:
    try:
        return timm.create_model(name, **options)
    except (RuntimeError, OSError, TypeError, ValueError, AssertionError) as error:
        raise S4Error(f"timm cannot load {name}: {error}") from None


def _blocks(model: Any) -> list[Any]:
    return [block for block in model.blocks if not _absent(block)]


def _variants(model: Any) -> Iterator[str]:
    """What the model does that ours does not. Each line may rely on those before it."""
    if not isinstance(model.patch_embed, PatchEmbed):
        yield f"a {type(model.patch_embed).__name__} stem"
    for sizes in (model.patch_embed.img_size, model.patch_embed.patch_size):
        if sizes[0] != sizes[1]:
            yield f"images or patches that are not square ({sizes[0]} x {sizes[1]})"
    if model.reg_token is not None:
        yield "register tokens (reg_tokens)"
    if model.cls_token is None:
        yield "no class token (class_token=False)"
    if not _absent(model.norm_pre) or not _absent(model.patch_embed.norm):
        yield "a norm before the first block (pre_norm, or embed_norm_layer)"
    if model.global_pool not in ("token", "avg", ""):
        yield f"global_pool={model.global_pool!r}"
    if model.global_pool == "avg" and not _absent(model.fc_norm):
        yield "a norm after mean pooling (fc_norm)"
    if model.global_pool == "avg" and getattr(model, "pool_include_prefix", False):
        yield "a mean that includes the class token (pool_include_prefix)"
    norms = [model.fc_norm if _absent(model.norm) else model.norm]
    if _absent(norms[0]):
        yield "no final norm (final_norm=False)"
    if not _blocks(model):
        yield "no blocks"
    for block in _blocks(model):
        yield from _block_variants(block)
        norms += [block.norm1, block.norm2]
    for norm in norms:
        if not isinstance(norm, nn.LayerNorm) or norm.weight is None:
            yield f"the norm {norm}"
    if len({norm.eps for norm in norms}) > 1:
        yield "norms with different eps"
    if len({block.attn.num_heads for block in _blocks(model)}) > 1:
        yield "blocks of different sizes"


def _block_variants(block: Any) -> Iterator[str]:
    if not isinstance(block, Block):
        yield f"{type(block).__name__} blocks"
    for part, plain in ((block.attn, Attention), (block.mlp, Mlp)):
        if not isinstance(part, plain):
            yield f"{type(part).__name__} layers"
    if not _absent(block.attn.q_norm):
        yield "norms on queries and keys (qk_norm)"
    activation = block.mlp.act
    if type(activation) not in (nn.GELU, GELU) or getattr(activation, "approximate", "") == "tanh":
        yield f"the activation {activation}"


def _absent(module: nn.Module) -> bool:
    return isinstance(module, nn.Identity)


def _with_classes(
    architecture: Architecture, settings: dict[str, Any], origin: str
) -> Architecture:
    if labels := settings.get("label_names") or settings.get("labels"):
        names, described = class_names_in(labels, origin), settings.get("label_descriptions")
        descriptions = [described.get(name, name) for name in names or ()] if described else None
        return replace(architecture, class_names=names, class_descriptions=descriptions)
    if subset := infer_imagenet_subset(settings):
        imagenet = ImageNetInfo(subset)
        # The ids tell apart the classes that share a name.
        ids = imagenet.label_names()
        names = [imagenet.label_name_to_description(each) for each in ids]
        return replace(architecture, class_names=names, class_descriptions=ids)
    return architecture
