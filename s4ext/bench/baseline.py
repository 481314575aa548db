"""The baseline: the fastest loop over subnets that eager PyTorch allows.

Weights are cast once and sliced once for each subnet, attention is PyTorch's fused kernel, and the
residual stream is updated in place. It shares no code with the evaluator.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.families import ViT
from s4ext.space import Subnet
from s4ext.supernet import Supernet

Forward = Callable[[Tensor], Tensor]
_Pair = tuple[Tensor, Tensor]
EPS = 1e-6


def leading_slices(weights: Mapping[str, Tensor], layer: str, *shape: int) -> _Pair:
    """Views of a layer's weight and bias."""
    weight, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
    return weight[tuple(map(slice, shape))], bias[: shape[0]]


class PlainLoop:
    """For a ViT with the default options."""

    name = "plain PyTorch"

    def __init__(self, supernet: Supernet, dtype: torch.dtype) -> None:
        self._vit = cast(ViT, supernet.family)
        self._weights = {name: value.to(dtype) for name, value in supernet.state_dict().items()}

    def _slice(self, layer: str, *shape: int) -> _Pair:
        weight, bias = leading_slices(self._weights, layer, *shape)
        return weight.contiguous(), bias

    def _block(self, name: str, width: int, heads: int, hidden: int) -> Forward:
        head_dim = self._vit.head_dim
        norm1, norm2 = self._slice(f"{name}.norm1", width), self._slice(f"{name}.norm2", width)
        qkv = self._slice(f"{name}.attn.qkv", 3 * heads * head_dim, width)
        proj = self._slice(f"{name}.attn.proj", width, heads * head_dim)
        fc1 = self._slice(f"{name}.mlp.fc1", hidden, width)
        fc2 = self._slice(f"{name}.mlp.fc2", width, hidden)

        def block(x: Tensor) -> Tensor:
            projected = F.linear(F.layer_norm(x, (width,), *norm1, EPS), *qkv)
            q, k, v = projected.unflatten(2, (heads, 3, head_dim)).permute(3, 0, 2, 1, 4).unbind()
            x += F.linear(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), *proj)
            x += F.linear(F.gelu(F.linear(F.layer_norm(x, (width,), *norm2, EPS), *fc1)), *fc2)
            return x

        return block

    def forward_of(self, subnet: Subnet) -> Forward:
        """Copies the subnet's slices out."""
        width = subnet.embed_dim
        choices = zip(subnet.num_heads or (), subnet.mlp_ratio, strict=True)
        blocks = [
            self._block(f"blocks.{i}", width, heads, math.floor(width * ratio))
            for i, (heads, ratio) in enumerate(choices)
        ]
        stem, norm = self._slice("patch_embed.proj", width), self._slice("norm", width)
        head = self._slice("head", self._vit.num_classes, width)
        token, positions = (self._weights[name][..., :width] for name in ("cls_token", "pos_embed"))

        def forward(images: Tensor) -> Tensor:
            patches = F.conv2d(images, *stem, stride=self._vit.patch_size).flatten(2).mT
            x = torch.cat([token.expand(len(images), 1, width), patches], 1) + positions
            for block in blocks:
                x = block(x)
            return F.linear(F.layer_norm(x[:, 0], (width,), *norm, EPS), *head)

        return forward


class ExtractedModels:
    """For any family: each subnet as the plain module that `extract` gives, made only once."""

    name = "each extracted model in PyTorch"

    def __init__(self, supernet: Supernet, dtype: torch.dtype) -> None:
        self.forward_of = functools.cache(lambda subnet: supernet.extract(subnet).to(dtype))


def graphed(forward: Forward, example: Tensor) -> Forward:
    """As a CUDA graph, for images of the example's shape. Each result overwrites the one before."""
    static, graph, stream = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    # Libraries set themselves up on first use, which cannot be captured.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward(static)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        logits = forward(static)

    # The graph holds only the addresses of the weights, so `forward` must outlive it.
    def replay(images: Tensor, owner: Forward = forward) -> Tensor:
        static.copy_(images)
        graph.replay()
        return logits

    return replay


Baseline = type[PlainLoop | ExtractedModels]
