"""The ladder-side decoder: one query that reads the last layers of a frozen backbone."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families.backbone import Backbone, BackboneConfig
from s4ext.families.family import Family, nearest_multiples
from s4ext.families.options import check_hidden
from s4ext.geometry import Geometry
from s4ext.hub import full_name, is_folder
from s4ext.ops.library import MAX_HEAD_DIM
from s4ext.ops.operators import Operators
from s4ext.space import Decision, Subnet, Value
from s4ext.steps.front_end import FrontEnd
from s4ext.steps.head import Head
from s4ext.steps.mlp import Mlp
from s4ext.steps.slices import Shape, Slice
from s4ext.steps.step import Branch, Side, Step, Weights, layer_shapes, norm_of

# OpenAI's ViT-B/16. timm knows its config without the network, and needs no extra.
CLIP = "vit_base_patch16_clip_quickgelu_224.openai"
_EPS = 1e-5
_MOVED_BACKBONE = "backbone"


@dataclass(frozen=True, kw_only=True, eq=False)
class LadderDecoder(Family):
    """A learned query, blocks of cross-attention and MLP, a final norm and a head.

    Block i attends to the tokens of the backbone's i-th layer from the end, so depths share a
    prefix. It has three norms: for the query, the tokens and the MLP's input. The dimensions are
    `embed_dim`, `depth` (at most the backbone's layers), and for each block `mlp_ratio`.

    Args:
        backbone: a ViT's timm name, its Hugging Face name, or a folder. It is frozen, and no size
            counts it. Only its config is read until a network is built.
        num_classes: the number of outputs.
        head_dim: each head's channels. It divides `embed_dim`.
        image_size: the side of the square images. The default is the backbone's own.

    Raises:
        S4Error: if an option is wrong, or the backbone cannot be read.
    """

    name: ClassVar[str] = "ladder"
    backbone: str = CLIP
    num_classes: int = 1000
    head_dim: int = 32
    image_size: int | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self._require_counts("num_classes", "head_dim")
        if self.image_size is not None:
            self._require_counts("image_size")
        if self.head_dim > MAX_HEAD_DIM:
            raise S4Error(f"head_dim is at most {MAX_HEAD_DIM}, not {self.head_dim}")
        if not isinstance(self.backbone, str | os.PathLike) or not str(self.backbone).strip():
            raise S4Error(f"backbone is a model's name or a folder, not {self.backbone!r:.60}")
        object.__setattr__(self, "backbone", full_name(os.fspath(self.backbone).strip()))
        object.__setattr__(self, "image_size", self._config.image_size)
        object.__setattr__(self, "in_chans", len(self._config.mean))

    @cached_property
    def _config(self) -> BackboneConfig:
        return BackboneConfig.read(self.backbone, self.image_size)

    # Layouts and sizes are remembered by family, and a name may come to mean another model.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, LadderDecoder) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @cached_property
    def _key(self) -> Hashable:
        return astuple(self), self._config

    @classmethod
    def options_beside(cls, options: dict[str, Any], folder: Path) -> dict[str, Any]:
        name, moved = options["backbone"], folder / _MOVED_BACKBONE
        if not is_folder(name) or Path(name).is_dir():
            return options
        if not moved.is_dir():
            raise S4Error(f"the backbone is no longer in {name}: put it back, or in {moved}")
        return options | {"backbone": str(moved)}

    @property
    def dimensions(self) -> tuple[str, ...]:
        return ("embed_dim", "depth", "mlp_ratio")

    def preprocessing(self) -> tuple[tuple[float, ...], tuple[float, ...], Geometry]:
        return self._config.mean, self._config.std, self._config.geometry

    def front_end(self, largest: Subnet) -> FrontEnd:
        return Backbone(self._config, largest.depth)

    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        for width in choices["embed_dim"]:
            if width % self.head_dim:
                raise S4Error(
                    f"heads of {self.head_dim} do not divide embed_dim {width}: "
                    f"use {nearest_multiples(int(width), self.head_dim)}"
                )
        if (depth := max(choices["depth"])) > (layers := self._config.layers):
            raise S4Error(
                f"depth {depth} needs {depth} layers, but backbone {self.backbone} has {layers}: "
                f"use {layers} or less"
            )
        check_hidden(choices)

    def layout(self, embed_dim: int, depth: int) -> list[Step | Decision[Step]]:
        """`depth` blocks of width `embed_dim`, between the query and the head."""
        layout: list[Step | Decision[Step]] = [Query(embed_dim)]
        for block in range(depth):
            name = f"blocks.{block}"
            read = KeysAndValues(name, block, self._config.tokens, self._config.width, embed_dim)
            layout.append(CrossAttention(read, self.head_dim))
            layout.append(Decision("mlp_ratio", block, partial(_mlp, name, embed_dim)))
        return [*layout, Head(1, embed_dim, self.num_classes, _EPS, pool="cls")]


@dataclass(frozen=True)
class Query(Step):
    width: int

    def shapes(self) -> dict[str, Shape]:
        return {"query": (1, 1, self.width)}

    @property
    def macs(self) -> int:
        return 0

    @property
    def output_elements(self) -> int:
        return self.width

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        return weights.tensor("query")[..., : self.width].expand(x.shape[0], -1, -1).clone()


@dataclass(frozen=True)
class KeysAndValues(Side):
    """[images, tokens, keys or values, width], from one layer of the backbone."""

    block: str
    layer: int
    tokens: int
    backbone_width: int
    width: int

    def slices(self) -> Sequence[Slice]:
        return [Slice(f"{self.block}.attn.kv", (2, self.width), (self.backbone_width,))]

    def shapes(self) -> dict[str, Shape]:
        norm = layer_shapes(f"{self.block}.token_norm", self.backbone_width)
        return norm | self.slices()[0].shapes()

    @property
    def macs(self) -> int:
        return self.output_elements * self.backbone_width

    @property
    def output_elements(self) -> int:
        return self.tokens * 2 * self.width

    @property
    def scratch_elements(self) -> int:
        return 2 * self.tokens * (self.backbone_width + self.width)

    @property
    def size(self) -> int:
        return self.width

    @cached_property
    def sibling_key(self) -> Hashable:
        return replace(self, width=0)

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        norm = norm_of(weights, f"{self.block}.token_norm", _EPS)
        layer = weights.sliced(self.slices()[0])
        return ops.linear(x[:, self.layer], layer, 2 * self.width, norm=norm).unflatten(2, (2, -1))


@dataclass(frozen=True)
class CrossAttention(Branch):
    read: KeysAndValues
    head_dim: int

    def sides(self) -> Sequence[Side]:
        return (self.read,)

    def slices(self) -> Sequence[Slice]:
        return self.read.slices()

    def shapes(self) -> dict[str, Shape]:
        block, width = self.read.block, self.read.width
        return {
            **layer_shapes(f"{block}.norm1", width),
            **layer_shapes(f"{block}.attn.q", width, width),
            **self.read.shapes(),
            **layer_shapes(f"{block}.attn.proj", width, width),
        }

    @property
    def macs(self) -> int:
        return self.read.macs + 2 * self.size * (self.size + self.read.tokens)

    @property
    def output_elements(self) -> int:
        return self.size

    @property
    def scratch_elements(self) -> int:
        return 4 * self.size + self.read.output_elements

    @property
    def size(self) -> int:
        return self.read.width

    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Any,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        (query, tokens), block = x, self.read.block
        keys, values = tokens.unbind(2)
        norm = norm_of(weights, f"{block}.norm1", _EPS)
        asked = ops.linear(query, weights.layer(f"{block}.attn.q"), self.size, norm=norm)
        mixed = ops.attend(asked, keys, values, self.head_dim)
        proj = weights.layer(f"{block}.attn.proj")
        return [ops.linear(mixed, proj, self.size, residual=query[:, 0] if add_input else None)]


def _mlp(block: str, width: int, ratio: Value) -> Step:
    return Mlp(block, 1, width, math.floor(width * ratio), _EPS)
