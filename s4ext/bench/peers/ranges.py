"""Calibration for static int8: the range of each activation that a matrix multiplication reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from s4ext.bench.baseline import Forward

Range = tuple[float, float]
_IN_A_BLOCK = ("qkv", "q", "k", "v", "shares", "proj", "fc1", "fc2")


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.ranges: list[Range] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        read = [args[0]] if func in (F.conv2d, F.linear) else []
        if func is F.scaled_dot_product_attention:
            q, k, v = args
            read = [q, k, v, (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)]
        for x in read:
            low, high = x.aminmax()
            self.ranges.append((min(float(low), 0), max(float(high), 0)))
        return func(*args, **kwargs or {})


@torch.inference_mode()
def activation_ranges(forward: Forward, depth: int, images: Tensor) -> dict[str, Range]:
    """Of a `PlainLoop`'s subnet, by names such as "stem" and "0.fc1". Each range includes 0."""
    with _Recorder() as recorder:
        forward(images)
    names = ["stem", *(f"{i}.{name}" for i in range(depth) for name in _IN_A_BLOCK), "head"]
    return dict(zip(names, recorder.ranges, strict=True))
