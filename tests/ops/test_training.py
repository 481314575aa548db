"""The training kernels: results and gradients against float64, on slices of tensors of NaN."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from s4ext.errors import S4Error
from s4ext.ops import library, training
from s4ext.ops.operands import ACTIVATIONS, BatchNorm, Layer, Norm, Stencil
from s4ext.ops.training import TrainingOperators
from s4ext.training.muon import each_orthogonalised, orthogonalised
from tests import reference
from tests.targets import FLOAT_SETS, threads

EPS, MARGIN = 1e-5, 3
FP32 = TrainingOperators(bf16=False)
MODES = [(name, torch.float32) for name in FLOAT_SETS if name != "avx512_bf16"]
MODES += [(name, torch.bfloat16) for name in library.instruction_sets() if name == "avx512_bf16"]


@pytest.fixture(params=MODES, ids=lambda mode: mode[0])
def dtype(request, monkeypatch):
    monkeypatch.setattr(training, "HAS_AMX", False)
    with library.using_instruction_set(request.param[0]):
        yield request.param[1]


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
        out = function(TrainingOperators(bf16=dtype == torch.bfloat16), *tensors)
        assert out.grad_fn.name() == "_FusedBackward"
        return out

    return with_gradients(fused, [x, *whole])


def check(function, definition, tensors, dtype):
    results = natively(function, tensors, dtype)
    expected = {
        own: with_gradients(definition, [each.to(own) for each in tensors])
        for own in (dtype, torch.float64)
    }
    for index, found in enumerate(results):
        corner = tuple(map(slice, expected[dtype][index].shape))
        reference.assert_within_tolerance(
            found[corner], lambda own, i=index: expected[own][i], dtype
        )
        found[corner] = 0
        assert not found.any()


def branch_tensors(x_shape, outputs, inputs):
    width = x_shape[-1]
    return drawn(x_shape, width, width, (outputs, width), outputs, (width, inputs), width)


def mlp(ops, x, g, b, w1, b1, w2, b2, hidden, **options):
    norm = Norm(g, b, EPS)
    return ops.mlp(x, Layer(w1, b1), Layer(w2, b2), [hidden], norm=norm, **options)[0]


def attention(ops, x, g, b, w1, b1, w2, b2, heads, **options):
    norm = Norm(g, b, EPS)
    return ops.attention(x, Layer(w1, b1), Layer(w2, b2), [heads], norm=norm, **options)[0]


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
    def function(ops, x, weight, bias=None, *norm):
        norm = Norm(*norm, EPS) if norm else None
        return ops.linear(x, Layer(weight, bias), outputs, norm=norm, gelu=gelu)

    def definition(x, weight, bias=None, *norm):
        y = F.linear(reference.norm(x, *norm, EPS) if norm else x, weight, bias)
        return F.gelu(y) if gelu else y

    tensors = drawn((rows, inputs), (outputs, inputs), *[outputs, inputs, inputs] * is_normed)
    check(function, definition, tensors, dtype)


def convolved(x, weight, bias, stencil):
    size, stride, *padding = stencil
    columns = F.pad(x, [0, 0, *padding * 2]).unfold(1, size, stride).unfold(2, size, stride)
    return F.linear(columns.movedim(3, -1).flatten(3), weight, bias)


def as_planes(maps):
    return maps.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1)


maps = st.tuples(st.integers(1, 9), st.integers(7, 19), st.integers(7, 19), st.integers(1, 19))
stencils = st.sampled_from([(3, 2, 1, 1), (3, 1, 1, 1), (2, 2, 0, 1), (7, 2, 3, 3), (2, 3, 2, 2)])


@few
@given(maps, widths, stencils, st.booleans())
@example((2, 41, 43, 3), 16, (3, 2, 1, 1), True)
@example((3, 9, 9, 3), 16, (4, 4, 0, 0), False)
def test_convolution(dtype, shape, outputs, stencil, is_planar):
    def function(ops, x, *layer):
        x = as_planes(x) if is_planar else x
        return ops.convolve(x, Layer(*layer), outputs, Stencil(*stencil))

    tensors = drawn(shape, (outputs, stencil[0] ** 2 * shape[-1]), outputs)
    check(function, partial(convolved, stencil=stencil), tensors, dtype)


@few
@given(maps, widths, stencils, st.just(0))
@example((2, 41, 43, 3), 24, (3, 2, 1, 1), 0)
@example((5, 9, 9, 3), 24, (3, 1, 0, 0), 30)
def test_convolution_with_a_batch_norm(dtype, shape, outputs, stencil, offset):
    running = {own: torch.ones(2, outputs, dtype=own) for own in (dtype, torch.float64)}
    recorded, passed = torch.ones(2, outputs), []

    def function(ops, x, weight, *affine):
        norm = BatchNorm(*recorded, *affine, momentum=0.25, eps=EPS)
        out = ops.convolve_and_norm(x, Layer(weight), outputs, Stencil(*stencil), norm)
        passed.append(out.detach() > 0)
        return out

    def definition(x, weight, *affine):
        y = convolved(x, weight, None, stencil)
        normed = F.batch_norm(y.flatten(0, 2), *running[x.dtype], *affine, True, 0.25, EPS)
        # A rounding near 0 flips ReLU's slope, so the slopes are the kernel's, and the values not.
        sloped = normed.view(y.shape) * passed[0]
        return normed.detach().relu().view(y.shape) + (sloped - sloped.detach())

    x, *rest = drawn(shape, (outputs, stencil[0] ** 2 * shape[-1]), outputs, outputs)
    check(function, definition, [x + offset, *rest], dtype)
    for part in range(2):
        reference.assert_within_tolerance(
            recorded[part], lambda own, i=part: running[own][i], dtype
        )


@few
@given(st.lists(st.tuples(st.integers(1, 100), st.integers(1, 100)), min_size=1, max_size=3))
@example([(401, 33), (17, 390), (64, 64)])
def test_newton_schulz(dtype, shapes):
    def definition(matrix, own):
        if len(matrix) > matrix.shape[1]:
            return definition(matrix.T, own).T
        return orthogonalised(matrix[None].to(own))[0]

    matrices = [*drawn(*shapes), torch.zeros(3, 5)]
    results = each_orthogonalised([each.clone() for each in matrices], dtype == torch.bfloat16)
    for matrix, found in zip(matrices, results, strict=True):
        reference.assert_within_tolerance(found, partial(definition, matrix), dtype)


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
    expected = torch.autograd.grad(mlp(FP32, *tensors, hidden=48).sum(), tensors)
    with threads(torch.get_num_threads() + 2):
        out = mlp(FP32, *tensors, hidden=48)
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
        mlp(FP32, *tensors, hidden=17)
    with pytest.raises(S4Error, match="key_dim must be from 1 to head_dim"):
        attention(FP32, *tensors, heads=1, head_dim=8, key_dim=9)
    norm = BatchNorm(*torch.ones(4, 2), momentum=0.1, eps=EPS)
    lone = torch.ones(1, 2, 2, 1), Layer(torch.ones(2, 4)), 2, Stencil(2, 2), norm
    with pytest.raises(S4Error, match="more than one value of each channel"):
        FP32.convolve_and_norm(*lone)
    x, *parameters = tensors
    call = x, parameters, EPS, [1, 0, 16, 0, 0]
    out, kept = torch.ops.s4ext.branch_forward(*call)
    with pytest.raises(ValueError, match="not what the forward pass of this call keeps"):
        torch.ops.s4ext.branch_backward(*call, kept[:-64], out, True)


def test_a_second_derivative_is_refused():
    x, *parameters = branch_tensors((5, 24), 16, 16)
    out = mlp(FP32, x.requires_grad_(), *parameters, hidden=16)
    (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
