"""The operators in differentiable PyTorch: for models and exports, and as the reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.ops.matching import Matching
from s4ext.ops.operands import (
    MAX_OFFSET,
    OFFSET_ENTRIES,
    BatchNorm,
    Layer,
    Layers,
    Norm,
    RelativePositions,
    Stencil,
    Windows,
)
from s4ext.ops.windows import Partition

# The most that the second and third dimensions of a CUDA grid hold.
MAX_GRID_SIDE = 65535
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


def leading(tensor: Tensor, *shape: int) -> Tensor:
    """The leading slice. Whole dimensions are left alone, since a slice's backward copies."""
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            tensor = tensor.narrow(dim, 0, size)
    return tensor


def patches(maps: Tensor, stencil: Stencil) -> Tensor:
    """What each output of a convolution reads: [images, rows, columns, size * size * channels]."""
    size, stride, before, after = stencil
    if before or after:
        maps = F.pad(maps, (0, 0, before, after, before, after))
    gathered = maps.unfold(1, size, stride).unfold(2, size, stride).permute(0, 1, 2, 4, 5, 3)
    return gathered.contiguous().flatten(3)


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    width = x.shape[-1]
    weight, bias = leading(norm.weight, width), leading(norm.bias, width)
    return F.layer_norm(x, (width,), weight, bias, norm.eps)


def with_residual(y: Tensor, residual: Tensor | None) -> Tensor:
    """Row r of `y` gains the leading columns of row `r % len(residual)`."""
    if residual is None or not residual.shape[0]:
        return y
    repeats = y.reshape(-1, residual.shape[0], y.shape[-1])
    return (repeats + residual[:, : y.shape[-1]]).reshape(y.shape)


def _offset_entries(tokens: int, grid_rows: int, device: torch.device) -> Tensor:
    """[query, key, 2]: each pair's entries in the row table and the column table, end to end."""
    patch = torch.arange(tokens - 1, device=device)
    grid_columns = (tokens - 1) // grid_rows
    place = torch.stack([patch // grid_columns, patch % grid_columns], dim=-1)
    entries = (place[None] - place[:, None]).clamp(-MAX_OFFSET, MAX_OFFSET) + MAX_OFFSET + 1
    table_start = torch.arange(2, device=device) * OFFSET_ENTRIES
    return F.pad(entries, (0, 0, 1, 0, 1, 0)) + table_start


def _attend_relative(q: Tensor, k: Tensor, v: Tensor, relative: RelativePositions) -> Tensor:
    entries = _offset_entries(k.shape[2], relative.grid_rows, q.device)[: q.shape[2]]
    # One-hot GEMMs keep the backward pass deterministic, which gathers do not on a GPU.
    selects = q.new_zeros(*entries.shape[:2], 2 * OFFSET_ENTRIES).scatter_(2, entries, 1.0)
    by_entry = q @ relative.key_tables.flatten(0, 1).T
    scores = q @ k.mT + torch.einsum("bhqe,qke->bhqk", by_entry, selects)
    weights = (scores * q.shape[-1] ** -0.5).softmax(-1)
    per_entry = torch.einsum("bhqk,qke->bhqe", weights, selects)
    return weights @ v + per_entry @ relative.value_tables.flatten(0, 1)


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """On [batch, heads, tokens, head_dim]. PyTorch's GPU kernels put the batch on a grid's side."""
    attend = partial(F.scaled_dot_product_attention, scale=scale)
    if not q.is_cuda or q.shape[0] <= MAX_GRID_SIDE:
        return attend(q, k, v, bias)
    operands = [q, k, v] if bias is None else [q, k, v, bias.expand(len(q), -1, -1, -1)]
    parts = zip(*(each.split(MAX_GRID_SIDE) for each in operands), strict=True)
    return torch.cat([attend(*part) for part in parts])


def size_bias(token_sizes: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """What makes attention count a key as `token_sizes` equal ones."""
    return None if token_sizes is None else token_sizes.log().to(dtype)[:, None, None]


def _mix_heads(
    packed: Tensor,
    heads: int,
    *,
    key_dim: int | None = None,
    queries: int | None = None,
    bias: Tensor | None = None,
    qk_norm: tuple[Norm, Norm] | None = None,
    relative: RelativePositions | None = None,
) -> tuple[Tensor, Tensor]:
    """Self-attention on tokens of [head, q/k/v, channel], to [batch, queries, head * channel].

    The keys follow, as [batch, heads, tokens, key_dim].
    """
    each = packed.shape[-1] // heads
    if key_dim is None:
        q, k, v = packed.unflatten(-1, (heads, 3, each // 3)).permute(3, 0, 2, 1, 4).unbind()
    else:
        by_head = packed.unflatten(-1, (heads, each)).transpose(1, 2)
        q, k, v = by_head.split([key_dim, key_dim, each - 2 * key_dim], -1)
        # The fused kernels need equal sizes. This also gives the scale of a full head.
        q, k = (F.pad(part, (0, v.shape[-1] - key_dim)) for part in (q, k))
    if queries is not None:
        q = q[:, :, :queries]
    if qk_norm:
        q, k = normalise(q, qk_norm[0]).to(v.dtype), normalise(k, qk_norm[1]).to(v.dtype)
    mixed = _attend_relative(q, k, v, relative) if relative else fused_attention(q, k, v, bias)
    return mixed.transpose(1, 2).flatten(2), k if key_dim is None else k[..., :key_dim]


class PyTorchOperators:
    """Implements `Operators` for any device and floating type."""

    def prepare(self, weight: Tensor) -> Tensor:
        return weight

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
        y = self._project(normalise(x, norm), layer, out_features)
        y = with_residual(F.gelu(y) if gelu else y, residual)
        return y.to(torch.promote_types(y.dtype, torch.float32)) if out_fp32 else y

    def norm(self, x: Tensor, norm: Norm | None, *, token_sizes: Tensor | None = None) -> Tensor:
        rows = normalise(x, norm)
        if token_sizes is None:
            return rows.mean(1)
        sizes = token_sizes.to(torch.promote_types(rows.dtype, torch.float32))[..., None]
        return ((rows * sizes).sum(1) / sizes.sum(1)).to(rows.dtype)

    def mlp(
        self,
        x: Tensor,
        fc1: Layer,
        fc2: Layers,
        hidden: Sequence[int],
        *,
        add_input: bool = False,
        **options: Any,
    ) -> list[Tensor]:
        inner = self.mlp_inner(x, fc1, hidden[-1], **options)
        return self._outputs(x, inner, hidden, fc2, add_input)

    def mlp_inner(
        self,
        x: Tensor,
        fc1: Layer,
        hidden: int,
        *,
        norm: Norm | None = None,
        activation: str = "gelu",
        gated: bool = False,
    ) -> Tensor:
        """What enters an MLP's output layer: [..., hidden]."""
        if activation == "gelu" and not gated:
            return self.linear(x, fc1, hidden, norm=norm, gelu=True)
        y, function = self.linear(x, fc1, (1 + gated) * hidden, norm=norm), _ACTIVATIONS[activation]
        return function(y[..., 0::2]) * y[..., 1::2] if gated else function(y)

    def attention(
        self,
        x: Tensor,
        qkv: Layer,
        proj: Layers,
        num_heads: Sequence[int],
        head_dim: int,
        *,
        queries: int | None = None,
        add_input: bool = False,
        mean_keys: bool = False,
        key_dim: int | None = None,
        **options: Any,
    ) -> list[Tensor]:
        if key_dim is not None and key_dim != head_dim:
            if not 1 <= key_dim < head_dim:
                raise S4Error(f"key_dim must be from 1 to {head_dim}, not {key_dim}")
            if any(map(options.get, ("qk_norm", "relative", "windows"))):
                raise S4Error(
                    "a smaller key_dim takes no norms of q and k, relative positions or windows"
                )
            options["key_dim"] = key_dim
        merges = mean_keys or options.get("token_sizes") is not None
        if merges and (options.get("relative") or options.get("windows")):
            raise S4Error("merged tokens have no place, so no relative positions or windows")
        heads, means = num_heads[-1], []
        if mean_keys:
            inner, keys = self._inner_and_keys(x, qkv, heads, head_dim, queries=queries, **options)
            means = [leading(keys, keys.shape[0], each).mean(1) for each in num_heads]
        else:
            inner = self.attention_inner(x, qkv, heads, head_dim, queries=queries, **options)
        sizes = [each * head_dim for each in num_heads]
        outs = self._outputs(x[:, :queries] if queries else x, inner, sizes, proj, add_input)
        return outs + means

    def _inner_and_keys(
        self,
        x: Tensor,
        qkv: Layer,
        heads: int,
        head_dim: int,
        *,
        norm: Norm | None = None,
        token_sizes: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        each = 2 * options.get("key_dim", head_dim) + head_dim
        packed = self.linear(x, qkv, heads * each, norm=norm)
        return _mix_heads(packed, heads, bias=size_bias(token_sizes, packed.dtype), **options)

    def attention_inner(
        self,
        x: Tensor,
        qkv: Layer,
        heads: int,
        head_dim: int,
        *,
        norm: Norm | None = None,
        windows: Windows | None = None,
        token_sizes: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """What enters attention's output layer: [images, queries, heads * head_dim]."""
        if windows is None:
            options |= {"norm": norm, "token_sizes": token_sizes}
            return self._inner_and_keys(x, qkv, heads, head_dim, **options)[0]
        partition = Partition.of(x, windows)
        packed = self.linear(partition.cut(normalise(x, norm)), qkv, 3 * heads * head_dim)
        bias = partition.bias(leading(windows.bias, heads).to(packed.dtype), packed.shape[0])
        return partition.join(_mix_heads(packed, heads, bias=bias, **options)[0])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, head_dim: int, *, token_sizes: Tensor | None = None
    ) -> Tensor:
        q, k, v = (each.unflatten(-1, (-1, head_dim)).transpose(1, 2) for each in (q, k, v))
        return fused_attention(q, k, v, size_bias(token_sizes, k.dtype)).transpose(1, 2).flatten(2)

    def merge(
        self, x: Tensor, keys: Tensor, prefix: int, count: int, *, token_sizes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return Matching.of(keys, prefix, count).merged(x, token_sizes)

    def depthwise(
        self, x: Tensor, filters: Layer, residual: Tensor, *, gelu: bool = False
    ) -> Tensor:
        side, channels = math.isqrt(x.shape[1]), x.shape[2]
        weight = leading(filters.weight, 9, channels).T.reshape(channels, 1, 3, 3)
        bias = None if filters.bias is None else leading(filters.bias, channels)
        maps = x.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        convolved = F.conv2d(maps, weight, bias, padding=1, groups=channels)
        y = residual + convolved.permute(0, 2, 3, 1).flatten(1, 2)
        return F.gelu(y) if gelu else y

    def convolve(self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil) -> Tensor:
        size, stride, before, after = stencil
        # PyTorch's bf16 convolution on a CPU gives wrong values and gradients for a lone output.
        if stencil.output_side(maps.shape[1]) == 1:
            return self._project(patches(maps, stencil), layer, out_features)
        if after > before:
            maps = F.pad(maps, (0, 0, 0, after - before, 0, after - before))
        weight = layer.weight.unflatten(1, (size, size, -1)).permute(0, 3, 1, 2)
        convolved = F.conv2d(maps.permute(0, 3, 1, 2), weight, layer.bias, stride, before)
        return convolved.permute(0, 2, 3, 1)

    def convolve_and_norm(
        self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil, norm: BatchNorm
    ) -> Tensor:
        """For training: then a norm by the batch's statistics, which it records, and a ReLU."""
        x = self.convolve(maps, layer, out_features, stencil).permute(0, 3, 1, 2)
        # On the view, the backward pass of `relu_` would copy the map.
        return F.batch_norm(x, **norm._asdict(), training=True).relu_().permute(0, 2, 3, 1)

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        return x + leading(bias, x.shape[-1])

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def _project(self, x: Tensor, layer: Layer, out_features: int) -> Tensor:
        bias = None if layer.bias is None else leading(layer.bias, out_features)
        weight = leading(layer.weight, out_features, x.shape[-1])
        # Torch 2.11 cannot trace `vjp` through a biased linear of three symbolic sizes. Four work.
        is_symbolic = x.dim() == 3 and isinstance(x.numel(), torch.SymInt)
        if is_symbolic and not torch.compiler.is_exporting():
            return F.linear(x[None], weight, bias)[0]
        return F.linear(x, weight, bias)

    def _outputs(
        self, x: Tensor, inner: Tensor, sizes: Sequence[int], layers: Layers, add_input: bool
    ) -> list[Tensor]:
        rows = inner.flatten(0, -2)
        own = [layers] * len(sizes) if isinstance(layers, Layer) else layers
        outs = [
            self._project(leading(rows, rows.shape[0], size), layer, x.shape[-1]).view(x.shape)
            for size, layer in zip(sizes, own, strict=True)
        ]
        return [out + x for out in outs] if add_input else outs


PYTORCH = PyTorchOperators()
