"""The Swin family: timm's Swin v1."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families.family import Family
from s4ext.families.options import BY_CHANNELS, check_features, check_switches, short_repr
from s4ext.families.stages import EPS, STAGES, Stage, check_widths, for_each_stage, stages
from s4ext.ops.operands import Layer, Layers, Norm, Stencil, Windows
from s4ext.ops.operators import Operators
from s4ext.space import Decision, Dimension, Value
from s4ext.steps.attention import Attention
from s4ext.steps.head import Head
from s4ext.steps.mlp import Mlp
from s4ext.steps.slices import Convolution, Flat, Parameters, Shape, Slice, shapes_of
from s4ext.steps.step import Step, Weights, layer_shapes, norm_of, normalised

_PATCH = 4


@dataclass(frozen=True, kw_only=True)
class Swin(Family):
    """Swin v1: four stages of widths d, 2d, 4d and 8d, the third of which has `depth` blocks.

    Its dimensions are `embed_dim` (d) and `depth`, and for each block `mlp_ratio`.

    Args:
        image_size: the side of the square images, in pixels.
        num_classes: the number of outputs.
        in_chans: the images' channels.
        num_heads: for each stage, the heads that its width is divided into.
        window_size: the side of a window, or one for each stage. It shrinks to fit a smaller map.
        outer_depths: the blocks of the first, second and fourth stages.
        outputs_features: there is no head, and the outputs are the 8d pooled features, which
            `num_classes` must equal.
        by_channels: choose each block's `num_heads` and `mlp_channels`, at one `embed_dim`. Heads
            keep the size that the option `num_heads` gives them, and 0 skips a branch.
        refit: at one `embed_dim`, a supernet refits its layers to each subnet, as `ViT`'s does.

    Raises:
        S4Error: if an option is wrong, or two do not go together.
    """

    name: ClassVar[str] = "swin"
    image_size: int = 224
    num_classes: int = 1000
    in_chans: int = 3
    num_heads: tuple[int, ...] = (3, 6, 12, 12)
    window_size: int | tuple[int, ...] = 7
    outer_depths: tuple[int, ...] = (2, 2, 2)
    outputs_features: bool = False
    by_channels: bool = False
    refit: bool = False

    __repr__ = short_repr

    def __post_init__(self) -> None:
        self._require_counts("image_size", "num_classes", "in_chans")
        check_switches(self)
        lists = {"num_heads": STAGES, "outer_depths": STAGES - 1}
        if isinstance(self.window_size, list | tuple):
            lists["window_size"] = STAGES
        else:
            self._require_counts("window_size")
        for name, count in lists.items():
            object.__setattr__(self, name, for_each_stage(name, getattr(self, name), count))
        if self.image_size < _PATCH:
            raise S4Error(f"image_size is at least {_PATCH}, one patch, not {self.image_size}")

    @property
    def dimensions(self) -> tuple[str | Dimension, ...]:
        return ("embed_dim", "depth", *(BY_CHANNELS if self.by_channels else ["mlp_ratio"]))

    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        widths = list(map(int, choices["embed_dim"]))
        check_widths(choices, self.num_heads, [1] * STAGES)
        if (self.by_channels or self.refit) and len(widths) > 1:
            raise S4Error(f"with by_channels or refit a Swin has one embed_dim, not {widths}")
        for width in widths if self.outputs_features else ():
            check_features(width << (STAGES - 1), self.num_classes)

    def layout(self, embed_dim: int, depth: int) -> list[Step | Decision[Step]]:
        """The four stages, of which the first is `embed_dim` wide and the third `depth` deep."""
        all_stages = stages(self.image_size // _PATCH, embed_dim, self.num_heads)
        layout: list[Step | Decision[Step]] = [PatchEmbedding(all_stages[0], self.in_chans)]
        first, second, fourth = self.outer_depths
        for stage, blocks in zip(all_stages, (first, second, depth, fourth), strict=True):
            if stage.index:
                layout.append(Merge(all_stages[stage.index - 1], stage))
            for block in range(blocks):
                number = stage.block_number(block)
                attention, mlp = (partial(f, stage, block) for f in (self._attention, self._mlp))
                if self.by_channels:
                    layout.append(Decision("num_heads", number, attention))
                    layout.append(Decision("mlp_channels", number, mlp))
                else:
                    layout += [attention(stage.heads), Decision("mlp_ratio", number, mlp)]
        sizes = stage.tokens, stage.width, self.num_classes, EPS
        return [*layout, Head(*sizes, linear=not self.outputs_features, refit=self.refit)]

    def _attention(self, stage: Stage, block: int, heads: Value) -> Step:
        sizes = self.window_size
        window = min(sizes[stage.index] if isinstance(sizes, tuple) else sizes, stage.side)
        return (WindowAttention if self.by_channels or self.refit else NarrowHeads)(
            f"{stage.name}.blocks.{block}",
            stage.tokens,
            stage.width,
            int(heads),
            EPS,
            head_dim=stage.head_dim,
            window=window,
            shift=window // 2 if block % 2 and window < stage.side else 0,
            refit=self.refit,
        ).or_skipped()

    def _mlp(self, stage: Stage, block: int, value: Value) -> Step:
        name = f"{stage.name}.blocks.{block}"
        hidden = math.floor(value if self.by_channels else stage.width * value)
        return Mlp(name, stage.tokens, stage.width, hidden, EPS, refit=self.refit).or_skipped()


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
        # Multiplies by one-hot rows, since a gather's backward pass is not repeatable on a GPU.
        places = torch.arange(size, device=table.device)
        entries = torch.arange(2 * size - 1, device=table.device)
        selects = ((places[:, None] - places + size - 1)[..., None] == entries).to(table.dtype)
        bias = torch.einsum("ack,hkl,bdl->habcd", selects, offsets, selects)
        return bias.reshape(-1, size**2, size**2)


@dataclass(frozen=True, kw_only=True)
class WindowAttention(Attention):
    """Attention within windows, with a bias for each head and offset."""

    window: int
    shift: int

    @property
    def _table(self) -> str:
        return f"{self.block}.attn.relative_position_bias_table"

    def slices(self) -> Sequence[Slice]:
        """The size of the pairs' bias, which an evaluator keeps."""
        return [Slice(self._table, (self.size,), (self.window**2,) * 2)]

    def shapes(self) -> dict[str, Shape]:
        return {self._table: ((2 * self.window - 1) ** 2, self.size)} | super().shapes()

    @property
    def _padded_tokens(self) -> int:
        return (math.ceil(math.isqrt(self.tokens) / self.window) * self.window) ** 2

    def _macs(self, queries: int) -> int:
        """With the tokens that pad the map, as an extracted model computes them."""
        padded = self._padded_tokens * (3 * self.width + 2 * self.window**2)
        return self._inner * (padded + self.output_elements)

    @property
    def scratch_elements(self) -> int:
        """PyTorch works in float32 on heads that its fused attention does not take."""
        widest = max(self.width, self._inner)
        return self._padded_tokens * (20 * widest + 7 * self.size * self.window**2)

    def _unit_axes(self) -> dict[str, int]:
        return super()._unit_axes() | {self._table: 1}

    def _positions(self, weights: Weights) -> dict[str, Any]:
        bias = weights.derived(_PairBias(self._table, self.window))
        return {"windows": Windows(bias, self.shift)}


class NarrowHeads(WindowAttention):
    """The heads are fixed, and a narrower subnet takes the first channels of each."""

    @property
    def _by_head(self) -> tuple[Slice, Slice]:
        qkv = Slice(self.reader, (self.size, 3, self.head_dim), (self.width,))
        return qkv, Slice(self.writer, (self.width,), (self.size, self.head_dim))

    def slices(self) -> Sequence[Slice]:
        return [*self._by_head, *super().slices()]

    def shapes(self) -> dict[str, Shape]:
        return super().shapes() | shapes_of(self._by_head)

    def _layers(self, weights: Weights, sizes: Sequence[int]) -> tuple[Layer, Layers]:
        qkv, proj = map(weights.sliced, self._by_head)
        return qkv, proj
