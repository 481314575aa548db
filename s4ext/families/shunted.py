"""The Shunted family (Ren et al., CVPR 2022): its layout, stem, and entries to the stages."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from s4ext.errors import S4Error
from s4ext.families.family import Family
from s4ext.families.options import check_switches, short_repr
from s4ext.families.shunted_block import (
    ConvolvedMlp,
    FullAttention,
    HalvedAttention,
    ShuntedAttention,
)
from s4ext.families.stages import (
    BY_STAGE,
    EPS,
    TRY_BY_STAGE,
    Stage,
    check_ratios,
    check_stage_options,
    check_widths,
    for_each_stage,
    stages,
)
from s4ext.ops.operands import Stencil
from s4ext.ops.operators import Operators
from s4ext.space import Decision, Dimension, StageDecision, Value
from s4ext.steps.convolutions import Normed, convolved_and_normed
from s4ext.steps.head import Head
from s4ext.steps.slices import Convolution, Shape, Slice, shapes_of
from s4ext.steps.step import Step, Weights, layer_shapes, norm_of, normalised

_HEADS, _REDUCTIONS = (2, 4, 8, 16), (8, 4, 2, 1)
_STEM_CHANNELS = 64
_FIRST, _SECOND, _THIRD = Stencil(7, 2, 3, 3), Stencil(3, 1, 1, 1), Stencil(2, 2)
_ENTRY = Stencil(3, 2, 1, 1)
_SMALLEST_IMAGE = 3


@dataclass(frozen=True, kw_only=True)
class Shunted(Family):
    """Four stages of widths d, 2d, 4d and 8d, with 2, `depth`, 3 x `depth` and 1 blocks.

    They have 2, 4, 8 and 16 heads. In the first three, half of the heads attend to the map shrunk
    by 8, 4 and 2, and the others to the map shrunk by half that; a map that these do not divide is
    padded with zeros. Values and the MLP's hidden layer each get a depthwise 3x3 convolution. The
    dimensions are `embed_dim` (d) and `depth`, and for each block `mlp_ratio`.

    Args:
        image_size: the side of the square images, in pixels.
        num_classes: the number of outputs.
        in_chans: the images' channels.
        ratio_scale: what multiplies `mlp_ratio` in each stage.
        by_stage: each stage chooses its `depth`, `mlp_ratio` and an even `num_heads`.
        head_dim: with `by_stage`, the channels of a head, whatever the stage's width.

    Raises:
        S4Error: if an option is wrong.
    """

    name: ClassVar[str] = "shunted"
    image_size: int = 224
    num_classes: int = 1000
    in_chans: int = 3
    ratio_scale: tuple[int, ...] = (2, 2, 1, 1)
    by_stage: bool = False
    head_dim: int = 32

    __repr__ = short_repr

    def __post_init__(self) -> None:
        self._require_counts("image_size", "num_classes", "in_chans", "head_dim")
        check_switches(self)
        check_stage_options(self, self.by_stage, self.head_dim)
        object.__setattr__(self, "ratio_scale", for_each_stage("ratio_scale", self.ratio_scale))
        if self.image_size < _SMALLEST_IMAGE:
            raise S4Error(f"image_size is at least {_SMALLEST_IMAGE}, not {self.image_size}")

    @property
    def dimensions(self) -> tuple[str | Dimension, ...]:
        return ("embed_dim", *(BY_STAGE if self.by_stage else ["depth", "mlp_ratio"]))

    def advice(self) -> str:
        return "" if self.by_stage else TRY_BY_STAGE

    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        if not self.by_stage:
            return check_widths(choices, _HEADS, self.ratio_scale)
        check_ratios(choices, self.ratio_scale)
        if odd := [heads for heads in choices["num_heads"] if heads % 2]:
            raise S4Error(f"num_heads must be even, since half see each scale, not {odd[0]}")

    def layout(
        self, embed_dim: int, depth: int | None = None
    ) -> list[Step | Decision[Step] | StageDecision[Step]]:
        """The four stages, of which the first is `embed_dim` wide. By stage there is no `depth`."""
        stem = ConvolutionalStem(_FIRST.output_side(self.image_size), self.in_chans)
        all_stages = stages(_THIRD.output_side(stem.side), embed_dim, _HEADS)
        layout: list[Any] = [stem]
        for stage in all_stages:
            layout.append(Entry(all_stages[stage.index - 1] if stage.index else None, stage))
            if depth is None:
                names = tuple(each.name for each in BY_STAGE)
                layout.append(StageDecision(names, stage.index, partial(self._stage, stage)))
            else:
                layout += self._blocks(stage, (2, depth, 3 * depth, 1)[stage.index])
        return [*layout, Head(stage.tokens, stage.width, self.num_classes, EPS)]

    def _blocks(self, stage: Stage, depth: int) -> Iterator[Step | Decision[Step]]:
        for block in range(depth):
            yield self._attention(stage, block, stage.heads)
            yield Decision("mlp_ratio", stage.block_number(block), partial(self._mlp, stage, block))

    def _stage(self, stage: Stage, depth: int, heads: int, ratio: Value) -> list[Step]:
        steps = []
        for block in range(depth):
            steps += [self._attention(stage, block, heads), self._mlp(stage, block, ratio)]
        return steps

    def _attention(self, stage: Stage, block: int, heads: int) -> Step:
        head_dim = self.head_dim if self.by_stage else stage.head_dim
        sizes = stage, f"{stage.name}.blocks.{block}", heads, head_dim
        if (reduction := _REDUCTIONS[stage.index]) == 1:
            return FullAttention(*sizes)
        return (HalvedAttention if self.by_stage else ShuntedAttention)(*sizes, reduction)

    def _mlp(self, stage: Stage, block: int, ratio: Value) -> Step:
        hidden = math.floor(stage.width * ratio * self.ratio_scale[stage.index])
        return ConvolvedMlp(stage, f"{stage.name}.blocks.{block}", hidden)


@dataclass(frozen=True)
class ConvolutionalStem(Step):
    """All widths share it, so its batch norms' statistics hold for every subnet."""

    side: int
    channels: int

    def slices(self) -> Sequence[Normed]:
        return [
            Normed(f"stem.{name}", (_STEM_CHANNELS,), (channels, size, size), bias=False)
            for name, channels, size in [
                ("first", self.channels, _FIRST.size),
                ("second", _STEM_CHANNELS, _SECOND.size),
            ]
        ]

    def shapes(self) -> dict[str, Shape]:
        return shapes_of(self.slices())

    def statistics(self) -> dict[str, Shape]:
        first, second = self.slices()
        return first.statistics() | second.statistics()

    @property
    def macs(self) -> int:
        return self.side**2 * sum(layer.elements for layer in self.slices())

    @property
    def output_elements(self) -> int:
        return self.side**2 * _STEM_CHANNELS

    @property
    def scratch_elements(self) -> int:
        first, second = (math.prod(layer.inputs) for layer in self.slices())
        # The image is padded, and a GPU copies the first patches once more to align them.
        return self.side**2 * (max(3 * first, second) + 4 * _STEM_CHANNELS)

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        for layer, stencil in zip(self.slices(), (_FIRST, _SECOND), strict=True):
            x = convolved_and_normed(ops, weights, x, layer, stencil)
        return x


@dataclass(frozen=True)
class Entry(Step):
    """The norm that ends the stage before, if there is one; a strided convolution; and a norm."""

    before: Stage | None
    stage: Stage

    @property
    def _stencil(self) -> Stencil:
        return _ENTRY if self.before else _THIRD

    def slices(self) -> Sequence[Slice]:
        channels, size = self.before.width if self.before else _STEM_CHANNELS, self._stencil.size
        return [
            Convolution(f"{self.stage.name}.entry", (self.stage.width,), (channels, size, size))
        ]

    def shapes(self) -> dict[str, Shape]:
        ending = layer_shapes(f"{self.before.name}.norm", self.before.width) if self.before else {}
        own = layer_shapes(f"{self.stage.name}.entry_norm", self.stage.width)
        return ending | shapes_of(self.slices()) | own

    @property
    def macs(self) -> int:
        return self.stage.tokens * self.slices()[0].elements

    @property
    def output_elements(self) -> int:
        return self.stage.elements

    @property
    def scratch_elements(self) -> int:
        return 3 * self.stage.tokens * (math.prod(self.slices()[0].inputs) + self.stage.width)

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        if self.before:
            x = normalised(ops, x, norm_of(weights, f"{self.before.name}.norm", EPS))
            x = x.unflatten(1, (self.before.side,) * 2)
        maps = ops.convolve(x, weights.sliced(self.slices()[0]), self.stage.width, self._stencil)
        norm = norm_of(weights, f"{self.stage.name}.entry_norm", EPS)
        return normalised(ops, maps.flatten(1, 2), norm)
