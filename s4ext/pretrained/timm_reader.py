"""Describes timm's ViTs and Swins."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.data import infer_imagenet_subset, resolve_data_config
from timm.layers import GluMlp, Mlp, PatchEmbed, SwiGLU
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

from s4ext.data.classes import imagenet_classes
from s4ext.errors import S4Error
from s4ext.families import Swin, ViT
from s4ext.image_processor import timm_geometry
from s4ext.pretrained.original import (
    DINOV2_SIZE,
    NORM,
    Architecture,
    check_known,
    check_swin,
    class_names_in,
    parts_of,
    stated_eps,
    unsupported,
)
from s4ext.supernet import Preprocessing

MODELS = (VisionTransformer, SwinTransformer)
_POOLS = {"token": "cls", "avg": "mean", "map": "attention"}
_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu", "SiLU": "silu"}


def published_weights(name: str) -> dict[str, Tensor]:
    return _created(name, pretrained=True).state_dict()


def named(name: str, config: Mapping[str, Any] | None = None) -> Architecture:
    """From a name that timm knows and what a config.json changes. No weights are fetched."""
    config = config or {}
    options = {"global_pool": config.get("global_pool") or None, **(config.get("model_args") or {})}
    with torch.device("meta"):
        model = _created(name, **options)
    architecture = of_model(model, name, config)
    check_known(sorted(architecture.parts), name)
    return architecture


def of_model(model: Any, origin: str, config: Mapping[str, Any] | None = None) -> Architecture:
    """`config` is a config.json, as timm or its wrapper in transformers writes it."""
    if not issubclass(type(model), MODELS):
        raise unknown_model(model, origin)
    if feature := next(_variants(model), None):
        raise unsupported(origin, feature)
    config = config or {}
    settings = {**(config.get("pretrained_cfg") or getattr(model, "pretrained_cfg", {})), **config}
    data = resolve_data_config(pretrained_cfg=settings, model=model)
    size, geometry = model.patch_embed.img_size[0], timm_geometry(settings, origin)
    is_vit, name = isinstance(model, VisionTransformer), settings.get("architecture") or ""
    architecture = Architecture(
        family=_vit(model) if is_vit else _swin(model, origin),
        width=len(_blocks(model)[0].norm1.weight),
        heads=_blocks(model)[0].attn.num_heads,
        parts=parts_of(model.state_dict()),
        placed=model.num_prefix_tokens if is_vit and not model.no_embed_class else 0,
        unused="relative_position_index$|attn_mask$",
        preprocessing=Preprocessing(size, data["mean"], data["std"], geometry),
        usual_size=DINOV2_SIZE.get(size) if "dinov2" in name else None,
        antialias=True,
    )
    architecture = _with_classes(architecture, settings, origin)
    if "_clip_" in name and not architecture.class_names:
        # timm keeps CLIP's projection as the head.
        return replace(architecture, projection=settings.get("num_classes"))
    return architecture


def unknown_model(model: nn.Module, origin: str) -> S4Error:
    return S4Error(
        f"{origin} is a {type(model).__name__}, and s4ext reads timm's VisionTransformer and "
        "SwinTransformer, and the ViTs and Swins of transformers"
    )


def _vit(model: Any) -> ViT:
    block, is_distilled = _blocks(model)[0], hasattr(model, "dist_token")
    unpooled = "mean" if model.cls_token is None else "cls"
    return ViT(
        prefix_tokens=model.num_prefix_tokens,
        pool="cls_dist" if is_distilled else _POOLS.get(model.global_pool, unpooled),
        pool_channels=model.attn_pool.mlp.fc2.in_features if model.global_pool == "map" else None,
        pre_norm=not _absent(model.norm_pre),
        # On one token, a norm after pooling is the same as one before it.
        fc_norm=model.global_pool == "avg" and not _absent(model.fc_norm),
        final_norm=not (_absent(model.norm) and _absent(model.fc_norm)),
        norm_eps=stated_eps(block.norm1.eps),
        activation=_activation(block.mlp.act),
        gated=not isinstance(block.mlp, Mlp),
        qk_norm=not _absent(block.attn.q_norm),
    )


def _swin(model: Any, origin: str) -> Swin:
    firsts = [stage.blocks[0] for stage in model.layers]
    eps, activation = model.norm.eps, _activation(firsts[0].mlp.act)
    check_swin(len(firsts), model.patch_embed.patch_size[0], eps, activation, origin)
    windows = [block.window_size[0] for block in firsts]
    # A map that is smaller than the window has shrunk it.
    is_alike = windows == [min(windows[0], block.input_resolution[0]) for block in firsts]
    return Swin(
        image_size=model.patch_embed.img_size[0],
        num_heads=tuple(block.attn.num_heads for block in firsts),
        window_size=windows[0] if is_alike else tuple(windows),
    )


def _created(name: str, **options: Any) -> nn.Module:
    try:
        return timm.create_model(name, **options)
    except (RuntimeError, OSError, TypeError, ValueError, AssertionError) as error:
        raise S4Error(f"timm cannot load {name}: {error}") from None


def _blocks(model: Any) -> list[Any]:
    if not hasattr(model, "blocks"):
        return [block for stage in model.layers for block in stage.blocks]
    return [block for block in model.blocks if not _absent(block)]


def _activation(module: nn.Module) -> str:
    name = "GELUTanh" if getattr(module, "approximate", "") == "tanh" else type(module).__name__
    return _ACTIVATIONS.get(name, name)


def _variants(model: Any) -> Iterator[str]:
    """What the model does that ours do not. Each line may rely on those before it."""
    if not isinstance(model.patch_embed, PatchEmbed):
        yield f"a {type(model.patch_embed).__name__} stem"
    for sizes in (model.patch_embed.img_size, model.patch_embed.patch_size):
        if sizes[0] != sizes[1]:
            yield f"images or patches that are not square ({sizes[0]} x {sizes[1]})"
    if not (blocks := _blocks(model)):
        yield "no blocks"
    is_vit = isinstance(model, VisionTransformer)
    yield from _vit_variants(model, blocks) if is_vit else _swin_variants(model, blocks)
    for block in blocks:
        if not isinstance(block.mlp, Mlp | GluMlp | SwiGLU):
            yield f"{type(block.mlp).__name__} layers"
        if getattr(block.mlp, "gate_last", False):
            yield "a gate in the second half of a layer (gate_last)"
        if _activation(block.mlp.act) not in _ACTIVATIONS.values():
            yield f"the activation {block.mlp.act}"
    if _differ(
        (type(b.mlp) is Mlp, _activation(b.mlp.act), b.attn.scale) for b in blocks if is_vit
    ):
        yield "blocks of different kinds or sizes"
    # By name, since an adapter may hold norms of its own.
    norms = [part for name, part in model.named_modules() if re.fullmatch(NORM, name)]
    for norm in (norms := [norm for norm in norms if not _absent(norm)]):
        if not isinstance(norm, nn.LayerNorm) or norm.weight is None:
            yield f"the norm {norm}"
    if _differ(norm.eps for norm in norms):
        yield "norms with different eps"


def _vit_variants(model: Any, blocks: list[Any]) -> Iterator[str]:
    if not _absent(model.patch_embed.norm):
        yield "a norm of the patches (embed_norm_layer)"
    if model.global_pool not in (*_POOLS, ""):
        yield f"global_pool={model.global_pool!r}"
    pools_prefix = getattr(model, "pool_include_prefix", False) and model.num_prefix_tokens
    if pools_prefix and model.global_pool in ("avg", "map"):
        yield "pooling over its class or register tokens (pool_include_prefix)"
    if model.global_pool == "map" and not _absent(model.fc_norm):
        yield "a norm after attention pooling (fc_norm)"
    for block in blocks:
        if not isinstance(block, Block):
            yield f"{type(block).__name__} blocks"
        if not isinstance(block.attn, Attention):
            yield f"{type(block.attn).__name__} layers"


def _swin_variants(model: Any, blocks: list[Any]) -> Iterator[str]:
    if model.global_pool not in ("avg", ""):
        yield f"global_pool={model.global_pool!r}"
    for block in blocks:
        if block.always_partition:
            yield "windows that keep their size on a smaller map (always_partition)"
        if _differ(block.window_size):
            yield f"windows that are not square {block.window_size}"


def _differ(values: Iterable[Any]) -> bool:
    return len(set(values)) > 1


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
        classes = imagenet_classes(subset)
        # The ids tell apart the classes that share a name.
        ids, names = list(classes), list(classes.values())
        return replace(architecture, class_names=names, class_descriptions=ids)
    return architecture
