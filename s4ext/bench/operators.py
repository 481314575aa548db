"""Contests between each public operator and PyTorch on strided views of the same weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low

import torch
import torch.nn.functional as F
from torch import Tensor

from s4ext import ops
from s4ext.bench.contest import Contest, Setting, Side, require_agreement
from s4ext.bench.workloads import Workload

# Calls are repeated up to about this much arithmetic, so that a clock can time them.
_FLOPS_TO_TIME = {"cpu": 5e10, "cuda": 1e13}
_CHECKED_IMAGES = 2


@dataclass(frozen=True)
class Operator:
    """Both functions take the input, then a weight and a bias for each of `layers`."""

    ours: Callable[..., Tensor]
    pytorch: Callable[..., Tensor]
    layers: Sequence[tuple[int, int]]
    macs_per_token: int


def _view(x: Tensor, weight: Tensor, bias: Tensor, outputs: int) -> Tensor:
    return F.linear(x, weight[:outputs, : x.shape[-1]], bias[:outputs])


def _tokens(workload: Workload) -> int:
    return (workload.family.image_size // workload.family.patch_size) ** 2 + 1


def _operators(workload: Workload) -> dict[str, Operator]:
    """The centre subnet's slices of the largest subnet's weights."""
    choices = workload.space.choices
    width, heads = median_low(choices["embed_dim"]), median_low(choices["num_heads"])
    head_dim, full_width = workload.family.head_dim, max(choices["embed_dim"])
    inner, full_inner = heads * head_dim, max(choices["num_heads"]) * head_dim
    hidden = math.floor(width * median_low(choices["mlp_ratio"]))
    full_hidden = math.floor(full_width * max(choices["mlp_ratio"]))

    def attention(x: Tensor, *w: Tensor) -> Tensor:
        projected = _view(x, w[0], w[1], 3 * inner).unflatten(2, (heads, 3, head_dim))
        mixed = F.scaled_dot_product_attention(*projected.permute(3, 0, 2, 1, 4))
        return _view(mixed.transpose(1, 2).flatten(2), w[2], w[3], width)

    return {
        "linear": Operator(
            lambda x, w, b: ops.sliced_linear(x, w, b, hidden),
            lambda x, w, b: _view(x, w, b, hidden),
            [(full_hidden, full_width)],
            width * hidden,
        ),
        "mlp": Operator(
            lambda x, w1, b1, w2, b2: ops.sliced_mlp(x, w1, b1, w2, b2, hidden),
            lambda x, w1, b1, w2, b2: _view(F.gelu(_view(x, w1, b1, hidden)), w2, b2, width),
            [(full_hidden, full_width), (full_width, full_hidden)],
            2 * width * hidden,
        ),
        "attention": Operator(
            lambda x, w1, b1, w2, b2: ops.sliced_attention(x, w1, b1, w2, b2, heads, head_dim),
            attention,
            [(3 * full_inner, full_width), (full_width, full_inner)],
            4 * width * inner + 2 * _tokens(workload) * inner,
        ),
    }


def against_strided_views(workload: Workload, kind: str, name: str, setting: Setting) -> Contest:
    """Each of our calls packs its slices anew, as it must for weights that a caller may change."""
    operator, generator = _operators(workload)[kind], torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(setting.device, setting.dtype)

    batches = workload.sizes(setting.device).batches
    x = random(batches[len(batches) // 2], _tokens(workload), workload.space.center.embed_dim)
    weights = [
        random(*shape, scale=inputs**-0.5)
        for outputs, inputs in operator.layers
        for shape in ((outputs, inputs), (outputs,))
    ]
    exact = operator.pytorch(*(each.double() for each in (x[:_CHECKED_IMAGES], *weights)))
    ours, theirs = (f(x, *weights)[:_CHECKED_IMAGES] for f in (operator.ours, operator.pytorch))
    require_agreement(name, ours, theirs, exact, setting.dtype)

    flops = 2 * operator.macs_per_token * x.shape[0] * x.shape[1]
    calls = math.ceil(_FLOPS_TO_TIME[setting.device.type] / flops)

    def side(function: Callable[..., Tensor]) -> Side:
        @torch.inference_mode()
        def work() -> None:
            for _ in range(calls):
                function(x, *weights)

        return Side(work, calls * len(x), calls * flops)

    sides = side(operator.ours), side(operator.pytorch)
    return Contest(name, "images", "strided views", setting, *sides, {"input": list(x.shape)})
