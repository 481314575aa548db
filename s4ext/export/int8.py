"""Rewrites an ONNX graph for int8, in standard operators.

Weights have a scale for each output channel, and activations one for each token. ONNX Runtime's
own quantiser gives the whole batch one scale, so one outlier coarsens every token, and its
`MatMulNBits` takes about twice as long.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxscript import ir

from s4ext.export.layers import Floats, Layer, constant, norms_of

# Of inputs * outputs / (inputs + outputs). Below it, the scaling costs more than int8 saves.
LEAST_WIDTH = 80
_SYMMETRIC = 128
_ZERO_POINTS = np.arange(16, 241, 16)
_TINY = np.float32(1e-30)


def quantise(
    model: ir.Model, layers: Collection[Layer], samples: Mapping[ir.Value, Floats] | None = None
) -> None:
    """In place. All `layers` store int8, and the wide ones but the last multiply in it.

    `samples` has some rows of each linear layer's source. They change no operator, so a graph that
    is only to be timed needs none.
    """
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

    writer, factors = _Writer(model.graph), dict[Layer, Floats]()
    for norm, readers in norms_of(model, layers) if samples else ():
        assert samples
        own = _smoothing(samples[readers[0].source], [each.weight for each in readers])
        factors |= dict.fromkeys(readers, own)
        for place, value in list(enumerate(norm.inputs))[1:]:
            norm.replace_input_with(place, writer.constant(np.asarray(constant(value)) / own))
    tokens: dict[ir.Value, tuple[ir.Value, ...]] = {}
    for layer in layers:
        rows = samples[layer.source] if samples and layer.is_linear else None
        if rows is not None and (factor := factors.get(layer)) is not None:
            stored = layer.stored * (factor if layer.outputs_first else factor[:, None])
            layer, rows = replace(layer, stored=stored), rows / factor
        writer.place = layer.node
        outputs, inputs = layer.weight.shape
        is_wide = inputs * outputs >= LEAST_WIDTH * (inputs + outputs)
        if layer.is_linear and is_wide and not layer.node.outputs[0].is_graph_output():
            if layer.source not in tokens:
                tokens[layer.source] = _by_token(writer, layer.source, _zero_point(rows))
            _multiply_in_int8(writer, layer, *tokens[layer.source])
        else:
            _store_in_int8(writer, layer)
    RemoveUnusedNodesPass()(model)
    # A small model's notes on its nodes would outweigh its weights.
    ClearMetadataAndDocStringPass()(model)


def rounded(weight: Floats, in_pairs: bool) -> tuple[NDArray[np.int8], Floats]:
    """The levels of [outputs, inputs], and each row's scale.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, and saturates. With
    `in_pairs` no two such levels add up to more than 128, which any uint8 can multiply. That costs
    less than halving the range.
    """
    largest = np.abs(weight).max(1)
    if in_pairs:
        largest = np.maximum(largest, np.abs(weight[:, :-1:2] + weight[:, 1::2]).max(1, initial=0))
    scales = np.maximum(largest / 127, _TINY)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def _smoothing(rows: Floats, weights: list[Floats]) -> Floats:
    """What to divide each channel by, so that inputs and weights share its size evenly."""

    def sizes(matrix: Floats) -> Floats:
        own = np.sqrt(np.square(matrix).mean(0))
        # A channel that is idle here may not be so on other images.
        return np.maximum(own, np.maximum(0.1 * np.median(own), 1e-3 * own.max() + 1e-12))

    weight = np.concatenate(weights)
    units = weight / np.maximum(np.linalg.norm(weight, axis=1, keepdims=True), _TINY)
    factors = np.sqrt(sizes(rows) / sizes(units))
    return np.asarray(factors / np.median(factors), np.float32)


def _zero_point(rows: Floats | None) -> int:
    """The level for zero that gives these rows the finest steps. After a GELU it is low."""
    if rows is None:
        return _SYMMETRIC
    high, low = rows.max(1, keepdims=True), rows.min(1, keepdims=True)
    steps = np.maximum(high / (255 - _ZERO_POINTS), -low / _ZERO_POINTS)
    return int(_ZERO_POINTS[np.log(steps + _TINY).mean(0).argmin()])


class _Writer:
    """Adds constants to a graph, and nodes before `place`."""

    place: ir.Node

    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._names = graph, (f"int8_{number}" for number in count())
        self._shared: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

    def constant(self, array: Any) -> ir.Value:
        array = np.array(array, order="C")
        key = (str(array.dtype), array.shape, array.tobytes()) if array.size == 1 else None
        if key in self._shared:
            return self._shared[key]
        value = ir.Value(name=next(self._names), const_value=ir.tensor(array))
        self._graph.register_initializer(value)
        return self._shared.setdefault(key, value) if key else value

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        node = ir.node(operator, values, attributes, name=next(self._names))
        node.outputs[0].name = node.name
        self._graph.insert_before(self.place, node)
        return node.outputs[0]


def _by_token(write: _Writer, x: ir.Value, zero: int) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The levels of x, each token's step, and the level of zero."""
    last = np.array([-1])
    above = write("Mul", write("ReduceMax", x, last), np.float32(1 / (255 - zero)))
    below = write("Mul", write("ReduceMin", x, last), np.float32(-1 / zero))
    steps, zero_point = write("Max", above, below, _TINY), write.constant(np.uint8(zero))
    levels = write("QuantizeLinear", write("Div", x, steps), np.float32(1), zero_point)
    return levels, steps, zero_point


def _multiply_in_int8(
    write: _Writer, layer: Layer, tokens: ir.Value, steps: ir.Value, zero_point: ir.Value
) -> None:
    levels, scales = rounded(layer.weight, in_pairs=True)
    sums = write("MatMulInteger", tokens, levels.T, zero_point)
    y = write("Mul", write("Mul", write("Cast", sums, to=ir.DataType.FLOAT), scales), steps)
    if layer.node.op_type == "Gemm":
        # The exporter drops a bias of zeros, and fresh weights must take as long as trained ones.
        bias = next(filter(None, layer.node.inputs[2:]), np.zeros_like(scales))
        y = write("Add", y, bias)
    ir.convenience.replace_all_uses_with(layer.node.outputs[0], y)


def _store_in_int8(write: _Writer, layer: Layer) -> None:
    """A runtime folds these nodes into a float weight as it loads the file."""
    levels, scales = rounded(layer.weight, in_pairs=False)
    if layer.outputs_first:
        levels = levels.reshape(layer.stored.shape)
        scales = scales.reshape(-1, *[1] * (levels.ndim - 1))
    whole = write("Cast", levels if layer.outputs_first else levels.T, to=ir.DataType.FLOAT)
    layer.node.replace_input_with(1, write("Mul", whole, scales))
