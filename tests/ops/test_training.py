"""The training kernels: results and gradients against float64, on slices of tensors of NaN."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from s4ext.errors import S4Error
from s4ext.ops import library, training
from s4ext.ops.operands import ACTIVATIONS, Layer, Norm, Stencil
from s4ext.ops.training import TRAINING
from tests import reference

EPS, MARGIN = 1e-5, 3
MODES = [(name, torch.float32) for name in library.instruction_sets() if name != "avx512_bf16"]
MODES += [(name, torch.bfloat16) for name in library.instruction_sets() if name == "avx512_bf16"]


@pytest.fixture(params=MODES, ids=lambda mode: mode[0])
def dtype(request, monkeypatch):
    monkeypatch.setattr(training, "HAS_AMX", False)
    with library.using_instruction_set(request.param[0]):
        yield request.param[1]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    x, *rest = (torch.randn(shape, generator=generator) for shape in shapes)
    return [x + 0.5, *(t * (t.shape[1] ** -0.5 if t.dim() == 2 else 0.7) for t in rest)]


def with_gradients(function, tensors):
    tensors = [each.detach().requires_grad_() for each in tensors]
    out = function(*tensors)
    of_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return [out.detach(), *torch.autograd.grad(out, tensors, of_out.to(out.dtype))]


def natively(function, tensors, dtype):
    x, *parameters = tensors
    whole = [F.pad(each, (0, MARGIN) * each.dim(), value=torch.nan) for each in parameters]

    def fused(*tensors):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            out = function(*tensors)
        assert out.grad_fn.name() == "_FusedBackward"
        return out

    return with_gradients(fused, [x, *whole])


def check(function, definition, tensors, dtype):
    expected = {
        own: with_gradients(definition, [each.to(own) for each in tensors])
        for own in (dtype, torch.float64)
    }
    for index, found in enumerate(natively(function, tensors, dtype)):
        corner = tuple(map(slice, expected[dtype][index].shape))
        reference.assert_within_tolerance(
            found[corner], lambda own, i=index: expected[own][i], dtype
        )
        found[corner] = 0
        assert not found.any()


def branch_tensors(x_shape, outputs, inputs):
    width = x_shape[-1]
    return drawn(x_shape, width, width, (outputs, width), outputs, (width, inputs), width)


def mlp(x, g, b, w1, b1, w2, b2, hidden, **options):
    norm = Norm(g, b, EPS)
    return TRAINING.mlp(x, Layer(w1, b1), Layer(w2, b2), [hidden], norm=norm, **options)[0]


def attention(x, g, b, w1, b1, w2, b2, heads, **options):
    norm = Norm(g, b, EPS)
    return TRAINING.attention(x, Layer(w1, b1), Layer(w2, b2), [heads], norm=norm, **options)[0]


few = settings(max_examples=12)
widths = st.integers(9, 100)


@few
@given(st.integers(1, 420), widths, widths, st.sampled_from(ACTIVATIONS), st.booleans())
@example(193, 81, 241, "gelu", True)
def test_mlp(dtype, rows, width, hidden, activation, add_input):
    def definition(x, g, b, *layers):
        return reference.mlp(reference.norm(x, g, b, EPS), *layers, activation) + add_input * x

    function = partial(mlp, hidden=hidden, activation=activation, add_input=add_input)
    check(function, definition, branch_tensors((rows, width), hidden, hidden), dtype)


@few
@given(
    st.tuples(st.integers(1, 13), st.integers(1, 40), widths),
    st.integers(1, 3),
    st.lists(st.integers(1, 35), min_size=2, max_size=2).map(sorted),
    st.sampled_from([None, 1]),
    st.booleans(),
)
@example((25, 17, 48), 3, [16, 16], None, True)
@example((2, 223, 20), 1, [67, 128], None, True)
@example((3, 9, 24), 2, [8, 8], 2, True)
def test_attention(dtype, shape, heads, dims, queries, add_input):
    key_dim, head_dim = dims

    def definition(x, g, b, w1, b1, w2, b2):
        packed = F.linear(reference.norm(x, g, b, EPS), w1, b1).unflatten(-1, (heads, -1))
        q, k, v = packed.transpose(1, 2).split([key_dim, key_dim, head_dim], -1)
        mixed = ((q @ k.mT / head_dim**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return (F.linear(mixed, w2, b2) + add_input * x)[:, :queries]

    options = {"head_dim": head_dim, "key_dim": key_dim, "queries": queries, "add_input": add_input}
    tensors = branch_tensors(shape, heads * (2 * key_dim + head_dim), heads * head_dim)
    check(partial(attention, heads=heads, **options), definition, tensors, dtype)


@few
@given(st.integers(1, 420), widths, widths, st.booleans(), st.booleans())
@example(7, 300, 230, False, True)
def test_linear(dtype, rows, inputs, outputs, is_normed, gelu):
    def function(x, weight, bias=None, *norm):
        norm = Norm(*norm, EPS) if norm else None
        return TRAINING.linear(x, Layer(weight, bias), outputs, norm=norm, gelu=gelu)

    def definition(x, weight, bias=None, *norm):
        y = F.linear(reference.norm(x, *norm, EPS) if norm else x, weight, bias)
        return F.gelu(y) if gelu else y

    tensors = drawn((rows, inputs), (outputs, inputs), *[outputs, inputs, inputs] * is_normed)
    check(function, definition, tensors, dtype)


@few
@given(
    st.tuples(st.integers(1, 9), st.integers(7, 12), st.integers(7, 12), st.integers(1, 19)),
    widths,
    st.sampled_from([(3, 2, 1, 1), (3, 1, 1, 1), (2, 2, 0, 1), (7, 2, 3, 3), (2, 3, 2, 2)]),
)
@example((2, 41, 43, 3), 16, (3, 2, 1, 1))
def test_convolution(dtype, shape, outputs, stencil):
    size, stride, *padding = stencil

    def function(x, *layer):
        return TRAINING.convolve(x, Layer(*layer), outputs, Stencil(*stencil))

    def definition(x, weight, bias):
        columns = F.pad(x, [0, 0, *padding * 2]).unfold(1, size, stride).unfold(2, size, stride)
        return F.linear(columns.movedim(3, -1).flatten(3), weight, bias)

    check(function, definition, drawn(shape, (outputs, size**2 * shape[-1]), outputs), dtype)


def test_threads_agree_with_one_and_repeat_their_bits(dtype):
    function, tensors = (
        partial(attention, heads=2, head_dim=8),
        branch_tensors((61, 10, 24), 48, 16),
    )
    with threads(1):
        alone = natively(function, tensors, dtype)
    with threads(3):
        first, *later = (natively(function, tensors, dtype) for _ in range(4))
    torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(later, [first] * 3, rtol=0, atol=0)


def test_the_threads_may_change_between_the_passes():
    tensors = [each.requires_grad_() for each in branch_tensors((150, 24), 48, 48)]
    expected = torch.autograd.grad(mlp(*tensors, hidden=48).sum(), tensors)
    with threads(torch.get_num_threads() + 2):
        out = mlp(*tensors, hidden=48)
    found = torch.autograd.grad(out.sum(), tensors)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_value_that_is_not_finite_reaches_the_result(dtype):
    for function in (partial(mlp, hidden=16), partial(attention, heads=2, head_dim=8)):
        tensors = branch_tensors((2, 5, 24), 48, 16)
        tensors[4][0] = torch.nan
        assert natively(function, tensors, dtype)[0].isnan().all()


def test_mistakes_are_refused():
    tensors = branch_tensors((2, 5, 24), 48, 16)
    with pytest.raises(S4Error, match=r"the second weight has shape \[24, 16\]"):
        mlp(*tensors, hidden=17)
    with pytest.raises(S4Error, match="key_dim must be from 1 to head_dim"):
        attention(*tensors, heads=1, head_dim=8, key_dim=9)
    x, *parameters = tensors
    call = x, parameters, EPS, [1, 0, 16, 0, 0]
    out, kept = torch.ops.s4ext.branch_forward(*call)
    with pytest.raises(ValueError, match="not what the forward pass of this call keeps"):
        torch.ops.s4ext.branch_backward(*call, kept[:-64], out, True)


def test_a_second_derivative_is_refused():
    x, *parameters = branch_tensors((5, 24), 16, 16)
    out = mlp(x.requires_grad_(), *parameters, hidden=16)
    (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
