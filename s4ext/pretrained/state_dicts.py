"""Finds a ViT and its head among the tensors of a file, whatever module held them."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from s4ext.errors import S4Error
from s4ext.pretrained.original import Architecture, unsupported
from s4ext.pretrained.weight_files import OF_THE_TRAINING, prefix_of

_POOLER = "pooler."
_LEAVES = ("weight", "bias")


def timm_layout(
    weights: Mapping[str, Tensor], architecture: Architecture, origin: str, saved_as: str = ""
) -> dict[str, Tensor]:
    """The tensors under timm's names. `saved_as` is their class in transformers, if known."""
    if adapted := next((name for name in weights if "lora_" in name.lower()), None):
        raise S4Error(
            f"{origin} holds {adapted}, but not the scale of its LoRA: pass the module, or the "
            "folder that peft's save_pretrained writes"
        )
    prefix = prefix_of(weights, origin)
    state, others = {}, {}
    for name, value in weights.items():
        own = architecture.renamed(name.removeprefix(prefix)) if name.startswith(prefix) else ""
        if own.startswith(("blocks.", "patch_embed.", "norm.", "fc_norm.")) or (
            own in architecture.parts
        ):
            state[own] = value
        elif not own.startswith(_POOLER) and not OF_THE_TRAINING.search(name):
            others[name] = value
    if not others or saved_as.endswith("ForMaskedImageModeling"):
        return state
    head = head_among(others, origin)
    has_pooler = any(name.startswith(prefix + _POOLER) for name in weights)
    if has_pooler and not saved_as.endswith("ForImageClassification"):
        raise S4Error(
            f"{origin} holds a pooler beside {next(iter(others))}, and does not say whether the "
            "head reads it: pass the module"
        )
    return state | head


def head_among(others: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """One linear layer may lie outside the ViT. Nothing says how more would be joined."""
    layer = next((name for name, value in others.items() if value.dim() == 2), "")
    head = {layer.removesuffix("weight") + leaf: f"head.{leaf}" for leaf in _LEAVES}
    if extra := [name for name in others if name not in head]:
        raise unsupported(origin, f"the parameter {extra[0]}")
    return {head[name]: value for name, value in others.items()}
