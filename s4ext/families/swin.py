"""The Swin family: timm's Swin v1, with a choice of width, third-stage depth and MLP ratios."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families.family import Family
from s4ext.families.stages import (
    EPS,
    STAGES,
    PooledHead,
    Stage,
    check_widths,
    for_each_stage,
    normalised,
    stages,
)
from s4ext.ops.operands import Norm, Stencil, Windows
from s4ext.ops.operators import Operators
from s4ext.space import Decision, Value
from s4ext.steps.mlp import Mlp
from s4ext.steps.slices import Convolution, Flat, Parameters, Shape, Slice, shapes_of
from s4ext.steps.step import Branch, Step, Weights, layer_shapes, norm_of

_PATCH = 4


@dataclass(frozen=True, kw_only=True)
class Swin(Family):
    """Four stages of widths d, 2d, 4d and 8d, with 2, 2, `depth` and 2 blocks.

    The heads are fixed, so their size follows the width. A window shrinks to a smaller map.
    """

    name: ClassVar[str] = "swin"
    image_size: int = 224
    num_classes: int = 1000
    in_chans: int = 3
    num_heads: tuple[int, ...] = (3, 6, 12, 12)
    window_size: int = 7

    def __post_init__(self) -> None:
        self._require_counts("image_size", "num_classes", "in_chans", "window_size")
        object.__setattr__(self, "num_heads", for_each_stage("num_heads", self.num_heads))
        if self.image_size < _PATCH:
            raise S4Error(f"image_size is at least {_PATCH}, one patch, not {self.image_size}")

    @property
    def dimensions(self) -> tuple[str, ...]:
        return ("embed_dim", "depth", "mlp_ratio")

    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        check_widths(choices, self.num_heads, [1] * STAGES)

    def layout(self, embed_dim: int, depth: int) -> list[Step | Decision[Step]]:
        all_stages = stages(self.image_size // _PATCH, embed_dim, self.num_heads)
        layout: list[Step | Decision[Step]] = [PatchEmbedding(all_stages[0], self.in_chans)]
        for stage, blocks in zip(all_stages, (2, 2, depth, 2), strict=True):
            if stage.index:
                layout.append(Merge(all_stages[stage.index - 1], stage))
            size = min(self.window_size, stage.side)
            for block in range(blocks):
                name = f"{stage.name}.blocks.{block}"
                shift = size // 2 if block % 2 and size < stage.side else 0
                layout.append(WindowAttention(stage, name, size, shift))
                mlp = partial(_mlp, stage, name)
                layout.append(Decision("mlp_ratio", stage.block_number(block), mlp))
        return [*layout, PooledHead(all_stages[-1], self.num_classes)]


def _mlp(stage: Stage, block: str, ratio: Value) -> Step:
    return Mlp(block, stage.tokens, stage.width, math.floor(stage.width * ratio), EPS)


@dataclass(frozen=True)
class PatchEmbedding(Step):
    stage: Stage
    channels: int

    def slices(self) -> Sequence[Slice]:
        inputs = (self.channels, _PATCH, _PATCH)
        return [Convolution("patch_embed.proj", (self.stage.width,), inputs)]

    def shapes(self) -> dict[str, Shape]:
        return shapes_of(self.slices()) | layer_shapes("patch_embed.norm", self.stage.width)

    @property
    def paper_params(self) -> int:
        return 49 * self.stage.width

    @property
    def macs(self) -> int:
        return self.stage.tokens * self.slices()[0].elements

    @property
    def output_elements(self) -> int:
        return self.stage.elements

    @property
    def scratch_elements(self) -> int:
        return 2 * self.stage.tokens * (self.stage.width + self.channels * _PATCH**2)

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        layer, stencil = weights.sliced(self.slices()[0]), Stencil(_PATCH, _PATCH)
        maps = ops.convolve(x.permute(0, 2, 3, 1), layer, self.stage.width, stencil)
        return normalised(ops, maps.flatten(1, 2), norm_of(weights, "patch_embed.norm", EPS))


@dataclass(frozen=True)
class Merge(Step):
    """Joins each 2x2 of tokens into one. Each of the four is sliced on its own."""

    before: Stage
    stage: Stage

    @property
    def _name(self) -> str:
        return f"{self.stage.name}.downsample"

    @property
    def _joined(self) -> Shape:
        return (4, self.before.width)

    @property
    def _norm_names(self) -> tuple[str, str]:
        return f"{self._name}.norm.weight", f"{self._name}.norm.bias"

    def slices(self) -> Sequence[Slice]:
        return [Slice(f"{self._name}.reduction", (self.stage.width,), self._joined, bias=False)]

    def shapes(self) -> dict[str, Shape]:
        return dict.fromkeys(self._norm_names, self._joined) | shapes_of(self.slices())

    @property
    def macs(self) -> int:
        return self.stage.tokens * self.slices()[0].elements

    @property
    def output_elements(self) -> int:
        return self.stage.elements

    @property
    def scratch_elements(self) -> int:
        return 7 * self.stage.elements

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        maps, halves = x.unflatten(1, (self.before.side,) * 2), (self.stage.side, 2)
        if self.before.side % 2:
            maps = F.pad(maps, (0, 0, 0, 1, 0, 1))
        # Column before row, as timm orders the four.
        joined = maps.unflatten(2, halves).unflatten(1, halves).permute(0, 1, 3, 4, 2, 5)
        weight, bias = (weights.derived(Flat(name, self._joined)) for name in self._norm_names)
        return ops.linear(
            joined.flatten(3).flatten(1, 2),
            weights.sliced(self.slices()[0]),
            self.stage.width,
            norm=Norm(weight, bias, EPS),
        )


@dataclass(frozen=True)
class _PairBias:
    """Spreads a table with an entry for each offset over the pairs of a window's tokens."""

    table: str
    size: int

    def __call__(self, parameter: Parameters) -> Tensor:
        size, table = self.size, parameter(self.table)
        offsets = table.T.unflatten(1, (2 * size - 1,) * 2)
        # A product with one-hot rows, since a gather's backward pass is not repeatable on a GPU.
        places = torch.arange(size, device=table.device)
        entries = torch.arange(2 * size - 1, device=table.device)
        selects = ((places[:, None] - places + size - 1)[..., None] == entries).to(table.dtype)
        bias = torch.einsum("ack,hkl,bdl->habcd", selects, offsets, selects)
        return bias.reshape(-1, size**2, size**2)


@dataclass(frozen=True)
class WindowAttention(Branch):
    """A narrower subnet takes the first channels of every head."""

    stage: Stage
    block: str
    window: int
    shift: int

    @property
    def _table(self) -> str:
        return f"{self.block}.attn.relative_position_bias_table"

    @property
    def _layers(self) -> Sequence[Slice]:
        heads, head_dim, width = self.stage.heads, self.stage.head_dim, self.stage.width
        return [
            Slice(f"{self.block}.attn.qkv", (heads, 3, head_dim), (width,)),
            Slice(f"{self.block}.attn.proj", (width,), (heads, head_dim)),
        ]

    def slices(self) -> Sequence[Slice]:
        """With the size of the pairs' bias, which an evaluator also keeps."""
        return [*self._layers, Slice(self._table, (self.stage.heads,), (self.window**2,) * 2)]

    def shapes(self) -> dict[str, Shape]:
        return {
            **layer_shapes(f"{self.block}.norm1", self.stage.width),
            self._table: ((2 * self.window - 1) ** 2, self.stage.heads),
            **shapes_of(self._layers),
        }

    @property
    def paper_params(self) -> int:
        return 169 * self.stage.heads + 4 * self.stage.width**2 + 6 * self.stage.width

    @property
    def _padded_tokens(self) -> int:
        return (math.ceil(self.stage.side / self.window) * self.window) ** 2

    @property
    def macs(self) -> int:
        """With the tokens that pad the map, as an extracted model computes them."""
        width = self.stage.width
        return width * (
            self._padded_tokens * (3 * width + 2 * self.window**2) + self.stage.elements
        )

    @property
    def output_elements(self) -> int:
        return self.stage.elements

    @property
    def scratch_elements(self) -> int:
        """PyTorch works in float32 on heads that its fused attention does not take."""
        return self._padded_tokens * (20 * self.stage.width + 7 * self.stage.heads * self.window**2)

    @property
    def size(self) -> int:
        return self.stage.heads

    @property
    def sibling_key(self) -> Hashable:
        return self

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
        qkv, proj = map(weights.sliced, self._layers)
        return ops.attention(
            x,
            qkv,
            proj,
            sizes,
            self.stage.head_dim,
            norm=norm_of(weights, f"{self.block}.norm1", EPS),
            windows=Windows(weights.derived(_PairBias(self._table, self.window)), self.shift),
            add_input=add_input,
        )
