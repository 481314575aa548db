"""The public operators."""

import pytest
import torch
import torch.nn.functional as F

import s4ext
from s4ext.ops import sliced_attention, sliced_linear, sliced_mlp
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


@each_operator
def test_gradients_are_those_of_the_definition(name):
    operator, _, sizes, definition = OPERATORS[name]
    tensors = [t.requires_grad_() for t in tensors_for(name)]
    ours = torch.autograd.grad(operator(*tensors, *sizes).square().sum(), tensors)
    theirs = torch.autograd.grad(definition(*tensors).square().sum(), tensors)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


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
    assert operator(x[:0], *weights, *sizes).shape == expected[:0].shape


@each_operator
def test_autocast_chooses_the_type(name):
    operator, _, sizes, _ = OPERATORS[name]
    with torch.autocast("cpu", torch.bfloat16):
        out = operator(*tensors_for(name), *sizes)
    assert torch.equal(out, operator(*tensors_for(name, dtype=torch.bfloat16), *sizes))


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
def test_a_forward_mode_derivative_is_refused(name):
    operator, _, sizes, _ = OPERATORS[name]
    x, weight, *rest = tensors_for(name)
    with pytest.raises(s4ext.S4Error, match="forward-mode"):
        torch.func.jvp(lambda x: operator(x, weight, *rest, *sizes), (x,), (x,))
    with pytest.raises(s4ext.S4Error, match="forward-mode"):
        torch.func.jvp(lambda weight: operator(x, weight, *rest, *sizes), (weight,), (weight,))


@each_operator
def test_operators_compile_to_one_graph(name):
    operator, _, sizes, _ = OPERATORS[name]
    tensors = tensors_for(name)
    compiled = torch.compile(operator, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(*tensors, *sizes), operator(*tensors, *sizes))
