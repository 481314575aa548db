"""Finds a model and its head among the tensors of a file, whatever module held them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from torch import Tensor

from s4ext.errors import S4Error
from s4ext.pretrained.original import Architecture, unsupported
from s4ext.pretrained.weight_files import OF_THE_TRAINING, prefix_of

_OWN = ("blocks.", "layers.", "patch_embed.", "attn_pool.", "norm.", "norm_pre.", "fc_norm.")
_SECOND_HEAD = re.compile(r"(.*\.)?(head_dist|distillation_classifier)\.(weight|bias)")


def timm_layout(
    weights: Mapping[str, Tensor], architecture: Architecture, origin: str
) -> dict[str, Tensor]:
    """The tensors under timm's names."""
    if adapted := next((name for name in weights if "lora_" in name.lower()), None):
        raise S4Error(
            f"{origin} holds {adapted}, but not the scale of its LoRA: pass the module, or the "
            "folder that peft's save_pretrained writes"
        )
    prefix = prefix_of(weights, origin)
    state, others, has_pooler = {}, {}, False
    for name, value in weights.items():
        own = architecture.renamed(name.removeprefix(prefix)) if name.startswith(prefix) else ""
        if re.search(architecture.unused, name):
            continue
        if own.startswith(_OWN) or own in architecture.parts:
            state[own] = value
        elif own.startswith("pooler."):
            has_pooler = True
        elif not OF_THE_TRAINING.search(name):
            others[name] = value
    head = head_among(others, origin)
    if head and has_pooler:
        raise S4Error(
            f"{origin} holds a pooler beside {next(iter(others))}, and does not say whether the "
            "head reads it: pass the module"
        )
    return state | head


def head_among(others: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """One linear layer may lie outside, or DeiT's two. Nothing says how more would be joined."""
    head = {
        found[0]: f"head_dist.{found[3]}" for found in map(_SECOND_HEAD.fullmatch, others) if found
    }
    layer = next((n for n, value in others.items() if value.dim() == 2 and n not in head), "")
    head |= {layer.removesuffix("weight") + leaf: f"head.{leaf}" for leaf in ("weight", "bias")}
    if extra := [name for name in others if name not in head]:
        raise unsupported(origin, f"the parameter {extra[0]}")
    return {head[name]: value for name, value in others.items()}
