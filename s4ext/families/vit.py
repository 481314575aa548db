"""The ViT family: one class whose options cover timm's, transformers' and AutoFormer's models."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext._space import MAX_CHOICES
from s4ext.errors import S4Error
from s4ext.families.family import Family, nearest_multiples
from s4ext.families.options import (
    BY_CHANNELS,
    check_features,
    check_hidden,
    check_switches,
    short_repr,
)
from s4ext.ops.library import MAX_HEAD_DIM
from s4ext.ops.operands import ACTIVATIONS, OFFSET_ENTRIES, Layer, Layers, RelativePositions
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import leading
from s4ext.space import Decision, Dimension, Link, Subnet, Value
from s4ext.space.steps import resolved
from s4ext.space.values import checked_integer, is_collection
from s4ext.steps.attention import Attention
from s4ext.steps.convolutions import HALVING, Convolved, gathered_elements
from s4ext.steps.head import POOLS, AttentionPool, Head
from s4ext.steps.merge import Merge, most_merged
from s4ext.steps.mlp import Mlp
from s4ext.steps.resize import Resize, resampled_positions
from s4ext.steps.slices import Convolution, Parameters, Shape, Slice
from s4ext.steps.step import Step, Weights, layer_shapes, norm_of, normalised

_TIMM_EPS, _AUTOFORMER_EPS = 1e-6, 1e-5
_KEY_DIM = Dimension("key_dim", "network", most=MAX_HEAD_DIM)
_IMAGE_SIZE = Dimension("image_size", "network")
_MERGED_TOKENS = Dimension("merged_tokens", least=0, shrinks=True)

_Items = list[Step | Decision[Step] | Link[Step]]


class _Tokens(NamedTuple):
    """What earlier blocks have done to an image's tokens."""

    gone: int = 0
    going: int = 0
    """Those that this block is about to merge away."""


_ALL = _Tokens()


@dataclass(frozen=True, kw_only=True)
class ViT(Family):
    """Patches, learned tokens and positions, pre-norm blocks, a final norm, a pool and a head.

    With the defaults it is timm's ViT. Its dimensions are `embed_dim` and `depth`, and for each
    block `num_heads` and `mlp_ratio`.

    Args:
        image_size: the side of the square images, in pixels.
        patch_size: the side of a patch. It divides `image_size`.
        num_classes: the number of outputs.
        in_chans: the images' channels.
        head_dim: each head's channels, whatever `embed_dim` is. At most 128.
        relative_position: give each block AutoFormer's tables of row and column offsets.
        pool: what the head reads. "cls" is the first token, and "mean" the mean of the patches.
            "cls_mean" is both, and "cls_dist" the first two tokens, as in a distilled DeiT.
            "attention" is SigLIP's learned query and MLP.
        norm_eps: of every norm. The default is 1e-6, or 1e-5 with relative positions.
        moving_qkv_bias: cut the QKV bias as AutoFormer's checkpoints need it.
        prefix_tokens: the learned tokens before the patches: class, distillation and registers.
        pre_norm: add a norm before the first block, as CLIP does.
        final_norm: False leaves out the norm after the last block.
        fc_norm: take the mean of the patches before the final norm, and not after it.
        activation: the MLPs' "gelu", "gelu_tanh", "quick_gelu" or "silu".
        gated: multiply each activated channel by a linear one. With "silu" that is SwiGLU.
        qk_norm: apply a layer norm to each head's queries and keys.
        pool_channels: the hidden channels of the "attention" pool's MLP.
        outputs_features: the outputs are `num_classes` pooled features, and not logits. There is
            then no head, so `embed_dim` equals `num_classes`.
        feature_head: with `outputs_features`, keep the head as a projection to the features.
        by_channels: choose a whole number `mlp_channels` in place of `mlp_ratio`. A branch with 0
            heads or channels is skipped, and only its output bias remains.
        refit: a supernet refits its layers to each subnet by least squares, from statistics that
            it stores, in place of slicing them.
        resizes: subnets also choose an `image_size`, up to the family's. They take images of the
            family's size, and shrink them and the positions.
        merges: each block also chooses `merged_tokens`: how many tokens it merges away after its
            attention, as in ToMe. If that is more than half of its patches, it merges half.
        cuts_keys: subnets also choose `key_dim`, the channels of each head's queries and keys, up
            to `head_dim`. A supernet needs `refit` for it.
        stem_channels: make the tokens by 3x3 convolutions, which learn much faster from scratch.
            Each entry is one with a batch norm and a ReLU, and a last one has `embed_dim` channels.
            The first ones and the last halve the map, until a place stands for a patch. So
            `patch_size` is a power of two, and 8 needs two entries or more.

    Raises:
        S4Error: if an option is wrong, or two do not go together.

    Example:
        >>> ViT(num_classes=10).count_params(Subnet(384, 12, num_heads=6, mlp_ratio=4))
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
    prefix_tokens: int = 1
    pre_norm: bool = False
    final_norm: bool = True
    fc_norm: bool = False
    activation: str = "gelu"
    gated: bool = False
    qk_norm: bool = False
    pool_channels: int | None = None
    outputs_features: bool = False
    feature_head: bool = False
    by_channels: bool = False
    refit: bool = False
    resizes: bool = False
    merges: bool = False
    cuts_keys: bool = False
    stem_channels: tuple[int, ...] = ()

    __repr__ = short_repr

    def __post_init__(self) -> None:
        self._require_counts("image_size", "patch_size", "num_classes", "in_chans", "head_dim")
        prefix = checked_integer("prefix_tokens", self.prefix_tokens, 0)
        object.__setattr__(self, "prefix_tokens", prefix)
        check_switches(self)
        if self.image_size % self.patch_size:
            raise S4Error(
                f"patch_size {self.patch_size} does not divide image_size {self.image_size}"
            )
        self._check_stem()
        if self.head_dim > MAX_HEAD_DIM:
            raise S4Error(f"head_dim is at most {MAX_HEAD_DIM}, not {self.head_dim}")
        for option, known in (("pool", (*POOLS, "attention")), ("activation", ACTIVATIONS)):
            if (value := getattr(self, option)) not in known:
                raise S4Error(f"{option} is one of {', '.join(known)}, not {value!r}")
        eps = self.norm_eps
        if eps is not None and not (isinstance(eps, float) and 0 < eps < 1):
            raise S4Error(f"norm_eps must be a number between 0 and 1, not {eps!r}")
        if self.pool == "attention":
            self._require_counts("pool_channels")
        pool, tokens = f"pool={self.pool!r}", self.pool.count("cls") + self.pool.count("dist")
        for is_wrong, option, need in (
            (prefix < tokens, pool, f"prefix_tokens={tokens} or more"),
            ("_" in self.pool and not self._has_head, pool, "a head: set feature_head"),
            (self.pool_channels and self.pool != "attention", "pool_channels", "pool='attention'"),
            (self.fc_norm and "mean" not in self.pool, "fc_norm", "pool='mean'"),
            (self.feature_head and not self.outputs_features, "feature_head", "outputs_features"),
            (self.relative_position and prefix != 1, "relative_position", "prefix_tokens=1"),
            (self.moving_qkv_bias and self.refit, "moving_qkv_bias", "refit=False"),
            (self.merges and self.relative_position, "merging tokens", "relative_position=False"),
            (self.cuts_keys and not self.has_plain_keys, "key_dim", "plain attention"),
            (self.stem_channels and self.refit, "stem_channels", "refit=False"),
        ):
            if is_wrong:
                raise S4Error(f"{option} needs {need}")

    def _check_stem(self) -> None:
        given, patch = self.stem_channels, self.patch_size
        if not is_collection(given):
            raise S4Error(f"stem_channels is a list, such as [16, 32], not {given!r}")
        channels = tuple(checked_integer("stem_channels", each, 1) for each in given)
        object.__setattr__(self, "stem_channels", channels)
        if channels and (patch == 1 or patch.bit_count() > 1):
            raise S4Error(
                f"stem_channels needs a patch_size of 2, 4, 8, 16 or so on, not patch_size {patch}"
            )
        if 0 < len(channels) < (needed := stem_halvings(patch)):
            raise S4Error(
                f"stem_channels needs {needed} entries or more to halve the map down to "
                f"patch_size {patch}, not {list(channels)}"
            )

    def to_dict(self) -> dict[str, Any]:
        """No `stem_channels` unless it has some: stored stages are found by a digest of this."""
        return {k: value for k, value in super().to_dict().items() if value or k != "stem_channels"}

    @property
    def dimensions(self) -> tuple[str | Dimension, ...]:
        per_block = BY_CHANNELS if self.by_channels else ("num_heads", "mlp_ratio")
        tokens = [_IMAGE_SIZE] * self.resizes + [_MERGED_TOKENS] * self.merges
        return ("embed_dim", "depth", *per_block, *[_KEY_DIM] * self.cuts_keys, *tokens)

    def choosing(self, dimensions: Collection[str]) -> Self:
        return replace(
            self,
            resizes="image_size" in dimensions,
            merges="merged_tokens" in dimensions,
            cuts_keys="key_dim" in dimensions,
        )

    @property
    def has_plain_keys(self) -> bool:
        """Whether only their product with the queries matters, so that any basis will do."""
        return not (self.qk_norm or self.relative_position or self.moving_qkv_bias)

    def of_model(self, subnet: Subnet) -> ViT:
        return replace(
            self, image_size=resolved(self, subnet)[1].get("image_size", self.image_size)
        )

    @property
    def _grid(self) -> int:
        return self.image_size // self.patch_size

    @property
    def _tokens(self) -> int:
        return self._grid**2 + self.prefix_tokens

    @property
    def _eps(self) -> float:
        return self.norm_eps or (_AUTOFORMER_EPS if self.relative_position else _TIMM_EPS)

    @property
    def _has_head(self) -> bool:
        return self.feature_head or not self.outputs_features

    def check_choices(self, choices: Mapping[str, Sequence[Value]]) -> None:
        if not self.by_channels:
            check_hidden(choices)
        if (keys := max(choices.get("key_dim", [0]))) > self.head_dim:
            raise S4Error(f"key_dim is at most the {self.head_dim} of head_dim, not {keys}")
        for size in map(int, choices.get("image_size", ())):
            if size > self.image_size:
                raise S4Error(
                    f"image_size {size} is above the {self.image_size} px that the family takes: "
                    "raise the family's image_size"
                )
            if size % self.patch_size:
                raise S4Error(
                    f"patch_size {self.patch_size} does not divide image_size {size}: "
                    f"use {nearest_multiples(size, self.patch_size)}"
                )
        for width in map(int, choices["embed_dim"]):
            if not self._has_head:
                check_features(width, self.num_classes)
            if self.pool == "attention" and width % self.head_dim:
                raise S4Error(
                    f"the pool's heads of {self.head_dim} do not divide embed_dim {width}: "
                    f"use {nearest_multiples(width, self.head_dim)}"
                )

    def layout(
        self, embed_dim: int, depth: int, key_dim: int | None = None, image_size: int | None = None
    ) -> _Items:
        """`depth` blocks of width `embed_dim` between the stem and the head, at `image_size`.

        Without a `key_dim`, queries and keys have `head_dim` channels.
        """
        own = replace(self, image_size=image_size or self.image_size)
        resize = [Resize(self.in_chans, self.image_size, own.image_size)] * (own != self)
        return [
            *resize,
            *own._stem(embed_dim, self._grid),
            *own._after_stem(embed_dim, depth, key_dim or self.head_dim),
        ]

    def _stem(self, width: int, stored_grid: int) -> list[Step]:
        if not self.stem_channels:
            return [Patches(self), Stem(self, width, stored_grid)]
        steps, side = [], self.image_size
        for i, sizes in enumerate(pairwise((self.in_chans, *self.stem_channels))):
            steps.append(Convolved(i, side, *sizes, halves=i < stem_halvings(self.patch_size)))
            side = steps[-1].output_side
        return [*steps, ConvolvedStem(self, width, stored_grid)]

    def _after_stem(self, width: int, depth: int, keys: int) -> _Items:
        layout: _Items = []
        channels = "mlp_channels" if self.by_channels else "mlp_ratio"
        for block in range(depth):
            at = f"blocks.{block}", width
            if self.merges:
                # The merge is decided first, since the attention before it must hand on its keys.
                layout.append(Link("merged_tokens", block, self._plan_merge))
                layout.append(Link("num_heads", block, partial(self._attend_and_merge, *at, keys)))
                layout.append(Link(channels, block, partial(self._merged_mlp, *at)))
            else:
                layout.append(Decision("num_heads", block, partial(self._attention, *at, keys)))
                layout.append(Decision(channels, block, partial(self._mlp, *at)))
        if self.merges:
            return [*layout, Link(None, 0, lambda tokens: (self._last_steps(width, tokens), None))]
        return [*layout, *self._last_steps(width)]

    def stream_tensors(self, subnet: Subnet) -> dict[str, int] | None:
        if self.pre_norm or not self.final_norm or self.pool == "attention":
            return None
        names = self._stem(subnet.embed_dim, self._grid)[-1].shapes()
        return {name: 0 if name.startswith("patch_embed") else 2 for name in names}

    def _plan_merge(self, tokens: _Tokens | None, wanted: int) -> tuple[list[Step], _Tokens]:
        gone = (tokens or _ALL).gone
        return [], _Tokens(gone, min(wanted, most_merged(self._tokens - gone, self.prefix_tokens)))

    def _attend_and_merge(
        self, block: str, width: int, keys: int, tokens: _Tokens, heads: Value
    ) -> tuple[list[Step], _Tokens]:
        steps, (gone, going) = [self._attention(block, width, keys, heads, tokens)], tokens
        if going:
            options = {"prefix_tokens": self.prefix_tokens, "head_dim": keys}
            steps.append(Merge(self._tokens - gone, width, going, sized=gone > 0, **options))
        return steps, _Tokens(gone + going)

    def _merged_mlp(
        self, block: str, width: int, tokens: _Tokens, value: Value
    ) -> tuple[list[Step], _Tokens]:
        return [self._mlp(block, width, value, tokens)], tokens

    def _attention(
        self, block: str, width: int, keys: int, heads: Value, tokens: _Tokens = _ALL
    ) -> Step:
        sizes = block, self._tokens - tokens.gone, width, int(heads), self._eps
        options: dict[str, Any] = {"key_dim": keys, "qk_norm": self.qk_norm, "refit": self.refit}
        options |= {"sized": tokens.gone > 0, "keyed": tokens.going > 0}
        if not (self.relative_position or self.moving_qkv_bias):
            return Attention(*sizes, head_dim=self.head_dim, **options).or_skipped()
        return AutoFormerAttention(*sizes, head_dim=self.head_dim, vit=self, **options).or_skipped()

    def _mlp(self, block: str, width: int, value: Value, tokens: _Tokens = _ALL) -> Step:
        hidden = math.floor(value if self.by_channels else width * value)
        sizes = block, self._tokens - tokens.gone, width, hidden, self._eps
        options: dict[str, Any] = {"activation": self.activation, "gated": self.gated}
        return Mlp(*sizes, refit=self.refit, sized=tokens.gone > 0, **options).or_skipped()

    def _last_steps(self, width: int, tokens: _Tokens = _ALL) -> list[Step]:
        head = partial(Head, width=width, outputs=self.num_classes, linear=self._has_head)
        norm, left = "norm" if self.final_norm else None, self._tokens - tokens.gone
        shared: dict[str, Any] = {"eps": self._eps, "prefix_tokens": self.prefix_tokens}
        shared["sized"] = tokens.gone > 0
        if self.pool_channels is None:
            shared |= {"pool": self.pool, "fc_norm": self.fc_norm, "refit": self.refit}
            return [head(left, norm=norm, **shared)]
        shared |= {"head_dim": self.head_dim, "activation": self.activation}
        pool = AttentionPool(left, width, norm=norm, hidden=self.pool_channels, **shared)
        return [pool, head(1, eps=self._eps, pool="cls", norm=None)]


def stem_halvings(patch_size: int) -> int:
    """How many of a stem's convolutions halve the map, beside the last."""
    return patch_size.bit_length() - 2


def largest_image_size(choices: Any) -> int:
    """What a supernet for these choices of `image_size` takes."""
    return int(max(_IMAGE_SIZE.checked_each(choices, MAX_CHOICES)))


@dataclass(frozen=True)
class Patches(Step):
    """Cuts images into rows, with zeros where the learned tokens go. All widths share it."""

    vit: ViT

    def shapes(self) -> dict[str, Shape]:
        return {}

    @property
    def macs(self) -> int:
        return 0

    @property
    def output_elements(self) -> int:
        return self.vit._tokens * self.vit.in_chans * self.vit.patch_size**2

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        side = (self.vit._grid, self.vit.patch_size)
        patches = x.unflatten(3, side).unflatten(2, side).permute(0, 2, 4, 1, 3, 5)
        padding = (0, 0, self.vit.prefix_tokens, 0)
        return F.pad(patches.flatten(3).flatten(1, 2), padding).contiguous()


@dataclass(frozen=True)
class _TokenOffsets:
    """All that is added to the projected patches: the learned tokens, their bias and positions."""

    prefix: int
    stored_grid: int
    grid: int

    def positions(self, parameter: Parameters) -> Tensor:
        stored = parameter("pos_embed")[0]
        return resampled_positions(stored, self.prefix, self.stored_grid, self.grid)

    def __call__(self, parameter: Parameters) -> Tensor:
        positions = self.positions(parameter)
        bias = parameter("patch_embed.proj.bias").expand(len(positions) - self.prefix, -1)
        return positions + (torch.cat([parameter("cls_token")[0], bias]) if self.prefix else bias)


@dataclass(frozen=True)
class Stem(Step):
    vit: ViT
    width: int
    stored_grid: int
    """The patches a side that the network has positions for. A supernet may have more."""

    @property
    def _offsets(self) -> _TokenOffsets:
        return _TokenOffsets(self.vit.prefix_tokens, self.stored_grid, self.vit._grid)

    @property
    def _inputs(self) -> Shape:
        """What one token is made from."""
        return self.vit.in_chans, self.vit.patch_size, self.vit.patch_size

    def shapes(self) -> dict[str, Shape]:
        vit = self.vit
        return {
            **({"cls_token": (1, vit.prefix_tokens, self.width)} if vit.prefix_tokens else {}),
            "pos_embed": (1, vit.prefix_tokens + self.stored_grid**2, self.width),
            **layer_shapes("patch_embed.proj", self.width, *self._inputs),
            **(layer_shapes("norm_pre", self.width) if vit.pre_norm else {}),
        }

    def extracted(self, parameter: Parameters) -> dict[str, Tensor]:
        return {"pos_embed": self._offsets.positions(parameter)[None]}

    @property
    def params(self) -> int:
        return super().params - (self.stored_grid**2 - self.vit._grid**2) * self.width

    @property
    def macs(self) -> int:
        return self.vit._grid**2 * math.prod(self._inputs) * self.width

    @property
    def output_elements(self) -> int:
        return self.vit._tokens * self.width

    def _embedded(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        projection = weights.layer("patch_embed.proj", bias=False)
        return ops.linear(x, projection, self.width, residual=weights.derived(self._offsets))

    def run(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        x = self._embedded(ops, weights, x)
        if self.vit.pre_norm:
            return normalised(ops, x, norm_of(weights, "norm_pre", self.vit._eps))
        return x


@dataclass(frozen=True)
class _FlatOffsets:
    """Those of one width, end to end, as the bias of a whole image's tokens."""

    offsets: _TokenOffsets
    width: int

    def __call__(self, parameter: Parameters) -> Tensor:
        return self.offsets(parameter)[:, : self.width].flatten()


@dataclass(frozen=True)
class ConvolvedStem(Stem):
    """The last convolution of a stem with `stem_channels`, and the only one that is sliced."""

    @property
    def _inputs(self) -> Shape:
        return self.vit.stem_channels[-1], HALVING.size, HALVING.size

    def slices(self) -> Sequence[Slice]:
        return [Convolution("patch_embed.proj", (self.width,), self._inputs, bias=False)]

    @property
    def scratch_elements(self) -> int:
        gathered = gathered_elements(2 * self.vit._grid, self.vit.stem_channels[-1], HALVING)
        return gathered + 3 * self.output_elements

    def _embedded(self, ops: Operators, weights: Weights, x: Tensor) -> Tensor:
        maps = ops.convolve(x, weights.sliced(self.slices()[0]), self.width, HALVING)
        tokens = F.pad(maps.flatten(1, 2), (0, 0, self.vit.prefix_tokens, 0))
        offsets = weights.derived(_FlatOffsets(self._offsets, self.width))
        return ops.add_bias(tokens.flatten(1)[:, None], offsets).view(tokens.shape)


@dataclass(frozen=True)
class _MovingBias:
    """Its leading slice is [q/k/v, head, channel], so the role of an entry depends on `heads`."""

    name: str
    heads: int
    head_dim: int

    def __call__(self, parameter: Parameters) -> Tensor:
        bias = leading(parameter(self.name), 3 * self.heads * self.head_dim)
        return bias.view(3, self.heads, self.head_dim).transpose(0, 1).flatten()


@dataclass(frozen=True, kw_only=True)
class AutoFormerAttention(Attention):
    """With relative positions, a moving QKV bias, or both."""

    vit: ViT

    @property
    def _tables(self) -> list[str]:
        parts = ("key", "value") if self.vit.relative_position else ()
        return [f"{self.block}.attn.{part}_tables" for part in parts]

    def shapes(self) -> dict[str, Shape]:
        return super().shapes() | dict.fromkeys(self._tables, (2, OFFSET_ENTRIES, self.head_dim))

    @property
    def scratch_elements(self) -> int:
        scores = 4 * self.size * (self.tokens + OFFSET_ENTRIES) if self._tables else 0
        return super().scratch_elements + self.tokens * scores

    @property
    def sibling_key(self) -> Hashable:
        return self if self.vit.moving_qkv_bias else super().sibling_key

    def _layers(self, weights: Weights, sizes: Sequence[int]) -> tuple[Layer, Layers]:
        qkv, proj = super()._layers(weights, sizes)
        if self.vit.moving_qkv_bias:
            bias = weights.derived(_MovingBias(f"{self.reader}.bias", self.size, self.head_dim))
            return Layer(qkv.weight, bias), proj
        return qkv, proj

    def _positions(self, weights: Weights) -> dict[str, Any]:
        if not self._tables:
            return {}
        key_tables, value_tables = map(weights.tensor, self._tables)
        return {"relative": RelativePositions(key_tables, value_tables, self.vit._grid)}
