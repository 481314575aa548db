"""Layers in int8: their weights, and the arithmetic of `csrc/kernels.h` in plain PyTorch.

One int8 tensor holds a layer's values, scales and smoothing, so it goes wherever a weight does.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from s4ext.errors import S4Error
from s4ext.ops.operands import Layer, Layers, Stencil
from s4ext.ops.pytorch import PyTorchOperators, leading, patches

ROW_GROUP = 512
CUT_GROUP = 256
SIGNED_GROUP = 128
_LEAST_SPAN = 2.0**-100
_LINE = 128  # the bytes that a GPU copies from a row at once
_WORD = 4


def quantise_rows(weight: Tensor, smoothing: Tensor | None = None) -> Tensor:
    """An [out, in] matrix as int8 rows, for the GPU and for `Int8Reference`.

    Each row starts with 128 bytes that hold its scale. Four more rows hold 1 / `smoothing`.
    """
    values, scales, factors = _quantise(weight, smoothing)
    outputs, inputs = values.shape
    rows = values.new_zeros(_WORD + outputs, _LINE + inputs + -inputs % _LINE)
    words = rows.view(torch.float32)
    words.view(-1)[:inputs], words[_WORD:, 0] = factors, scales
    rows[_WORD:, _LINE : _LINE + inputs] = values
    return rows


def checked(weight: Tensor, smoothing: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both in fp32, contiguous and on the weight's device."""
    if weight.dim() != 2 or not weight.numel() or not weight.is_floating_point():
        raise S4Error(f"int8 needs a matrix of floats, not {weight.dtype} of {list(weight.shape)}")
    weight = weight.detach().float()
    smoothing = weight.new_ones(weight.shape[1]) if smoothing is None else smoothing.detach()
    if smoothing.shape != weight.shape[1:]:
        raise S4Error(
            f"the smoothing of {weight.shape[1]} inputs cannot have shape {list(smoothing.shape)}"
        )
    smoothing = smoothing.to(weight)
    if not (smoothing.min() >= torch.finfo(torch.float32).tiny and smoothing.max() < torch.inf):
        raise S4Error("the smoothing must be positive and finite")
    return weight.contiguous(), smoothing.contiguous()


def _quantise(weight: Tensor, smoothing: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The values, each output's scale, and what multiplies each input."""
    weight, smoothing = checked(weight, smoothing)
    smoothed = weight * smoothing
    largest = torch.maximum(smoothed.amax(1), -smoothed.amin(1))
    scales = largest / torch.full_like(largest, 127)  # By a plain number, a GPU divides inexactly.
    # A row that is not finite keeps that in its scale.
    values = smoothed.div_(scales[:, None]).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127)
    return values.to(torch.int8), scales, 1 / smoothing


def round_tokens(x: Tensor, group: int) -> Tensor:
    """What int8 keeps of each row, in float64. The codes are chosen in fp32, as the kernels do."""
    parts = []
    for part in x.float().split(group, -1):
        low = part.amin(-1, keepdim=True).clamp(max=0)
        span = (part.amax(-1, keepdim=True).clamp(min=0) - low).clamp(min=_LEAST_SPAN)
        step = span / torch.full_like(span, 255)
        zero = (-low * (1 / step)).round()
        codes = ((part.double() * (1 / step) + zero).float().round()).clamp(0, 255)
        parts.append((codes - zero).double() * step)
    return torch.cat(parts, -1)


def round_tokens_signed(x: Tensor) -> Tensor:
    """The same by the GPU's rule."""
    parts = []
    for part in x.float().split(SIGNED_GROUP, -1):
        step = part.abs().amax(-1, keepdim=True).clamp(min=_LEAST_SPAN) * (1 / 127)
        parts.append((part.double() * (1 / step)).round() * step)
    return torch.cat(parts, -1)


class Int8Reference(PyTorchOperators):
    """Takes int8 layers beside float ones. It is slow, and sums in float64.

    It rounds tokens as the CPU kernels do, or, if `signed`, as the CUDA kernels do.
    """

    def __init__(self, *, signed: bool = False) -> None:
        self._signed = signed

    def prepare_int8(self, weight: Tensor, smoothing: Tensor | None = None) -> Tensor:
        return quantise_rows(weight, smoothing)

    def convolve(self, maps: Tensor, layer: Layer, out_features: int, stencil: Stencil) -> Tensor:
        return self._project(patches(maps, stencil), layer, out_features)

    def _project(
        self, x: Tensor, layer: Layer, out_features: int, group: int = ROW_GROUP
    ) -> Tensor:
        if layer.weight.dtype != torch.int8:
            return super()._project(x, layer, out_features)
        inputs, words = x.shape[-1], layer.weight.view(torch.float32)
        values = leading(layer.weight[_WORD:, _LINE:], out_features, inputs)
        smoothed = x.float() * words.view(-1)[:inputs]
        rounded = round_tokens_signed(smoothed) if self._signed else round_tokens(smoothed, group)
        y = rounded @ values.double().T * words[_WORD : _WORD + out_features, 0]
        return (y if layer.bias is None else y + leading(layer.bias, out_features)).to(x.dtype)

    def _outputs(
        self, x: Tensor, inner: Tensor, sizes: Sequence[int], layers: Layers, add_input: bool
    ) -> list[Tensor]:
        own = [layers] * len(sizes) if isinstance(layers, Layer) else layers
        outs = [
            self._project(inner[..., :size], layer, x.shape[-1], CUT_GROUP).reshape(x.shape)
            for size, layer in zip(sizes, own, strict=True)
        ]
        return [out + x for out in outs] if add_input else outs
