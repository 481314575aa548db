"""A network's weights, cast and packed once for all the subnets that read them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor

from s4ext.evaluation.smoothing import smoothing
from s4ext.ops.kernels import Kernels
from s4ext.ops.operands import Layer
from s4ext.ops.operators import Operators
from s4ext.steps.refit import Reader, Refit
from s4ext.steps.slices import Filters, Parameters, Slice
from s4ext.supernet.network import LiveWeights, Network


class PreparedWeights:
    """Implements `Weights`. Each weight is prepared on first use and never checked again, since
    version counters miss some writes: the owner drops this object when the weights may change.

    With `int8`, the layers of branches are int8. Stems, heads and all else stay in `dtype`.
    """

    def __init__(
        self, network: Network, ops: Operators, dtype: torch.dtype, int8: bool = False
    ) -> None:
        self.ops = ops
        self._live = LiveWeights(network)
        self.dtype = dtype
        self._int8_layers = network.branch_layers if int8 else {}
        self._tensors: dict[object, Tensor] = {}
        self._layers: dict[object, Layer] = {}
        self._refits: dict[Refit, int] = {}
        """The elements of the refitted layers, with the least recently used first."""

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._cast(self._live.tensor(name))
        return self._tensors[name]

    def layer(self, name: str, *, bias: bool = True) -> Layer:
        if (name, bias) not in self._layers:
            weight = self._prepared(name, self._live.layer(name, bias=False).weight)
            self._layers[name, bias] = Layer(weight, self.tensor(f"{name}.bias") if bias else None)
        return self._layers[name, bias]

    def derived(self, compute: Callable[[Parameters], Tensor]) -> Tensor:
        if compute not in self._tensors:
            self._tensors[compute] = self._cast(self._live.derived(compute))
        return self._tensors[compute]

    def sliced(self, layer: Slice | Refit) -> Layer:
        if (prepared := self._layers.get(layer)) is None:
            weight, bias = self._live.sliced(layer)
            prepared = self._layers[layer] = Layer(
                self._cast(weight) if isinstance(layer, Filters) else self._prepared(layer, weight),
                None if bias is None else self._cast(bias),
            )
        return prepared

    def make_room(self, needed: Mapping[Refit, int], room: int) -> None:
        """Drop the least recently used refitted layers, until the rest fit beside those needed."""
        others = [(each, size) for each, size in self._refits.copy().items() if each not in needed]
        excess = sum(needed.values()) + sum(size for _, size in others) - room
        for each, size in others:
            if excess > 0:
                self._refits.pop(each, None)
                self._layers.pop(each, None)
                excess -= size
        for each, size in needed.items():
            self._refits[each] = self._refits.pop(each, size)

    @property
    def training(self) -> bool:
        return False

    def _prepared(self, layer: str | Slice | Refit, weight: Tensor) -> Tensor:
        name, squares = layer if isinstance(layer, str) else layer.name, None
        if name not in self._int8_layers:
            return self.ops.prepare(self._cast(weight))
        if isinstance(layer, Reader):
            squares = layer.input_squares(self._live.tensor)
        elif norm := self._int8_layers[name]:
            gain, bias = (self._live.tensor(f"{norm}.{part}") for part in ("weight", "bias"))
            squares = gain.float().square() + bias.float().square()
        divisors = None if squares is None else smoothing(weight, squares)
        return cast(Kernels, self.ops).prepare_int8(weight, divisors)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.dtype).contiguous()
