"""Another library's model, in our terms. Until they are converted, tensors have timm's names."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families import Swin, ViT
from s4ext.pretrained.filling import filled
from s4ext.space import Subnet
from s4ext.space.values import Number
from s4ext.supernet import Model, Preprocessing
from s4ext.timm_layout import TABLE

BLOCK = re.compile(r"^(layers\.\d+\.)?blocks\.\d+")
LAYER = re.compile(
    rf"patch_embed\.proj|layers\.\d\.downsample\.reduction|({BLOCK.pattern}|attn_pool)\."
    r"((attn\.)?(qkv|kv|[qkv]|proj)|mlp\.fc(1|1_g|1_x|2))"
)
NORM = (
    r"(fc_|patch_embed\.|attn_pool\.|layers\.\d\.downsample\.)?norm|norm_pre|"
    rf"{BLOCK.pattern}\.(norm[12]|attn\.[qk]_norm)"
)
KNOWN = re.compile(
    rf"(cls|dist|reg)_token|pos_embed|attn_pool\.latent|({LAYER.pattern}|{NORM}|head(_dist)?)"
    rf"\.(weight|bias)|{BLOCK.pattern}\.(ls[12]\.gamma|attn\.relative_position_bias_table)"
)
DINOV2_SIZE = {518: 224}
"""DINOv2 is published with positions for 518 px, and its authors classify at 224."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a model's weights do not say."""

    family: ViT | Swin
    """With its options. The sizes are read from the weights."""
    width: int
    heads: int
    parts: frozenset[str]
    """The names of its tensors, but for the head's, with block 0 standing for every block."""
    placed: int = 0
    """How many of the tokens before the patches have a position."""
    renamed: Callable[[str], str] = str
    """timm's name for a module or a tensor."""
    unused: str
    """A pattern for the tensors of a file that an image's output does not depend on."""
    projection: int | None = None
    """A head with this many outputs and no bias gives CLIP's features, and not logits."""
    joins_mean: bool = False
    """Whether a head with twice the inputs reads the class token and the mean of the patches."""
    pools_two_ways: bool = False
    """Whether its library's classifier pools otherwise than the model that this describes."""
    preprocessing: Preprocessing
    """At the size that the model takes, which may not be that of its positions."""
    usual_size: int | None = None
    """The image size that it is used at, if not the one that it was built for."""
    fits_positions: bool = False
    """Whether the model resamples its positions to the images by itself."""
    antialias: bool
    """Whether its library smooths the positions when it resamples them."""
    class_names: Sequence[str] | None = None
    class_descriptions: Sequence[str] | None = None

    def has_classifier(self, state: Mapping[str, Tensor]) -> bool:
        if "head.weight" not in state:
            return False
        has_bias = "head.bias" in state and bool(state["head.bias"].any())
        return has_bias or len(state["head.weight"]) != self.projection


@dataclass(frozen=True)
class Original:
    """`tensors` are those of `subnet` in `family`, which goes by channels, at their own size."""

    family: ViT | Swin
    subnet: Subnet
    limits: dict[str, Number]
    tensors: dict[str, Tensor]
    preprocessing: Preprocessing
    architecture: Architecture
    class_names: tuple[str, ...] | None
    class_descriptions: tuple[str, ...] | None

    def tensors_at(self, image_size: int) -> dict[str, Tensor]:
        """With the positions resampled as its library does it, or timm for a Swin's tables."""
        from timm.layers import resample_abs_pos_embed, resize_rel_pos_bias_table

        tensors, family = dict(self.tensors), replace(self.family, image_size=image_size)
        if isinstance(family, ViT):
            tensors["pos_embed"] = resample_abs_pos_embed(
                tensors["pos_embed"],
                [image_size // family.patch_size] * 2,
                num_prefix_tokens=family.prefix_tokens,
                antialias=self.architecture.antialias,
            )
        for name, shape in shapes_of(family, self.subnet).items():
            if name.endswith(TABLE) and tensors[name].shape != shape:
                window = (math.isqrt(shape[0]) + 1) // 2
                tensors[name] = resize_rel_pos_bias_table(tensors[name], (window, window), shape)
        return tensors

    def model(
        self, family: ViT | Swin, head: dict[str, Tensor], names: Sequence[str] | None = None
    ) -> Model:
        """With a copy of the weights. `family` may have another image size, and another head."""
        preprocessing = replace(self.preprocessing, image_size=family.image_size)
        tensors = self.tensors_at(family.image_size) | head
        return filled(
            lambda: Model(family, self.subnet, preprocessing, names), tensors, "the original"
        )

    def features(self, image_size: int) -> Model:
        """The model up to what its head reads."""
        family = replace(classifying(self.family, 1), image_size=image_size)
        inputs = shapes_of(family, self.subnet)["head.weight"][1:]
        count = math.prod(inputs)
        head = {"head.weight": torch.eye(count).view(-1, *inputs), "head.bias": torch.zeros(count)}
        return self.model(replace(family, num_classes=count), head)


def shapes_of(family: ViT | Swin, subnet: Subnet) -> dict[str, tuple[int, ...]]:
    return {name: shape for step in family.steps(subnet) for name, shape in step.shapes().items()}


def classifying(family: ViT | Swin, classes: int) -> ViT | Swin:
    """The family with a classifier, whatever it had before."""
    if isinstance(family, Swin):
        return replace(family, outputs_features=False, num_classes=classes)
    return replace(family, outputs_features=False, feature_head=False, num_classes=classes)


def unsupported(origin: str, feature: str) -> S4Error:
    return S4Error(f"{origin} has {feature}, which s4ext cannot represent")


def stated_eps(eps: float) -> float | None:
    """A ViT's `norm_eps`, which leaves timm's unsaid."""
    return None if eps == ViT()._eps else eps


def check_swin(stages: int, patch_size: int, eps: float, activation: str, origin: str) -> None:
    found = {"stages": stages, "patch_size": patch_size, "eps": eps, "activation": activation}
    for (name, value), ours in zip(found.items(), (4, 4, 1e-5, "gelu"), strict=True):
        if value != ours:
            raise unsupported(origin, f"{name}={value}, where a Swin has {ours}")


def blocks_in(names: Iterable[str]) -> list[str]:
    """Their names, in order. The numbers have gaps if some were cut out."""
    blocks = {block[0] for block in map(BLOCK.match, names) if block}
    return sorted(blocks, key=lambda block: list(map(int, re.findall(r"\d+", block))))


def parts_of(names: Iterable[str]) -> frozenset[str]:
    return frozenset(BLOCK.sub("blocks.0", name) for name in names if not name.startswith("head"))


def check_known(names: Iterable[str], origin: str) -> None:
    if unknown := [name for name in names if not KNOWN.fullmatch(name)]:
        raise unsupported(origin, f"the parameter {unknown[0]}")


def check_complete(state: Mapping[str, Tensor], architecture: Architecture, origin: str) -> None:
    """That a file's tensors are those of the architecture given for it."""
    check_known(state, origin)
    # transformers saves the two halves of a gated layer apart or together.
    names, parts = (
        {re.sub("fc1_[gx]", "fc1", name) for name in each} for each in (state, architecture.parts)
    )
    if others := sorted(parts_of(names) - parts):
        raise S4Error(f"{origin} holds {others[0]}, which its architecture lacks: name its own")
    for block in blocks_in(state) or ["blocks.0"]:
        if missing := sorted({BLOCK.sub(block, part) for part in parts} - names):
            raise S4Error(f"{origin} has no weights for {missing[0]}")
    if (width := len(state["patch_embed.proj.weight"])) != architecture.width:
        raise S4Error(
            f"{origin} is {width} wide, and its architecture {architecture.width}: name its own"
        )
    if architecture.pools_two_ways and architecture.has_classifier(state):
        raise S4Error(
            f"{origin} has a classifier, and does not say how the tokens are pooled for it: pass "
            "the module"
        )


def class_names_in(labels: Any, origin: str) -> list[str] | None:
    """From a list, or a mapping from or to the rows of the head. Placeholders are no names."""
    if isinstance(labels, Mapping):
        if not all(str(key).isdecimal() for key in labels):
            labels = {row: name for name, row in labels.items()}
        if not all(str(key).isdecimal() for key in labels):
            raise S4Error(f"the labels of {origin} must map the rows of its head to names")
        rows = {int(row): name for row, name in labels.items()}
        # Twice as many at most, so that a wild row number takes no memory.
        count = min(max(rows, default=-1) + 1, 2 * len(rows))
        labels = [rows.get(row, f"LABEL_{row}") for row in range(count)]
    names = list(map(str, labels or ()))
    return None if names == [f"LABEL_{row}" for row in range(len(names))] else names
