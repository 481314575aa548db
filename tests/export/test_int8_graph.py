"""The rewriting for int8, on graphs that need no export."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from s4ext.export.onnx_file import open_session

pytest.importorskip("onnxscript")

from onnxscript import ir

from s4ext.export.int8 import quantise, rounded
from s4ext.export.layers import layers_of

WIDTH, HIDDEN = 128, 257


def weights():
    """The norm makes two channels huge, and the first layer scales them back."""
    rng = np.random.default_rng(0)
    gain = np.where(np.arange(WIDTH) < 2, 60, 1)
    drawn = {
        "gain": gain,
        "shift": 0.1 * gain * rng.normal(size=WIDTH),
        "w1": rng.normal(size=(WIDTH, HIDDEN)) / gain[:, None],
        "w2": rng.normal(size=(WIDTH, HIDDEN)) * rng.lognormal(size=(WIDTH, 1)),
        "b2": 50 * rng.normal(size=WIDTH),
    }
    return {name: own.astype(np.float32) for name, own in drawn.items()}


def exact(x):
    """Each value, in float64."""
    own, x = weights(), x.astype(float)
    normed = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    normed = normed * own["gain"] + own["shift"]
    inner = np.maximum(normed @ own["w1"], 0)
    narrow = inner @ own["w2"].T + own["b2"]
    return {"normed": normed, "inner": inner, "narrow": narrow, "y": -narrow}


def tokens(count, seed):
    return np.random.default_rng(seed).normal(size=(count, WIDTH)).astype(np.float32)


def quantised(calibrated=(), outputs=("y",)):
    x = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(["rows", WIDTH]))
    stored = [ir.Value(name=k, const_value=ir.tensor(own)) for k, own in weights().items()]
    values, nodes = {each.name: each for each in (x, *stored)}, []
    for name, operator, inputs, attributes in [
        ("normed", "LayerNormalization", "x gain shift", {}),
        ("wide", "MatMul", "normed w1", {}),
        ("inner", "Relu", "wide", {}),
        ("narrow", "Gemm", "inner w2 b2", {"transB": 1}),
        ("y", "Neg", "narrow", {}),
    ]:
        values[name] = ir.Value(name=name, type=x.type)
        read = [values[each] for each in inputs.split()]
        nodes.append(ir.node(operator, read, attributes, outputs=[values[name]]))
    given = [values[name] for name in outputs]
    graph = ir.Graph([x], given, nodes=nodes, initializers=stored, opset_imports={"": 18})
    model = ir.Model(graph, ir_version=10)
    samples = {values[name]: exact(tokens(99, 0))[name].astype(np.float32) for name in calibrated}
    quantise(model, layers_of(model, [x]), samples)
    session = open_session(ir.to_proto(model).SerializeToString())
    return model, lambda x: session.run(None, {"x": x})


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_calibration_tames_outlier_channels():
    x = tokens(50, 1)
    plain, smooth = (
        error(quantised(own)[1](x)[0], exact(x)["y"]) for own in ((), ("normed", "inner"))
    )
    assert smooth < 0.03 < plain / 2


def test_a_norm_that_others_read_is_left_alone():
    x = tokens(5, 1)
    normed, _ = quantised(("normed", "inner"), ("normed", "y"))[1](x)
    assert error(normed, exact(x)["normed"]) < 1e-6


def test_a_token_does_not_depend_on_the_others():
    run, x = quantised(("normed", "inner"))[1], tokens(9, 1)
    x[3, 0], x[4] = 1e4, 0
    (together,) = run(x)
    assert np.isfinite(together).all()
    assert np.array_equal(together, np.concatenate([run(row[None])[0] for row in x]))


@pytest.mark.parametrize(("outputs", "products"), [(["y"], 2), (["narrow"], 1)])
def test_the_last_layer_only_stores_int8(outputs, products):
    model, run = quantised(("normed", "inner"), outputs)
    assert sum(node.op_type == "MatMulInteger" for node in model.graph) == products
    stored = [each.const_value for each in model.graph.initializers.values()]
    assert sum(each.nbytes for each in stored) < 2 * WIDTH * HIDDEN * 1.1
    assert error(run(tokens(50, 1))[0], exact(tokens(50, 1))[outputs[0]]) < 0.03


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(1, 40), st.sampled_from([0, 0.01, 1]))
def test_no_pair_of_products_leaves_16_bits(seed, inputs, spread):
    rng = np.random.default_rng(seed)
    weight = (rng.integers(-1, 2, (9, 1)) + spread * rng.normal(size=(9, inputs))).astype("f")
    levels, scales = rounded(weight, in_pairs=True)
    assert (np.abs(levels * scales[:, None] - weight) <= 0.5001 * scales[:, None]).all()
    assert (np.abs(levels).max(1) >= 63 * weight.any(1)).all()
    pairs = np.pad(levels.astype(int), ((0, 0), (0, inputs % 2))).reshape(9, -1, 2)
    corners = pairs @ np.array([[0, 255, 255], [255, 0, 255]])
    assert np.array_equal(corners, corners.astype(np.int16))
