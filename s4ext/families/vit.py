"""The ViT family: timm's model, or AutoFormer's with relative positions and mean pooling."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families.family import Family, check_hidden
from s4ext.ops.library import MAX_HEAD_DIM
from s4ext.ops.operands import OFFSET_ENTRIES, Layer, RelativePositions
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import leading
from s4ext.space import Decision, Value
from s4ext.steps.mlp import Mlp
from s4ext.steps.slices import Parameters, Shape
from s4ext.steps.step import Branch, Step, Weights, layer_shapes, norm_of

_TIMM_EPS, _AUTOFORMER_EPS = 1e-6, 1e-5


@dataclass(frozen=True, kw_only=True)
class ViT(Family):
    """Patch embedding, class token, learned positions, pre-norm blocks, final norm and head.

    `norm_eps` defaults to AutoFormer's 1e-5 with relative positions, and else to timm's 1e-6.
    `moving_qkv_bias` cuts the QKV bias as AutoFormer's checkpoints need it.
    """

    name: ClassVar[str] = "vit"
    image_size: int = 224
    patch_size: int = 16
    num_classes: int = 1000
    in_chans: int = 3
    head_dim: int = 64
    relative_position: bool = False
    pool: str = "cls"
    norm_eps: float | None = None
    moving_qkv_bias: bool = False

    def __post_init__(self) -> None:
        self._require_counts("image_size", "patch_size", "num_classes", "in_chans", "head_dim")
        if self.image_size % self.patch_size:
            raise S4Error(
                f"patch_size {self.patch_size} does not divide image_size {self.image_size}"
            )
        if self.head_dim > MAX_HEAD_DIM:
            raise S4Error(f"head_dim is at most {MAX_HEAD_DIM}, not {self.head_dim}")
        for option in ("relative_position", "moving_qkv_bias"):
            if not isinstance(getattr(self, option), bool):
                raise S4Error(f"{option} is True or False, not {getattr(self, option)!r}")
        if self.pool not in ("cls", "mean"):
            raise S4Error(f'pool is "cls" or "mean", not {self.pool!r}')
        eps = self.norm_eps
        if eps is not None and not (isinstance(eps, float) and 0 < eps < 1):
            raise S4Error(f"norm_eps must be a number between 0 and 1, not {eps!r}")

    @property
    def dimensions(self) -> tuple[str, ...]:
        return ("embed_dim", "depth", "num_heads", "mlp_ratio")

    @property
    def _grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def _tokens(self) -> int:
        return self._grid**2 + 1

    @property
    def _eps(self) -> float:
        return self.norm_eps or (_AUTOFORMER_EPS if self.relative_position else _TIMM_EPS)

    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        check_hidden(choices)

    def layout(self, embed_dim: int, depth: int) -> list[Step | Decision[Step]]:
        layout: list[Step | Decision[Step]] = [Patches(self), Stem(self, embed_dim)]
        for block in range(depth):
            name = f"blocks.{block}"
            layout.append(Decision("num_heads", block, partial(self._attention, name, embed_dim)))
            layout.append(Decision("mlp_ratio", block, partial(self._mlp, name, embed_dim)))
        return [*layout, Head(self, embed_dim)]

    def _attention(self, block: str, width: int, heads: Value) -> Step:
        return Attention(self, block, width, int(heads))

    def _mlp(self, block: str, width: int, ratio: Value) -> Step:
        return Mlp(block, self._tokens, width, math.floor(width * ratio), self._eps)


@dataclass(frozen=True)
class Patches(Step):
    """Cuts images into rows, with zeros where the class token goes. All widths share it."""

    vit: ViT

    def shapes(self) -> dict[str, Shape]:
        return {}

    @property
    def paper_params(self) -> int:
        return 0

    @property
    def macs(self) -> int:
        return 0

    @property
    def output_elements(self) -> int:
        return self.vit._tokens * self.vit.in_chans * self.vit.patch_size**2

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        side = (self.vit._grid, self.vit.patch_size)
        patches = x.unflatten(3, side).unflatten(2, side).permute(0, 2, 4, 1, 3, 5)
        return F.pad(patches.flatten(3).flatten(1, 2), (0, 0, 1, 0)).contiguous()


def _token_offsets(parameter: Parameters) -> Tensor:
    """All that is added to the projected patches: the class token, their bias and the positions."""
    positions, bias = parameter("pos_embed")[0], parameter("patch_embed.proj.bias")
    return positions + torch.cat([parameter("cls_token")[0], bias.expand(len(positions) - 1, -1)])


@dataclass(frozen=True)
class Stem(Step):
    vit: ViT
    width: int

    def shapes(self) -> dict[str, Shape]:
        patch = (self.vit.in_chans, self.vit.patch_size, self.vit.patch_size)
        return {
            "cls_token": (1, 1, self.width),
            "pos_embed": (1, self.vit._tokens, self.width),
            **layer_shapes("patch_embed.proj", self.width, *patch),
        }

    @property
    def paper_params(self) -> int:
        return 1539 * self.width

    @property
    def macs(self) -> int:
        return self.vit.in_chans * self.vit.image_size**2 * self.width

    @property
    def output_elements(self) -> int:
        return self.vit._tokens * self.width

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        projection = weights.layer("patch_embed.proj", bias=False)
        return ops.linear(x, projection, self.width, residual=weights.derived(_token_offsets))


@dataclass(frozen=True)
class _MovingBias:
    """Its leading slice is [q/k/v, head, channel], so the role of an entry depends on `heads`."""

    name: str
    heads: int
    head_dim: int

    def __call__(self, parameter: Parameters) -> Tensor:
        bias = leading(parameter(self.name), 3 * self.heads * self.head_dim)
        return bias.view(3, self.heads, self.head_dim).transpose(0, 1).flatten()


@dataclass(frozen=True)
class Attention(Branch):
    vit: ViT
    block: str
    width: int
    heads: int

    @property
    def _inner(self) -> int:
        return self.heads * self.vit.head_dim

    def shapes(self) -> dict[str, Shape]:
        shapes = {
            **layer_shapes(f"{self.block}.norm1", self.width),
            **layer_shapes(f"{self.block}.attn.qkv", 3 * self._inner, self.width),
            **layer_shapes(f"{self.block}.attn.proj", self.width, self._inner),
        }
        if self.vit.relative_position:
            shapes |= dict.fromkeys(self._table_names, (2, OFFSET_ENTRIES, self.vit.head_dim))
        return shapes

    @property
    def _table_names(self) -> tuple[str, str]:
        return f"{self.block}.attn.key_tables", f"{self.block}.attn.value_tables"

    @property
    def paper_params(self) -> int:
        # Eq. 7's block, less the MLP and its norm. It assumes heads of 64 and relative positions.
        return 7 * self.width + 256 * self.heads * self.width + 192 * self.heads + 7680

    def _macs(self, queries: int) -> int:
        tokens = self.vit._tokens
        return 2 * self._inner * ((tokens + queries) * self.width + tokens * queries)

    @property
    def macs(self) -> int:
        return self._macs(self.vit._tokens)

    @property
    def first_token_macs(self) -> int:
        return self._macs(1)

    @property
    def output_elements(self) -> int:
        return self.vit._tokens * self.width

    @property
    def scratch_elements(self) -> int:
        tokens = self.vit._tokens
        scores = 4 * self.heads * (tokens + OFFSET_ENTRIES) if self.vit.relative_position else 0
        return tokens * (2 * self.width + 6 * self._inner + scores)

    @property
    def size(self) -> int:
        return self.heads

    @property
    def sibling_key(self) -> Hashable:
        return self if self.vit.moving_qkv_bias else replace(self, heads=0)

    def _qkv(self, weights: Weights) -> Layer:
        name = f"{self.block}.attn.qkv"
        if not self.vit.moving_qkv_bias:
            return weights.layer(name)
        bias = weights.derived(_MovingBias(f"{name}.bias", self.heads, self.vit.head_dim))
        return Layer(weights.layer(name, bias=False).weight, bias)

    def run_siblings(
        self,
        ops: Operators,
        weights: Weights,
        x: Tensor,
        sizes: Sequence[int],
        *,
        first_token_only: bool = False,
        add_input: bool = True,
    ) -> list[Tensor]:
        relative = None
        if self.vit.relative_position:
            key_tables, value_tables = map(weights.tensor, self._table_names)
            relative = RelativePositions(key_tables, value_tables, self.vit._grid)
        return ops.attention(
            x,
            self._qkv(weights),
            weights.layer(f"{self.block}.attn.proj"),
            sizes,
            self.vit.head_dim,
            norm=norm_of(weights, f"{self.block}.norm1", self.vit._eps),
            relative=relative,
            queries=1 if first_token_only else None,
            add_input=add_input,
        )


@dataclass(frozen=True)
class Head(Step):
    vit: ViT
    width: int

    def shapes(self) -> dict[str, Shape]:
        classifier = layer_shapes("head", self.vit.num_classes, self.width)
        return layer_shapes("norm", self.width) | classifier

    @property
    def macs(self) -> int:
        return self.width * self.vit.num_classes

    @property
    def output_elements(self) -> int:
        return self.vit.num_classes

    @property
    def scratch_elements(self) -> int:
        return 2 * self.vit._tokens * self.width + 3 * self.vit.num_classes

    def reads_first_token_only(self, first_token_only: bool) -> bool:
        return self.vit.pool == "cls"

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        norm, head = norm_of(weights, "norm", self.vit._eps), weights.layer("head")
        if self.vit.pool == "cls":
            return ops.linear(x[:, 0], head, self.vit.num_classes, norm=norm, out_fp32=True)
        return ops.linear(ops.norm(x[:, 1:], norm), head, self.vit.num_classes, out_fp32=True)
