"""Merges a LoRA adapter, as peft saves it, into the weights that it adapts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from s4ext.errors import S4Error
from s4ext.pretrained.original import LAYER, Architecture
from s4ext.pretrained.state_dicts import head_among

# The other ways to start an adapter change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_VARIANTS = re.compile(r"use_(?!rslora)\w+|alpha_pattern|layer_replication|alora_\w+|arrow_config")
_WRAPPERS = re.compile(
    r"^base_model\.model\.((vit|deit|swin|dinov2\w*|vision_model|timm_model)\.)?|\.base_layer"
)
_HEAD = re.compile(r"^(classifier|cls_classifier|visual_projection|head\.fc)\.")
# With bias="all", a module that is saved whole has its bias saved again under these names.
_SPARE = r"\.(modules_to_save|original_module)\."


def check_plain(config: Mapping[str, Any], origin: str) -> None:
    others = [key for key, value in config.items() if value and _VARIANTS.fullmatch(key)]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        others.append("init_lora_weights")
    if config.get("peft_type") != "LORA":
        others = ["peft_type"]
    if others:
        raise S4Error(
            f"{origin} has {others[0]}={config.get(others[0])!r}, and only plain LoRA is read from "
            "a folder: load it with peft and pass the module, or save its merge_and_unload()"
        )


def merged(
    base: dict[str, Tensor],
    adapter: Mapping[str, Tensor],
    config: Mapping[str, Any],
    architecture: Architecture,
    origin: str,
) -> tuple[dict[str, Tensor], bool]:
    """The weights under timm's names, as `base` has them, and whether the head is a new one."""
    own = {architecture.renamed(_WRAPPERS.sub("", name)): value for name, value in adapter.items()}
    skipped = re.compile(f"{_SPARE}|{architecture.unused}")
    own = {
        _HEAD.sub("head.", name): value for name, value in own.items() if not skipped.search(name)
    }
    layers = [name.removesuffix(".lora_A.weight") for name in own if "lora_A.weight" in name]
    factors = {
        layer: [own.pop(f"{layer}.lora_{side}.weight").float() for side in "AB"] for layer in layers
    }
    state = base | {name: value for name, value in own.items() if name in base}
    if others := {name: value for name, value in own.items() if name not in base}:
        state |= head_among(others, origin)
    for layer, (down, up) in factors.items():
        if layer.startswith("pooler."):
            continue
        name, change = f"{layer}.weight", up.flatten(1) @ down.flatten(1)
        is_layer = (LAYER.fullmatch(layer) or layer == "head") and name in state
        if not is_layer or change.shape != state[name].flatten(1).shape:
            raise S4Error(f"{origin} adapts a {layer} that its base model does not have")
        rank = len(down) ** 0.5 if config.get("use_rslora") else len(down)
        scale = config.get("lora_alpha", 8) / rank
        state[name] = state[name].float() + scale * change.view(state[name].shape)
    return state, bool(others) or "head.weight" in own
