"""timm's names for a ViT's tensors, and the way from its blocks to ours."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

TABLE = "attn.relative_position_bias_table"
LEAVES = ("weight", "bias")
_SCALED_LAYERS = {"ls1.gamma": "attn.proj", "ls2.gamma": "mlp.fc2"}
# To timm's names, from those of transformers 4 and 5. They apply in this order.
_RENAMED: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^embeddings\.position_embedding(s|\.weight)": "pos_embed",
    r"^embeddings\.patch_embedding(s\.projection|\b)": "patch_embed.proj",
    r"^embeddings\.norm": "patch_embed.norm",
    r"^embeddings\.class_embedding": "cls_token",
    r"^embeddings\.(dist|reg)\w+_tokens?": r"\1_token",
    r"^embeddings\.": "",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"^blocks\.(\d)\.blocks": r"layers.\1.blocks",
    # timm's Swin merges patches at the start of a stage, and not at the end.
    r"^blocks\.(\d)\.downsample": lambda stage: f"layers.{int(stage[1]) + 1}.downsample",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.in_proj_": "attn_pool.qkv.",
    r"^head\.attention\.out_proj": "attn_pool.proj",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.mlp\.": "attn_pool.mlp.",
    r"(self_attn|attention)\.(attention\.|self\.)?([qkv])(uery|ey|alue|_proj)": r"attn.\3",
    r"(self_attn|attention)\.(output\.dense|o_proj|out_proj)": "attn.proj",
    r"attention\.\w+\.relative_position_bias_table": TABLE,
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.(weights_out|down_proj)": "mlp.fc2",
    r"mlp\.gate_proj": "mlp.fc1_g",
    r"mlp\.up_proj": "mlp.fc1_x",
    r"layernorm_before|layer_norm1": "norm1",
    r"layernorm_after|layer_norm2": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^(post_)?layernorm": "norm",
    r"^pre_layrnorm": "norm_pre",
}


def from_transformers(name: str) -> str:
    """timm's name for a module or a tensor of transformers."""
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def add_missing_biases(tensors: Tensors) -> None:
    for name in [name for name in tensors if name.endswith(".weight")]:
        zeros = tensors[name].new_zeros(len(tensors[name]))
        tensors.setdefault(name.removesuffix("weight") + "bias", zeros)


def convert_block(tensors: Tensors, block: str, heads: int, is_gated: bool) -> None:
    """Folds in the scales of its layers, and orders their rows as ours. It writes in place."""
    for scale, layer in _SCALED_LAYERS.items():
        if (gamma := tensors.pop(f"{block}.{scale}", None)) is not None:
            tensors[f"{block}.{layer}.weight"] *= gamma[:, None]
            tensors[f"{block}.{layer}.bias"] *= gamma
    _interleave(tensors, f"{block}.attn.qkv", [f"{block}.attn.{part}" for part in "qkv"], heads)
    if is_gated:
        _interleave(tensors, f"{block}.mlp.fc1", [f"{block}.mlp.fc1_{part}" for part in "gx"])


def _interleave(tensors: Tensors, layer: str, parts: list[str], units: int | None = None) -> None:
    """Puts the rows of each head or channel together, so that a leading slice holds whole ones."""
    for leaf in LEAVES:
        if (rows := tensors.get(f"{layer}.{leaf}")) is None:
            rows = torch.cat([tensors.pop(f"{part}.{leaf}") for part in parts])
        rows = rows.unflatten(0, (len(parts), units or len(rows) // len(parts), -1))
        tensors[f"{layer}.{leaf}"] = rows.transpose(0, 1).flatten(0, 2)
