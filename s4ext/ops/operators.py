"""The operators that every step is made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from s4ext.ops.operands import Layer, Layers, Norm, RelativePositions, Stencil, Windows


class Operators(Protocol):
    """Implemented by the native kernels and by PyTorch. Inputs take the width of `x`."""

    def prepare(self, weight: Tensor) -> Tensor:
        """A layer's weight in the form that these operators read fastest."""

    def linear(
        self,
        x: Tensor,
        layer: Layer,
        out_features: int,
        *,
        norm: Norm | None = None,
        gelu: bool = False,
        residual: Tensor | None = None,
        out_fp32: bool = False,
    ) -> Tensor:
        """gelu(layer(norm(x))) + residual, a matrix whose rows repeat over those of `x`."""

    def norm(self, x: Tensor, norm: Norm | None, *, token_sizes: Tensor | None = None) -> Tensor:
        """The mean row, after any norm: [groups, rows, width] to [groups, width].

        `token_sizes`, here and below, is [images, tokens]. A token counts as so many equal ones.
        """

    def mlp(
        self,
        x: Tensor,
        fc1: Layer,
        fc2: Layers,
        hidden: Sequence[int],
        *,
        norm: Norm | None = None,
        activation: str = "gelu",
        gated: bool = False,
        add_input: bool = False,
    ) -> list[Tensor]:
        """One result for each of the ascending `hidden` widths.

        `activation` is one of `ACTIVATIONS`. If `gated`, `fc1` has two rows for each channel, and
        channel i is activation(row 2i) * row 2i + 1.
        """

    def attention(
        self,
        x: Tensor,
        qkv: Layer,
        proj: Layers,
        num_heads: Sequence[int],
        head_dim: int,
        *,
        norm: Norm | None = None,
        qk_norm: tuple[Norm, Norm] | None = None,
        relative: RelativePositions | None = None,
        windows: Windows | None = None,
        queries: int | None = None,
        add_input: bool = False,
        token_sizes: Tensor | None = None,
        mean_keys: bool = False,
        key_dim: int | None = None,
    ) -> list[Tensor]:
        """One result for each of the ascending `num_heads`, for the first `queries` tokens.

        `qk_norm` holds the layer norms of each head's q and k, which all heads share. With
        `mean_keys` as many results follow: the mean over those heads of each token's key,
        [images, tokens, key_dim]. Neither it nor `token_sizes` goes with `relative` or `windows`.

        A head's rows of `qkv` are `key_dim` for q, as many for k, and `head_dim` for v. The default
        is `head_dim`, whose root always divides the scores. A smaller one takes no `qk_norm`,
        `relative` or `windows`.
        """

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, head_dim: int, *, token_sizes: Tensor | None = None
    ) -> Tensor:
        """Attention with no projections, on [images, queries or keys, heads * head_dim]."""

    def merge(
        self, x: Tensor, keys: Tensor, prefix: int, count: int, *, token_sizes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`count` fewer tokens, and their sizes, as `csrc/kernels.h` defines them."""

    def depthwise(
        self, x: Tensor, filters: Layer, residual: Tensor, *, gelu: bool = False
    ) -> Tensor:
        """gelu(residual + a 3x3 convolution of x's square map), with weights of [9, channels]."""

    def convolve(self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil) -> Tensor:
        """[images, rows, columns, channels] to the same. A weight row is [size, size, channels]."""

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        """All that remains of a skipped branch: x + bias[:width]."""

    def gelu(self, x: Tensor) -> Tensor:
        """For the rare GELU that follows no linear layer."""
