"""Reads timm's ViTs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from timm.layers import Mlp, PatchEmbed
from timm.layers.activations import GELU
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import nn

from s4ext.errors import S4Error
from s4ext.formats.original import Original, from_timm_layout, unsupported


def load(name: str) -> Original:
    try:
        # Without weights first, so that nothing is downloaded only to be refused.
        with torch.device("meta"):
            _check(timm.create_model(name), name)
        model = timm.create_model(name, pretrained=True)
    except (RuntimeError, OSError) as error:
        raise S4Error(f"timm cannot load {name}: {error}") from None
    return read(model, name)


def read(model: Any, origin: str) -> Original:
    _check(model, origin)
    # On the class token, a norm after pooling is the same as one before it.
    state = {name.removeprefix("fc_"): value for name, value in model.state_dict().items()}
    patches = model.patch_embed.num_patches
    positions = state.get("pos_embed", torch.zeros(1, patches, model.embed_dim))
    state["pos_embed"] = F.pad(positions, (0, 0, patches + 1 - positions.shape[1], 0))
    data = resolve_model_data_config(model)
    return from_timm_layout(
        state,
        origin,
        heads=model.blocks[0].attn.num_heads,
        eps=model.blocks[0].norm1.eps,
        pool="mean" if model.global_pool == "avg" else "cls",
        mean=data["mean"],
        std=data["std"],
        class_names=_class_names(getattr(model, "pretrained_cfg", {})),
    )


def _check(model: Any, origin: str) -> None:
    if type(model) is not VisionTransformer:
        raise S4Error(
            f"{origin} is a {type(model).__name__}, and a pretrained start needs timm's "
            "VisionTransformer, or a ViT or DINOv2 of transformers"
        )
    if feature := next(_variants(model), None):
        raise unsupported(origin, feature)


def _variants(model: Any) -> Iterator[str]:
    """What the model does that ours does not. Each line may rely on those before it."""
    if type(model.patch_embed) is not PatchEmbed:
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
    for block in model.blocks:
        yield from _block_variants(block)
        norms += [block.norm1, block.norm2]
    for norm in norms:
        if not isinstance(norm, nn.LayerNorm) or norm.weight is None:
            yield f"the norm {norm}"
    if len({norm.eps for norm in norms}) > 1:
        yield "norms with different eps"
    if len({(block.attn.num_heads, block.mlp.fc1.out_features) for block in model.blocks}) > 1:
        yield "blocks of different sizes"


def _block_variants(block: Any) -> Iterator[str]:
    if type(block) is not Block:
        yield f"{type(block).__name__} blocks"
    for part, plain in ((block.attn, Attention), (block.mlp, Mlp)):
        if type(part) is not plain:
            yield f"{type(part).__name__} layers"
    if not _absent(block.attn.q_norm):
        yield "norms on queries and keys (qk_norm)"
    activation = block.mlp.act
    if type(activation) not in (nn.GELU, GELU) or getattr(activation, "approximate", "") == "tanh":
        yield f"the activation {activation}"


def _absent(module: nn.Module) -> bool:
    return isinstance(module, nn.Identity)


def _class_names(config: dict[str, Any]) -> Sequence[str] | None:
    if names := config.get("label_names"):
        return list(names.values() if isinstance(names, dict) else names)
    if subset := config and infer_imagenet_subset(config):
        classes = ImageNetInfo(subset)
        return [classes.index_to_description(index) for index in range(classes.num_classes())]
    return None
