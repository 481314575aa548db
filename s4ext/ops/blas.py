"""The operators for scoring on PyTorch: BLAS calls on strided slices, with no weight copied.

They write in place, so nothing here is differentiable.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext.ops.operands import Layer, Layers, Norm, align_rows
from s4ext.ops.pytorch import PyTorchOperators, fused_attention, normalise, size_bias


class BlasOperators(PyTorchOperators):
    """Implements `Operators`. `linear` and `partial_sums` do the matrix multiplications."""

    def prepare(self, weight: Tensor) -> Tensor:
        return weight if weight.is_cpu else align_rows(weight)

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
        rows = normalise(x, norm).flatten(0, -2)
        count, width = rows.shape
        if residual is not None and len(residual) == count and not gelu:
            (y,) = self.partial_sums(rows, layer, [width], out_features, residual[:, :out_features])
        else:
            y = _affine(rows, layer, out_features)
            if gelu:
                torch.ops.aten.gelu_.default(y)
            if residual is not None:
                y.view(-1, len(residual), out_features).add_(residual[:, :out_features])
        y = y.view(*x.shape[:-1], out_features)
        return y.to(torch.promote_types(y.dtype, torch.float32)) if out_fp32 else y

    def partial_sums(
        self,
        inner: Tensor,
        layer: Layer,
        sizes: Sequence[int],
        width: int,
        residual: Tensor | None,
    ) -> list[Tensor]:
        """For each ascending size, `layer` on so many columns of `inner`, plus `residual`.

        Each is [rows, width]. The multiplication adds to what its output already holds.
        """
        start = sizes[0]
        first = inner if len(sizes) == 1 else inner[:, :start]
        if residual is None:
            base = _affine(first, layer, width)
        elif layer.bias is None:
            base = torch.addmm(residual, first, layer.weight[:width, :start].t())
        else:
            base = (residual + layer.bias[:width]).addmm_(first, layer.weight[:width, :start].t())
        sums = [base]
        for size in sizes[1:]:
            further = layer.weight[:width, start:size].t()
            sums.append(torch.addmm(base, inner[:, start:size], further))
            # In 16 bits a chain of rounded sums would drift, so each starts from the first.
            if inner.dtype.itemsize > 2:
                base, start = sums[-1], size
        return sums

    def attention_inner(
        self, x: Tensor, qkv: Layer, heads: int, head_dim: int, **options: Any
    ) -> Tensor:
        if options.get("queries") == 1 and not (options.get("relative") or options.get("qk_norm")):
            tokens, sizes = normalise(x, options.get("norm")), options.get("token_sizes")
            key_dim, by_size = options.get("key_dim", head_dim), size_bias(sizes, x.dtype)
            return _mix_for_first_token(tokens, qkv, heads, head_dim, key_dim, by_size)
        return super().attention_inner(x, qkv, heads, head_dim, **options)

    def _outputs(
        self, x: Tensor, inner: Tensor, sizes: Sequence[int], layers: Layers, add_input: bool
    ) -> list[Tensor]:
        rows, width = inner.flatten(0, -2), x.shape[-1]
        residual = x.flatten(0, -2) if add_input else None
        if isinstance(layers, Layer):
            sums = self.partial_sums(rows, layers, sizes, width, residual)
        else:
            sums = [
                self.partial_sums(rows[:, :size], layer, [size], width, residual)[0]
                for size, layer in zip(sizes, layers, strict=True)
            ]
        return [each.view(x.shape) for each in sums]


def _affine(rows: Tensor, layer: Layer, out_features: int) -> Tensor:
    bias = None if layer.bias is None else layer.bias[:out_features]
    return F.linear(rows, layer.weight[:out_features, : rows.shape[1]], bias)


def _mix_for_first_token(
    tokens: Tensor, qkv: Layer, heads: int, head_dim: int, key_dim: int, by_size: Tensor | None
) -> Tensor:
    """Attention for one query, with no token's key or value computed.

    q . (W t) = (W^T q) . t, and a weighted mean of values is the value of the tokens' weighted
    mean. The keys' bias moves all scores alike, so it drops out.
    """
    parts = [key_dim, key_dim, head_dim]
    features, width = heads * sum(parts), tokens.shape[2]
    to_q, to_k, to_v = qkv.weight[:features, :width].unflatten(0, (heads, -1)).split(parts, 1)
    bias = tokens.new_zeros(features) if qkv.bias is None else qkv.bias[:features]
    q_bias, _, v_bias = bias.view(heads, 1, -1).split(parts, 2)
    q = torch.baddbmm(q_bias, tokens[:, 0].expand(heads, -1, -1), to_q.mT)
    # The heads now read the same keys and values, so they act as the queries of one head.
    probes, shared = (q @ to_k).transpose(0, 1)[:, None], tokens[:, None]
    means = fused_attention(probes, shared, shared, by_size, scale=head_dim**-0.5)[:, 0]
    values = torch.baddbmm(v_bias, means.transpose(0, 1), to_v.mT)
    return values.transpose(0, 1).flatten(1)[:, None]


BLAS = BlasOperators()
