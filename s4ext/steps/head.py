"""The last steps: from an image's tokens to its logits or features."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from s4ext.ops.operands import Norm
from s4ext.ops.operators import Operators
from s4ext.ops.pytorch import PYTORCH
from s4ext.steps.refit import Reader, Refit
from s4ext.steps.slices import Shape, Slice
from s4ext.steps.step import Step, Weights, layer_shapes, norm_of
from s4ext.steps.stream import Stream

POOLS = ("cls", "mean", "cls_mean", "cls_dist")


def _patch_sizes(stream: Stream, prefix_tokens: int) -> Tensor | None:
    return None if stream.sizes is None else stream.sizes[:, prefix_tokens:]


@dataclass(frozen=True)
class Head(Step):
    """A norm, a pool and a linear layer. `ViT` describes the options.

    A pool of two vectors has a weight of [outputs, 2, width], and adds up what each gives.
    If `sized`, tokens have been merged, and the mean weighs them by their sizes.
    """

    tokens: int
    width: int
    outputs: int
    eps: float
    _: KW_ONLY
    pool: str = "mean"
    prefix_tokens: int = 0
    fc_norm: bool = False
    norm: str | None = "norm"
    linear: bool = True
    refit: bool = False
    sized: bool = False

    @property
    def reader(self) -> str | None:
        """The linear layer, if it reads the norm's output."""
        return "head" if self.linear and self.norm else None

    @property
    def _layer(self) -> Slice:
        return Slice("head", (self.outputs,), (2, self.width) if self._is_pair else (self.width,))

    @property
    def _is_pair(self) -> bool:
        return self.pool.startswith("cls_")

    def refits(self) -> Sequence[Refit]:
        return [Reader(self.reader, self.width)] if self.refit and self.reader else []

    def slices(self) -> Sequence[Slice]:
        return [self._layer] if self._is_pair else []

    def shapes(self) -> dict[str, Shape]:
        norm = layer_shapes(self.norm, self.width) if self.norm else {}
        return norm | self._layer.shapes() if self.linear else norm

    @property
    def macs(self) -> int:
        return self._layer.elements if self.linear else 0

    @property
    def output_elements(self) -> int:
        return self.outputs

    @property
    def scratch_elements(self) -> int:
        rows = 2 * (self.tokens + 2 * self._is_pair) + 2 * self.sized * self.tokens
        return rows * self.width + 3 * self.outputs

    def reads_first_token_only(self, first_token_only: bool) -> bool:
        return self.pool == "cls"

    def normed(self, weights: Weights, x: Tensor | Stream) -> Tensor:
        """What the linear layer reads, in PyTorch: [images, pooled vectors, width]."""
        return self._pooled(PYTORCH, self._norm(weights), x).unflatten(1, (-1, self.width))

    def _norm(self, weights: Weights) -> Norm | None:
        return norm_of(weights, self.norm, self.eps) if self.norm else None

    def _pooled(self, ops: Operators, norm: Norm | None, x: Tensor | Stream) -> Tensor:
        stream = Stream.of(x)
        x, sizes = stream.tokens, {"mean": _patch_sizes(stream, self.prefix_tokens)}
        groups = {"cls": x[:, :1], "dist": x[:, 1:2], "mean": x[:, self.prefix_tokens :]}
        if self.fc_norm:
            groups["mean"] = ops.norm(groups["mean"], None, token_sizes=sizes.pop("mean"))[:, None]
        vectors = [
            ops.norm(groups[name], norm, token_sizes=sizes.get(name))
            for name in self.pool.split("_")
        ]
        return torch.cat(vectors, 1) if self._is_pair else vectors[0]

    def run(self, ops: Operators, weights: Weights, x: Tensor | Stream) -> Tensor:
        norm = self._norm(weights)
        if not self.linear:
            return self._pooled(ops, norm, x)
        derived = self.refits() or self.slices()
        head = weights.sliced(derived[0]) if derived else weights.layer("head")
        if self.pool == "cls":
            first = Stream.of(x).tokens[:, 0]
            return ops.linear(first, head, self.outputs, norm=norm, out_fp32=True)
        return ops.linear(self._pooled(ops, norm, x), head, self.outputs, out_fp32=True)


@dataclass(frozen=True)
class AttentionPool(Step):
    """SigLIP's pool: the final norm, one learned query on the patches, and an MLP, to one token."""

    tokens: int
    width: int
    eps: float
    _: KW_ONLY
    prefix_tokens: int
    norm: str | None
    head_dim: int
    hidden: int
    activation: str
    sized: bool = False

    def shapes(self) -> dict[str, Shape]:
        width, hidden = self.width, self.hidden
        shapes = layer_shapes(self.norm, width) if self.norm else {}
        shapes["attn_pool.query"] = (1, 1, width)
        layers = dict.fromkeys(("k", "v", "proj"), (width, width))
        layers |= {"mlp.fc1": (hidden, width), "mlp.fc2": (width, hidden)}
        for name, shape in layers.items():
            shapes |= layer_shapes(f"attn_pool.{name}", *shape)
        return shapes | layer_shapes("attn_pool.norm", width)

    @property
    def macs(self) -> int:
        patches = self.tokens - self.prefix_tokens
        return self.width * (2 * patches * (self.width + 1) + self.width + 2 * self.hidden)

    @property
    def output_elements(self) -> int:
        return self.width

    @property
    def scratch_elements(self) -> int:
        return (6 * self.tokens + 4) * self.width + 3 * self.hidden

    def run(self, ops: Operators, weights: Weights, x: Tensor | Stream) -> Tensor:
        stream = Stream.of(x)
        x, sizes = stream.tokens, _patch_sizes(stream, self.prefix_tokens)
        norm = norm_of(weights, self.norm, self.eps) if self.norm else None
        k, v, proj, fc1, fc2 = (
            weights.layer(f"attn_pool.{name}") for name in ("k", "v", "proj", "mlp.fc1", "mlp.fc2")
        )
        patches = x[:, self.prefix_tokens :].contiguous()
        keys, values = (ops.linear(patches, layer, self.width, norm=norm) for layer in (k, v))
        query = weights.tensor("attn_pool.query")[..., : self.width].expand(x.shape[0], -1, -1)
        mixed = ops.attend(query.clone(), keys, values, self.head_dim, token_sizes=sizes)
        pooled = ops.linear(mixed, proj, self.width)
        norm = norm_of(weights, "attn_pool.norm", self.eps)
        return ops.mlp(
            pooled, fc1, fc2, [self.hidden], norm=norm, activation=self.activation, add_input=True
        )[0]
