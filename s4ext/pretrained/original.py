"""Another library's ViT, in our terms."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families import ViT
from s4ext.space.values import Number, plain
from s4ext.supernet import Preprocessing

LAYER = re.compile(r"patch_embed\.proj|blocks\.\d+\.(attn\.(qkv|[qkv]|proj)|mlp\.fc[12])")
KNOWN = re.compile(
    r"cls_token|pos_embed|blocks\.\d+\.ls[12]\.gamma|"
    rf"({LAYER.pattern}|(fc_)?norm|head|blocks\.\d+\.norm[12])\.(weight|bias)"
)
_BLOCK = re.compile(r"^blocks\.(\d+)")
_SCALED_LAYERS = {"ls1.gamma": "attn.proj", "ls2.gamma": "mlp.fc2"}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a ViT's weights do not say."""

    width: int
    heads: int
    eps: float
    pool: str
    parts: frozenset[str]
    """timm's names of its tensors, but for the head's, with block 0 standing for every block."""
    renamed: Callable[[str], str] = str
    """timm's name for a module or a tensor."""
    preprocessing: Preprocessing
    """At the size that the model takes, which may not be that of its positions."""
    fits_positions: bool = False
    """Whether the model resamples its positions to the images by itself."""
    antialias: bool
    """Whether its library smooths the positions when it resamples them."""
    class_names: Sequence[str] | None = None
    class_descriptions: Sequence[str] | None = None


@dataclass(frozen=True)
class Original:
    """`tensors` has our names and order, and no head if the model has none."""

    family: ViT
    limits: dict[str, Number]
    tensors: dict[str, Tensor]
    preprocessing: Preprocessing
    antialias: bool
    class_names: tuple[str, ...] | None
    class_descriptions: tuple[str, ...] | None

    def positions(self, family: ViT) -> Tensor:
        """For the family's image size, as the model's own library resamples them."""
        from timm.layers import resample_abs_pos_embed

        grid = [family._grid] * 2
        return resample_abs_pos_embed(self.tensors["pos_embed"], grid, antialias=self.antialias)


def unsupported(origin: str, feature: str) -> S4Error:
    return S4Error(f"{origin} has {feature}, which s4ext's ViT cannot represent: use a plain ViT")


def parts_of(names: Iterable[str]) -> frozenset[str]:
    return frozenset(_BLOCK.sub("blocks.0", name) for name in names if not name.startswith("head."))


def check_known(names: Iterable[str], origin: str) -> None:
    if unknown := [name for name in names if not KNOWN.fullmatch(name)]:
        raise unsupported(origin, f"the parameter {unknown[0]}")


def check_complete(state: Mapping[str, Tensor], architecture: Architecture, origin: str) -> None:
    """That a file's tensors, under timm's names, are those of the architecture given for it."""
    check_known(state, origin)
    if others := sorted(parts_of(state) - architecture.parts):
        raise S4Error(f"{origin} holds {others[0]}, which its architecture lacks: name its own")
    for part in sorted(architecture.parts):
        for block in _blocks(state) or [0]:
            if (name := _BLOCK.sub(f"blocks.{block}", part)) not in state:
                raise S4Error(f"{origin} has no weights for {name}")
    if (width := state["cls_token"].shape[-1]) != architecture.width:
        raise S4Error(
            f"{origin} is {width} wide, and its architecture {architecture.width}: name its own"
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


def from_timm_layout(state: dict[str, Tensor], architecture: Architecture, origin: str) -> Original:
    """From tensors with timm's names and order. Queries, keys and values may lie apart."""
    check_known(state, origin)
    blocks, heads = _blocks(state), architecture.heads
    tensors = {}
    for name, value in state.items():
        name = _BLOCK.sub(lambda block: f"blocks.{blocks.index(int(block[1]))}", name)
        # On the class token, a norm after pooling is the same as one before it.
        tensors[name.removeprefix("fc_")] = value.detach().to("cpu", torch.float32, copy=True)
    for name in [name for name in tensors if name.endswith(".weight")]:
        tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros(len(tensors[name])))
    for block in range(len(blocks)):
        _fold_layer_scales(tensors, f"blocks.{block}")
        _order_by_head(tensors, f"blocks.{block}.attn", heads)
    inner, hidden = _block_sizes(tensors, len(blocks), origin)
    width, channels, patch, _ = tensors["patch_embed.proj.weight"].shape
    if "head.weight" in tensors:
        check_head_inputs(tensors["head.weight"].shape[-1], width, origin)

    own_size = architecture.preprocessing.image_size
    grid = _complete_positions(tensors, own_size // patch, origin)
    family = ViT(
        image_size=own_size if architecture.fits_positions else patch * grid,
        patch_size=patch,
        in_chans=channels,
        num_classes=len(tensors["head.bias"]) if "head.bias" in tensors else ViT.num_classes,
        head_dim=inner // heads,
        pool=architecture.pool,
        norm_eps=None if architecture.eps == ViT()._eps else architecture.eps,
    )
    ratio = plain(Fraction(hidden, width))
    classes = len(tensors.get("head.bias", ()))
    names, descriptions = (
        tuple(each) if each and len(each) == classes else None
        for each in (architecture.class_names, architecture.class_descriptions)
    )
    return Original(
        family,
        {"embed_dim": width, "depth": len(blocks), "num_heads": heads, "mlp_ratio": ratio},
        tensors,
        _for_family(architecture.preprocessing, family),
        architecture.antialias,
        names,
        descriptions,
    )


def check_head_inputs(inputs: int, width: int, origin: str) -> None:
    if inputs == 2 * width:
        raise S4Error(
            f"{origin} classifies the class token joined with the mean of the patches, which "
            "s4ext's ViT cannot represent: start from its backbone"
        )
    if inputs != width:
        raise unsupported(origin, f"a head with {inputs} inputs on tokens of {width}")


def _blocks(state: Mapping[str, Tensor]) -> list[int]:
    """Their numbers, which have gaps if some were cut out."""
    return sorted({int(block[1]) for block in map(_BLOCK.match, state) if block})


def _fold_layer_scales(tensors: dict[str, Tensor], block: str) -> None:
    for scale, layer in _SCALED_LAYERS.items():
        if (gamma := tensors.pop(f"{block}.{scale}", None)) is not None:
            tensors[f"{block}.{layer}.weight"] *= gamma[:, None]
            tensors[f"{block}.{layer}.bias"] *= gamma


def _order_by_head(tensors: dict[str, Tensor], attention: str, heads: int) -> None:
    for leaf in ("weight", "bias"):
        name = f"{attention}.qkv.{leaf}"
        if name not in tensors:
            tensors[name] = torch.cat([tensors.pop(f"{attention}.{part}.{leaf}") for part in "qkv"])
        tensors[name] = tensors[name].unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)


def _block_sizes(tensors: dict[str, Tensor], depth: int, origin: str) -> tuple[int, int]:
    """The widths inside attention and inside the MLP."""
    sizes = {
        (len(tensors[f"blocks.{i}.attn.qkv.bias"]) // 3, len(tensors[f"blocks.{i}.mlp.fc1.bias"]))
        for i in range(depth)
    }
    if len(sizes) != 1:
        raise unsupported(origin, "blocks of different sizes" if sizes else "no blocks")
    return sizes.pop()


def _complete_positions(tensors: dict[str, Tensor], usual_grid: int, origin: str) -> int:
    """Gives zeros to the tokens that have no position, and returns the side of the grid."""
    width = tensors["cls_token"].shape[-1]
    positions = tensors.get("pos_embed", torch.zeros(1, usual_grid**2, width))
    grid = math.isqrt(count := positions.shape[1])
    if count > grid**2 + 1:
        raise unsupported(origin, f"{count} positions, and so images that are not square")
    tensors["pos_embed"] = F.pad(positions, (0, 0, grid**2 + 1 - count, 0))
    return grid


def _for_family(preprocessing: Preprocessing, family: ViT) -> Preprocessing:
    mean, std = preprocessing.mean, preprocessing.std
    if len(mean) != family.in_chans:
        mean, std = ((sum(values) / len(values),) * family.in_chans for values in (mean, std))
    return replace(preprocessing, image_size=family.image_size, mean=mean, std=std)
