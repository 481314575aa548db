"""Finds the layers of an ONNX graph: the multiplications and convolutions by stored weights."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxscript import ir, optimizer

Floats = NDArray[np.float32]

_NORM = "LayerNormalization"
_PRODUCTS = ("MatMul", "Gemm", "Conv")
# What lies between a parameter and its layer. The exporter folds only small ones.
_ON_WEIGHTS = ("Reshape", "Transpose", "Slice", "Mul")
# The weights of a depthwise convolution are too few for their scales to pay.
_LEAST_INPUTS = 16


@dataclass(frozen=True, eq=False)
class Layer:
    node: ir.Node
    source: ir.Value
    stored: Floats
    """The weight, as the node reads it."""
    outputs_first: bool

    @property
    def weight(self) -> Floats:
        """[outputs, inputs]"""
        return self.stored.reshape(len(self.stored), -1) if self.outputs_first else self.stored.T

    @property
    def is_linear(self) -> bool:
        return self.node.op_type != "Conv"


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def layers_of(model: ir.Model, pixels: Collection[ir.Value]) -> list[Layer]:
    """All but those that read `pixels`, the inputs that hold images. Constants are folded first.

    Rounding a patch embedding's weights can do as much harm as all the blocks together.
    """
    optimizer.fold_constants(
        model, output_size_limit=1 << 62, should_fold=lambda node: node.op_type in _ON_WEIGHTS
    )
    layers, unmixed = [], set(pixels)
    for node in model.graph:
        reads_pixels = not unmixed.isdisjoint(node.inputs)
        if reads_pixels and node.op_type not in (*_PRODUCTS, _NORM, "Shape"):
            unmixed.update(node.outputs)
        if not reads_pixels and (layer := _as_layer(node)):
            layers.append(layer)
    return layers


def _as_layer(node: ir.Node) -> Layer | None:
    if node.op_type not in _PRODUCTS or (source := node.inputs[0]) is None:
        return None
    stored, given = constant(node.inputs[1]), {k: v.value for k, v in node.attributes.items()}
    is_plain = not given.get("transA") and given.get("alpha", 1) == given.get("beta", 1) == 1
    if stored is None or stored.dtype != np.float32 or not is_plain:
        return None
    is_convolution = node.op_type == "Conv"
    if stored.ndim != 2 and not is_convolution:
        return None
    layer = Layer(node, source, stored, is_convolution or bool(given.get("transB")))
    return layer if layer.weight.shape[1] >= _LEAST_INPUTS else None


def norms_of(model: ir.Model, layers: Collection[Layer]) -> Iterator[tuple[ir.Node, list[Layer]]]:
    """Each norm that linear layers alone read, with those layers."""
    linear: dict[object, Layer] = {layer.node: layer for layer in layers if layer.is_linear}
    for node in model.graph:
        if node.op_type != _NORM or any(constant(each) is None for each in node.inputs[1:]):
            continue
        readers = [linear.get(each) for each in _readers(node.outputs[0])]
        gain = constant(node.inputs[1])
        assert gain is not None
        own = [each for each in readers if each and each.weight.shape[1:] == gain.shape]
        if own and len(own) == len(readers):
            yield node, own


def _readers(value: ir.Value) -> Iterator[ir.Node | None]:
    """The nodes that read the value's rows, through reshapes. None stands for any other use."""
    if value.is_graph_output():
        yield None
    for node, place in value.uses():
        if node.op_type == "Reshape" and not place:
            yield from _readers(node.outputs[0])
        elif node.op_type != "Shape":
            yield None if place else node
