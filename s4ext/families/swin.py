"""The Swin family: timm's Swin v1."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families.family import Family
from s4ext.families.options import BY_CHANNELS, check_features, check_switches, short_repr
from s4ext.families.stages import (
    BY_STAGE,
    EPS,
    STAGES,
    TRY_BY_STAGE,
    Stage,
    check_ratios,
    check_stage_options,
    check_widths,
    for_each_stage,
    stages,
)
from s4ext.families.swin_block import NarrowHeads, NestedWindows, WindowAttention
from s4ext.ops.operands import Norm, Stencil
from s4ext.ops.operators import Operators
from s4ext.space import Decision, Dimension, StageDecision, Value
from s4ext.steps.head import Head
from s4ext.steps.mlp import Mlp
from s4ext.steps.slices import Convolution, Flat, Shape, Slice, shapes_of
from s4ext.steps.step import Step, Weights, layer_shapes, norm_of, normalised

_PATCH = 4
_BY_STAGE = (*BY_STAGE, Dimension("window_size", "stage"))
_NOT_BY_STAGE = {
    "num_heads": "it is then a dimension, so give it in the space",
    "window_size": "it is then a dimension, so give it in the space",
    "outer_depths": "give depth a list for each stage in the space",
    "by_channels": "choose one of the two",
    "refit": "choose one of the two",
}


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
        by_stage: each stage chooses its `depth`, `num_heads`, `mlp_ratio` and `window_size`. The
            options `num_heads`, `window_size` and `outer_depths` are then not given.
        head_dim: with `by_stage`, the channels of a head, whatever the stage's width.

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
    by_stage: bool = False
    head_dim: int = 32

    __repr__ = short_repr

    def __post_init__(self) -> None:
        self._require_counts("image_size", "num_classes", "in_chans", "head_dim")
        check_switches(self)
        lists = {"num_heads": STAGES, "outer_depths": STAGES - 1}
        if isinstance(self.window_size, list | tuple):
            lists["window_size"] = STAGES
        else:
            self._require_counts("window_size")
        for name, count in lists.items():
            object.__setattr__(self, name, for_each_stage(name, getattr(self, name), count))
        check_stage_options(self, self.by_stage, self.head_dim, **_NOT_BY_STAGE)
        if self.image_size < _PATCH:
            raise S4Error(f"image_size is at least {_PATCH}, one patch, not {self.image_size}")

    @property
    def dimensions(self) -> tuple[str | Dimension, ...]:
        if self.by_stage:
            return ("embed_dim", *_BY_STAGE)
        return ("embed_dim", "depth", *(BY_CHANNELS if self.by_channels else ["mlp_ratio"]))

    def advice(self) -> str:
        return "" if self.by_stage or self.by_channels or self.refit else TRY_BY_STAGE

    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        widths = list(map(int, choices["embed_dim"]))
        if self.by_stage:
            check_ratios(choices, [1] * STAGES)
        else:
            check_widths(choices, self.num_heads, [1] * STAGES)
        if (self.by_channels or self.refit) and len(widths) > 1:
            raise S4Error(f"with by_channels or refit a Swin has one embed_dim, not {widths}")
        for width in widths if self.outputs_features else ():
            check_features(width << (STAGES - 1), self.num_classes)

    def layout(
        self, embed_dim: int, depth: int | None = None
    ) -> list[Step | Decision[Step] | StageDecision[Step]]:
        """The four stages, of which the first is `embed_dim` wide. By stage there is no `depth`."""
        all_stages = stages(self.image_size // _PATCH, embed_dim, self.num_heads)
        layout: list[Any] = [PatchEmbedding(all_stages[0], self.in_chans)]
        for stage in all_stages:
            if stage.index:
                layout.append(Merge(all_stages[stage.index - 1], stage))
            if depth is None:
                names = tuple(each.name for each in _BY_STAGE)
                layout.append(StageDecision(names, stage.index, partial(self._stage, stage)))
            else:
                first, second, fourth = self.outer_depths
                layout += self._blocks(stage, (first, second, depth, fourth)[stage.index])
        sizes = stage.tokens, stage.width, self.num_classes, EPS
        return [*layout, Head(*sizes, linear=not self.outputs_features, refit=self.refit)]

    def _blocks(self, stage: Stage, depth: int) -> Iterator[Step | Decision[Step]]:
        sizes = self.window_size
        window = sizes[stage.index] if isinstance(sizes, tuple) else sizes
        for block in range(depth):
            number = stage.block_number(block)
            attention = partial(self._attention, stage, block, window)
            mlp = partial(self._mlp, stage, block)
            if self.by_channels:
                yield Decision("num_heads", number, attention)
                yield Decision("mlp_channels", number, mlp)
            else:
                yield attention(stage.heads)
                yield Decision("mlp_ratio", number, mlp)

    def _stage(self, stage: Stage, depth: int, heads: int, ratio: Value, window: int) -> list[Step]:
        steps = []
        for block in range(depth):
            steps += [self._attention(stage, block, window, heads), self._mlp(stage, block, ratio)]
        return steps

    def _attention(self, stage: Stage, block: int, window: int, heads: Value) -> Step:
        window = min(window, stage.side)
        kind = WindowAttention if self.by_channels or self.refit else NarrowHeads
        return (NestedWindows if self.by_stage else kind)(
            f"{stage.name}.blocks.{block}",
            stage.tokens,
            stage.width,
            int(heads),
            EPS,
            head_dim=self.head_dim if self.by_stage else stage.head_dim,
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
