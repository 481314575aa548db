"""A ViT subnet as an ONNX graph with fixed shapes, in the form that an engine runs fastest.

Writing the nodes directly is the quickest way for an engine to get a new subnet, many times
quicker than `torch.onnx.export` followed by an optimiser and a quantiser.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor

from s4ext.bench.baseline import EPS, PlainLoop, leading_slices
from s4ext.bench.peers.ranges import Range, activation_ranges
from s4ext.devices import dtype_name
from s4ext.families import ViT
from s4ext.space import Subnet
from s4ext.supernet import Supernet

INPUT, OUTPUT = "images", "logits"

_MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Form:
    batch: int
    floats: torch.dtype = torch.float32
    """Inside the graph. Its input and output are float32."""
    attention: Literal["matmul", "int8", "onnx", "contrib"] = "matmul"
    """Two matrix multiplications, in floats or int8; or ONNX's operator, or ONNX Runtime's."""
    int8: Literal["qdq", "dynamic", "static"] | None = None
    """Pairs of quantising and dequantising nodes, or ONNX Runtime's fused integer operators."""


def _onnx_type(dtype: torch.dtype) -> int:
    from onnx import TensorProto

    return getattr(TensorProto, "FLOAT" if dtype == torch.float32 else dtype_name(dtype).upper())


class _Nodes:
    """A graph in the making. A node's input is another's output, or a tensor."""

    def __init__(self, opset: int) -> None:
        from onnx import helper

        versions = [helper.make_opsetid("", opset), helper.make_opsetid(_MICROSOFT, 1)]
        empty = helper.make_graph([], "subnet", [], [])
        self.model = helper.make_model(empty, opset_imports=versions, ir_version=10)

    def __call__(self, kind: str, *inputs: str | Tensor, output: str = "", **options: Any) -> str:
        from onnx import helper

        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or f"{kind}_{len(self.model.graph.node)}"
        self.model.graph.node.append(helper.make_node(kind, names, [output], output, **options))
        return output

    def _constant(self, value: Tensor) -> str:
        constants = self.model.graph.initializer
        return constants.add(
            name=f"constant_{len(constants)}",
            data_type=_onnx_type(value.dtype),
            dims=value.shape,
            raw_data=value.cpu().reshape(-1).view(torch.uint8).numpy().tobytes(),
        ).name

    def cast(self, x: str, dtype: torch.dtype, output: str = "") -> str:
        return self("Cast", x, output=output, to=_onnx_type(dtype))

    def reshaped(self, x: str, *shape: int) -> str:
        return self("Reshape", x, torch.tensor(shape))

    def serialised(self, images: tuple[int, ...], logits: tuple[int, ...]) -> bytes:
        from onnx import TensorProto, helper

        graph = self.model.graph
        graph.input.append(helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, images))
        graph.output.append(helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, logits))
        return self.model.SerializeToString()


def _largest_weight(device: torch.device) -> int:
    """Without VNNI the engines' sums of two products saturate, and their manuals advise 7 bits."""
    has: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return 127 if device.type != "cpu" or has.get("avx512_vnni") or has.get("avx_vnni") else 63


class _Writer:
    def __init__(self, supernet: Supernet, form: Form, ranges: dict[str, Range]) -> None:
        self._vit, self._weights = cast(ViT, supernet.family), supernet.state_dict()
        self._form, self._ranges = form, ranges
        self._device = next(supernet.parameters()).device
        self._node = _Nodes(opset=23 if form.attention == "onnx" else 20)

    def _grid(self, span: Range, signed: bool = False) -> tuple[Tensor, Tensor]:
        """An activation's scale and zero point. A GPU's engines take only a zero point of 0."""
        (low, high), floats = span, self._form.floats
        if signed or self._device.type != "cpu":
            scale, zero = max(-low, high) / 127, torch.tensor(0, dtype=torch.int8)
        else:
            scale = (high - low) / 255
            zero = torch.tensor(round(-low / scale), dtype=torch.uint8)
        return torch.tensor(scale, dtype=floats), zero

    def _rounded(self, x: str, span: Range, signed: bool = False) -> str:
        grid = self._grid(span, signed)
        return self._node("DequantizeLinear", self._node("QuantizeLinear", x, *grid), *grid)

    def _float_linear(self, x: str, weight: Tensor, bias: Tensor) -> str:
        node, floats = self._node, self._form.floats
        return node("Add", node("MatMul", x, weight.T.to(floats)), bias.to(floats))

    def _linears(self, name: str, x: str, *layers: tuple[Tensor, Tensor]) -> list[str]:
        """Layers that read one input, which is quantised once."""
        node, kind, floats = self._node, self._form.int8, self._form.floats
        if not kind:
            return [self._float_linear(x, *layer) for layer in layers]
        if kind == "qdq":
            x = self._rounded(x, self._ranges[name])
        elif kind == "static":
            scale, zero = self._grid(self._ranges[name])
            x = node("QuantizeLinear", x, scale, zero)
        outputs = []
        for weight, bias in layers:
            scales = weight.abs().amax(1) / _largest_weight(self._device)
            whole = (weight / scales[:, None]).round_().to(torch.int8).T
            if kind == "qdq":
                zeros = torch.zeros(len(scales), dtype=torch.int8)
                restored = node("DequantizeLinear", whole, scales.to(floats), zeros, axis=1)
                y = node("Add", node("MatMul", x, restored), bias.to(floats))
            elif kind == "static":
                inputs = (x, whole, scale, scales, zero, "", bias)
                y = node("MatMulIntegerToFloat", *inputs, domain=_MICROSOFT)
            else:
                y = node("DynamicQuantizeMatMul", x, whole, scales, "", bias, domain=_MICROSOFT)
            outputs.append(y)
        return outputs

    def _layer(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        return leading_slices(self._weights, name, *shape)

    def _norm(self, name: str, x: str, width: int) -> str:
        affine = (each.to(self._form.floats) for each in self._layer(name, width))
        return self._node("LayerNormalization", x, *affine, epsilon=EPS)

    def _stem(self, width: int) -> str:
        """As a matrix multiplication, which int8 then covers too."""
        node, vit, batch, floats = self._node, self._vit, self._form.batch, self._form.floats
        size, side = vit.patch_size, vit.image_size // vit.patch_size
        x = node.reshaped(node.cast(INPUT, floats), batch, vit.in_chans, side, size, side, size)
        x = node.reshaped(node("Transpose", x, perm=[0, 2, 4, 1, 3, 5]), batch, side * side, -1)
        weight, bias = self._layer("patch_embed.proj", width)
        (patches,) = self._linears("stem", x, (weight.flatten(1), bias))
        token, positions = (
            self._weights[name][..., :width].to(floats) for name in ("cls_token", "pos_embed")
        )
        return node("Add", node("Concat", token.expand(batch, 1, -1), patches, axis=1), positions)

    def _mixed(self, block: int, q: str, k: str, v: str, heads: int) -> str:
        """Attention on queries that are scaled already."""
        node, batch, kind = self._node, self._form.batch, self._form.attention
        if kind == "onnx":
            return node("Attention", q, k, v, q_num_heads=heads, kv_num_heads=heads, scale=1.0)
        if kind == "contrib":
            options: dict[str, Any] = {"num_heads": heads, "scale": 1.0, "domain": _MICROSOFT}
            return node("MultiHeadAttention", q, k, v, **options)
        head_dim = self._vit.head_dim
        if kind == "int8":
            low, high = self._ranges[f"{block}.q"]
            q = self._rounded(q, (low * head_dim**-0.5, high * head_dim**-0.5))
            k = self._rounded(k, self._ranges[f"{block}.k"], signed=True)
            v = self._rounded(v, self._ranges[f"{block}.v"], signed=True)
        q, k, v = (
            node("Transpose", node.reshaped(x, batch, -1, heads, head_dim), perm=order)
            for x, order in ((q, [0, 2, 1, 3]), (k, [0, 2, 3, 1]), (v, [0, 2, 1, 3]))
        )
        shares = node("Softmax", node("MatMul", q, k), axis=-1)
        if kind == "int8":
            shares = self._rounded(shares, self._ranges[f"{block}.shares"])
        mixed = node("Transpose", node("MatMul", shares, v), perm=[0, 2, 1, 3])
        return node.reshaped(mixed, batch, -1, heads * head_dim)

    def _block(self, i: int, x: str, width: int, heads: int, hidden: int) -> str:
        node, name, head_dim = self._node, f"blocks.{i}", self._vit.head_dim
        weights, biases = (
            each.unflatten(0, (heads, 3, head_dim)).transpose(0, 1).flatten(1, 2)
            for each in self._layer(f"{name}.attn.qkv", 3 * heads * head_dim, width)
        )
        query = (weights[0] * head_dim**-0.5, biases[0] * head_dim**-0.5)
        layers = (query, (weights[1], biases[1]), (weights[2], biases[2]))
        q, k, v = self._linears(f"{i}.qkv", self._norm(f"{name}.norm1", x, width), *layers)
        proj = self._layer(f"{name}.attn.proj", width, heads * head_dim)
        x = node("Add", x, *self._linears(f"{i}.proj", self._mixed(i, q, k, v, heads), proj))
        fc1 = self._layer(f"{name}.mlp.fc1", hidden, width)
        y = node("Gelu", *self._linears(f"{i}.fc1", self._norm(f"{name}.norm2", x, width), fc1))
        fc2 = self._layer(f"{name}.mlp.fc2", width, hidden)
        return node("Add", x, *self._linears(f"{i}.fc2", y, fc2))

    def written(self, subnet: Subnet) -> bytes:
        node, vit, width, batch = self._node, self._vit, subnet.embed_dim, self._form.batch
        x = self._stem(width)
        choices = zip(subnet.num_heads or (), subnet.mlp_ratio, strict=True)
        for i, (heads, ratio) in enumerate(choices):
            x = self._block(i, x, width, heads, math.floor(width * ratio))
        token = self._norm("norm", node("Gather", x, torch.tensor(0), axis=1), width)
        logits = self._float_linear(token, *self._layer("head", vit.num_classes, width))
        node.cast(logits, torch.float32, OUTPUT)
        images = (batch, vit.in_chans, vit.image_size, vit.image_size)
        return node.serialised(images, (batch, vit.num_classes))


def subnet_graph(supernet: Supernet, subnet: Subnet, form: Form, calibration: Tensor) -> bytes:
    """For a ViT with the default options. Static scales come from the `calibration` images."""
    ranges: dict[str, Range] = {}
    if form.int8 in ("qdq", "static"):
        forward = PlainLoop(supernet, torch.float32).forward_of(subnet)
        ranges = activation_ranges(forward, subnet.depth, calibration)
    return _Writer(supernet, form, ranges).written(subnet)
