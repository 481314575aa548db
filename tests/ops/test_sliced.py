"""The public operators."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import s4ext
from s4ext.ops import sliced_attention, sliced_linear, sliced_mlp
from s4ext.ops.kernels import Kernels
from s4ext.ops.operands import Layer, Norm
from s4ext.ops.pytorch import PYTORCH
from tests import reference
from tests.targets import needs_gpu

WIDTH = 20

# name: the operator, the shapes of its weights, its sizes, and its definition.
OPERATORS = {
    "sliced_linear": (
        sliced_linear,
        [(40, 24), (40,)],
        [33],
        lambda x, w, b: F.linear(x, w[:33, :WIDTH], b[:33]),
    ),
    "sliced_mlp": (
        sliced_mlp,
        [(40, 24), (40,), (24, 40), (24,)],
        [33],
        lambda x, w1, b1, w2, b2: reference.mlp(
            x, w1[:33, :WIDTH], b1[:33], w2[:WIDTH, :33], b2[:WIDTH]
        ),
    ),
    "sliced_attention": (
        sliced_attention,
        [(72, 24), (72,), (24, 24), (24,)],
        [2, 8],
        lambda x, w1, b1, w2, b2: reference.attention(
            x, w1[:48, :WIDTH], b1[:48], w2[:WIDTH, :16], b2[:WIDTH], 8
        ),
    ),
}
each_operator = pytest.mark.parametrize("name", OPERATORS)


def tensors_for(name, **options):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 5, WIDTH), *OPERATORS[name][1]]
    return [(0.3 * torch.randn(s, generator=generator)).to(**options) for s in shapes]


@each_operator
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=needs_gpu),
        pytest.param("cuda", torch.float16, marks=needs_gpu),
    ],
)
def test_operators_meet_their_definitions(name, device, dtype):
    operator, _, sizes, definition = OPERATORS[name]
    tensors = tensors_for(name, dtype=dtype)
    out = operator(*(t.to(device) for t in tensors), *sizes)
    assert out.dtype == dtype
    reference.assert_within_tolerance(out, lambda t: definition(*(x.to(t) for x in tensors)), dtype)


@needs_gpu
@each_operator
def test_operators_run_on_the_current_stream(name):
    operator, _, sizes, _ = OPERATORS[name]
    x, *weights = tensors_for(name, device="cuda", dtype=torch.bfloat16)
    expected, late = operator(x, *weights, *sizes), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        out = operator(late.copy_(x), *weights, *sizes)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_operator
def test_operators_run_on_the_device_of_their_tensors(name):
    operator, _, sizes, _ = OPERATORS[name]
    first, second = (tensors_for(name, device=f"cuda:{i}", dtype=torch.float16) for i in (0, 1))
    assert torch.equal(operator(*second, *sizes).cpu(), operator(*first, *sizes).cpu())
    assert torch.cuda.current_device() == 0
    with pytest.raises(s4ext.S4Error, match="cuda:1"):
        operator(first[0], *second[1:], *sizes)


def gradients(function, tensors):
    leaves = [t.detach().requires_grad_() for t in tensors]
    return torch.autograd.grad(function(*leaves).float().square().sum(), leaves)


@each_operator
def test_gradients_are_those_of_the_definition(name):
    operator, _, sizes, definition = OPERATORS[name]
    ours = gradients(lambda *tensors: operator(*tensors, *sizes), tensors_for(name))
    torch.testing.assert_close(ours, gradients(definition, tensors_for(name)), rtol=1e-4, atol=1e-4)


@each_operator
def test_an_output_may_be_changed_in_place(name):
    operator, _, sizes, definition = OPERATORS[name]
    ours = gradients(lambda *tensors: operator(*tensors, *sizes).relu_(), tensors_for(name))
    theirs = gradients(lambda *tensors: definition(*tensors).relu(), tensors_for(name))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@each_operator
def test_biases_may_be_missing_and_weights_frozen(name):
    operator, _, sizes, definition = OPERATORS[name]
    x, *weights = tensors_for(name)
    without = [w if w.dim() == 2 else None for w in weights]
    zeros = [w if w.dim() == 2 else 0 * w for w in weights]
    ours = gradients(lambda x: operator(x, *without, *sizes), [x])
    theirs = gradients(lambda x: definition(x, *zeros), [x])
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@each_operator
@sdpa_kernel(SDPBackend.MATH)
def test_gradients_have_gradients(name):
    operator, _, sizes, definition = OPERATORS[name]

    def slope(function):
        return lambda x, *weights: torch.autograd.grad(
            function(x, *weights).square().mean(), x, create_graph=True
        )[0]

    ours = gradients(slope(lambda *tensors: operator(*tensors, *sizes)), tensors_for(name))
    theirs = gradients(slope(definition), tensors_for(name))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)


@each_operator
def test_opcheck(name):
    tensors = [t.requires_grad_() for t in tensors_for(name)]
    results = torch.library.opcheck(
        getattr(torch.ops.s4ext, name).default, (*tensors, *OPERATORS[name][2])
    )
    assert set(results.values()) == {"SUCCESS"}


@each_operator
def test_strides_and_leading_dimensions_do_not_matter(name):
    operator, _, sizes, _ = OPERATORS[name]
    tensors = tensors_for(name)
    expected = operator(*tensors, *sizes)
    strided = [torch.stack([t, t], dim=-1)[..., 1] for t in tensors]
    assert torch.equal(operator(*strided, *sizes), expected)
    x, *weights = tensors
    assert torch.equal(operator(x[1], *weights, *sizes), expected[1])
    assert torch.equal(operator(x[::2][None], *weights, *sizes), expected[::2][None])
    assert torch.equal(operator(*tensors, *torch.tensor(sizes)), expected)


@st.composite
def scattered(draw, tensor):
    """The same values amid NaN: at any offset, with gaps, and with the axes in any order."""
    order = draw(st.permutations(range(tensor.dim())) | st.just(range(tensor.dim())))
    strides, span = [0] * tensor.dim(), draw(st.sampled_from([1, 1, 2]))
    for axis in reversed(order):
        strides[axis], span = span, span * tensor.shape[axis] + draw(st.integers(0, 3))
    offset = draw(st.integers(0, 9))
    storage = tensor.new_full((offset + span,), torch.nan)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


@each_operator
@settings(max_examples=40)
@given(data=st.data(), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_no_layout_in_memory_changes_a_bit(name, data, dtype):
    operator, _, sizes, _ = OPERATORS[name]
    x, *weights = tensors_for(name, dtype=dtype)
    x = x[tuple(slice(data.draw(st.sampled_from([None, 1]))) for _ in x.shape)].contiguous()
    moved = [data.draw(scattered(tensor)) for tensor in (x, *weights)]
    reference.assert_same_bits(operator(*moved, *sizes), operator(x, *weights, *sizes))


@each_operator
def test_expanded_tensors_count_as_their_values(name):
    operator, _, sizes, _ = OPERATORS[name]
    expanded = [tensor[:1].expand_as(tensor) for tensor in tensors_for(name)]
    copies = [tensor.contiguous() for tensor in expanded]
    reference.assert_same_bits(operator(*expanded, *sizes), operator(*copies, *sizes))


@each_operator
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0,), (2, 0, 5)])
def test_empty_inputs_give_empty_outputs_and_zero_gradients(name, shape):
    operator, _, sizes, definition = OPERATORS[name]
    x, *weights = tensors_for(name)
    tensors = [torch.empty(*shape, WIDTH), *weights]
    assert operator(*tensors, *sizes).shape == (*shape, definition(x, *weights).shape[-1])
    ours = gradients(lambda *tensors: operator(*tensors, *sizes), tensors)
    torch.testing.assert_close(ours, [torch.zeros_like(tensor) for tensor in tensors])


@each_operator
def test_autocast_chooses_the_type(name):
    operator, _, sizes, _ = OPERATORS[name]
    with torch.autocast("cpu", torch.bfloat16):
        out = operator(*tensors_for(name), *sizes)
    assert torch.equal(out, operator(*tensors_for(name, dtype=torch.bfloat16), *sizes))


@each_operator
def test_float32_weights_train_under_autocast(name):
    operator, _, sizes, definition = OPERATORS[name]
    mixed = torch.autocast("cpu", torch.bfloat16)(lambda *tensors: operator(*tensors, *sizes))
    exact = gradients(definition, tensors_for(name))
    for ours, theirs in zip(gradients(mixed, tensors_for(name)), exact, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@each_operator
def test_wrong_sizes_and_types_are_named(name):
    operator, _, sizes, _ = OPERATORS[name]
    x, *weights = tensors_for(name)
    for arguments, message in [
        ((x, *weights, 0, *sizes[1:]), "not 0"),
        ((x, *weights, 2.0, *sizes[1:]), "not 2.0"),
        ((x, *weights, None, *sizes[1:]), "not None"),
        ((x, *weights, True, *sizes[1:]), "not True"),
        ((x, weights[0].numpy(), *weights[1:], *sizes), "ndarray"),
        ((x, None, *weights[1:], *sizes), "missing"),
        ((x, torch.ones(9, 24, 16, 1), *weights[1:], *sizes), "matrices"),
        ((x, *weights, 41, *sizes[1:]), "41|984"),
        ((torch.ones(1, 2, 25), *weights, *sizes), "25"),
        ((x.bfloat16(), *weights, *sizes), "Float"),
        ((x.double(), *weights, *sizes), "Double"),
        ((x.half(), *weights, *sizes), "float16"),
        ((x.long(), *weights, *sizes), "Long"),
        ((x, *weights[:-1], weights[-1][:19], *sizes), "19 elements"),
        ((x, *weights[:-1], weights[-1][None], *sizes), "1 dimensions"),
        ((x, weights[0][0], *weights[1:], *sizes), "2 dimensions"),
        ((x[..., :0], *weights, *sizes), "width of x"),
        ((x[0, 0, 0], *weights, *sizes), r"shape \[\]"),
    ]:
        with pytest.raises(s4ext.S4Error, match=message):
            operator(*arguments)


def test_too_many_features_are_refused_before_they_are_allocated():
    x, *weights = tensors_for("sliced_linear")
    with pytest.raises(s4ext.S4Error, match="40 rows"):
        sliced_linear(x[0, 0].expand(1 << 30, WIDTH), *weights, 1 << 24)


@each_operator
def test_meta_tensors_give_a_shape_and_never_mix_with_real_ones(name):
    operator, _, sizes, definition = OPERATORS[name]
    real, meta = tensors_for(name), tensors_for(name, device="meta")
    out = operator(*meta, *sizes)
    assert (out.is_meta, out.shape) == (True, definition(*real).shape)
    for place in range(len(real)):
        for call in (operator, getattr(torch.ops.s4ext, name)):
            with pytest.raises(s4ext.S4Error, match="meta"):
                call(*real[:place], meta[place], *real[place + 1 :], *sizes)


@each_operator
def test_autocast_does_not_narrow_float64(name):
    operator, _, sizes, _ = OPERATORS[name]
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(s4ext.S4Error, match="Double"):
        operator(*tensors_for(name, dtype=torch.float64), *sizes)


@each_operator
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("namespace", [s4ext.ops, torch.ops.s4ext], ids=["wrapper", "operator"])
def test_a_forward_mode_derivative_is_refused(name, namespace):
    operator, sizes = getattr(namespace, name), OPERATORS[name][2]
    x, weight, *rest = tensors_for(name)
    with forward_ad.dual_level(), pytest.raises(s4ext.S4Error, match="forward-mode"):
        operator(forward_ad.make_dual(x, x), weight, *rest, *sizes)
    with pytest.raises(s4ext.S4Error, match="forward-mode"):
        torch.func.jvp(lambda x: operator(x, weight, *rest, *sizes), (x,), (x,))
    with pytest.raises(s4ext.S4Error, match="forward-mode"):
        torch.func.jvp(lambda weight: operator(x, weight, *rest, *sizes), (weight,), (weight,))


@each_operator
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("images", [0, slice(None)], ids=["2d", "3d"])
def test_operators_compile_to_one_graph_forward_and_backward(name, autocast, images):
    operator, _, sizes, _ = OPERATORS[name]

    def eager(*tensors):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return operator(*tensors, *sizes)

    torch.compiler.reset()
    compiled = torch.compile(eager, backend="aot_eager", fullgraph=True, dynamic=not autocast)
    x, *weights = tensors_for(name)
    tensors = [t.requires_grad_() for t in (x[images].clone(), *weights)]
    assert torch.equal(compiled(*tensors), eager(*tensors))
    torch.testing.assert_close(gradients(compiled, tensors), gradients(eager, tensors))


OUT_OPERATORS = {
    "linear": lambda ops, x, w: ops.linear(x, Layer(w), 9),
    "norm": lambda ops, x, w: ops.norm(x, Norm(w[0], w[1], 1e-5)),
    "mlp": lambda ops, x, w: ops.mlp(x, Layer(w), Layer(w), [5, 9])[1],
    "attention": lambda ops, x, w: ops.attention(x, Layer(w), Layer(w), [1, 2], 4)[1],
    "attend": lambda ops, x, w: ops.attend(x, w[:8, :8].reshape(x.shape), x, 4),
    "depthwise": lambda ops, x, w: ops.depthwise(x, Layer(w, w[0]), x),
}


@pytest.mark.parametrize("name", OUT_OPERATORS)
def test_the_operators_beneath_take_meta_tensors_but_no_mixture(name):
    run, x, weight = OUT_OPERATORS[name], torch.ones(2, 4, 8), torch.ones(24, 24)
    out = run(Kernels(), x.to("meta"), weight.to("meta"))
    assert (out.is_meta, out.shape) == (True, run(PYTORCH, x, weight).shape)
    with pytest.raises(s4ext.S4Error, match="cpu and meta"):
        run(Kernels(), x, weight.to("meta"))
