"""Records the copies, pads and joins that a step makes between its kernels, as simple moves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from s4ext.ops.operands import tensors_among

aten = torch.ops.aten


class Untraceable(Exception):
    """A step does more than run kernels and move their inputs and outputs about."""


class RecordingMoves(TorchDispatchMode):
    """Acts on meta tensors alone, so real weights can be prepared meanwhile."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default imports the compiler, which takes seconds."""
        return False

    def __init__(
        self,
        new: Callable[[Tensor, Sequence[int], torch.dtype], Tensor],
        record: Callable[..., None],
    ) -> None:
        super().__init__()
        self._new, self._record = new, record

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = tensors_among([*args, *kwargs.values()])
        if func.is_view or not any(tensor.is_meta for tensor in given):
            return func(*args, **kwargs)
        match func, args:
            case aten._unsafe_view.default, (x, shape):
                return x.view(shape)
            case aten.clone.default, (x,):
                return self._filled(self._new(x, x.shape, x.dtype), x)
            case aten.new_zeros.default, (x, shape):
                return self._zeros(x, shape, kwargs.get("dtype") or x.dtype)
            case aten.constant_pad_nd.default, (x, pads) | (x, pads, 0) if min(pads) >= 0:
                return self._padded(x, pads)
            case aten.cat.default, (parts, dim) if len({part.dtype for part in parts}) == 1:
                return self._joined(parts, dim)
            case aten.relu_.default, (x,):
                self._record("relu", x)
                return x
        raise Untraceable(f"it calls {func}")

    def _filled(self, to: Tensor, source: Tensor) -> Tensor:
        self._record("copy", to, source)
        return to

    def _zeros(self, x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        zeros = self._new(x, shape, dtype)
        self._record("zero", zeros)
        return zeros

    def _padded(self, x: Tensor, pads: Sequence[int]) -> Tensor:
        pads = [*pads, *[0] * (2 * x.dim() - len(pads))]
        before, after = pads[-2::-2], pads[::-2]
        padded = self._zeros(x, list(map(sum, zip(before, x.shape, after, strict=True))), x.dtype)
        inside = (slice(start, start + size) for start, size in zip(before, x.shape, strict=True))
        self._filled(padded[tuple(inside)], x)
        return padded

    def _joined(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
        shape[dim] = sum(sizes)
        joined = self._new(parts[0], shape, parts[0].dtype)
        for place, part in zip(joined.split(sizes, dim), parts, strict=True):
            self._filled(place, part)
        return joined
