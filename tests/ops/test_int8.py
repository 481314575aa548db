"""Layers in int8, against float64 and against their arithmetic in plain PyTorch."""

import pytest
import torch

from s4ext.errors import S4Error
from s4ext.ops.kernels import Kernels
from s4ext.ops.operands import Layer
from tests import targets
from tests.ops.cases import AttentionCase, LinearCase, MlpCase, ThinCase, WindowCase
from tests.ops.int8_cases import check, in_int8, reference_for
from tests.reference import assert_same_bits


@pytest.fixture(params=targets.INT8)
def target(request):
    with targets.open_target(*request.param) as opened:
        yield opened


def linear(kernels, target, x, weight, smoothing=None):
    layer = Layer(kernels.prepare_int8(weight.to(x.device), smoothing))
    return kernels.linear(x, layer, len(weight), out_fp32=True).cpu()


def on_both(target, x, weight, smoothing=None):
    x = x.to(target.dtype)
    return (
        linear(target.kernels, target, target.put(x), weight, smoothing),
        linear(reference_for(target), target, x.float(), weight, smoothing),
    )


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (7, 67, 81), (200, 54, 33), (13, 1101, 48)]
)
def test_every_code_is_that_of_the_reference(target, rows, inputs, outputs):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, inputs, generator=generator) for size in (rows, outputs))
    x[1::3], x[2::3] = x[1::3].abs(), -x[2::3].abs()
    smoothing = torch.rand(inputs, generator=generator) + 0.1
    out, expected = on_both(target, x, weight, smoothing)
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-6 * expected.abs().max())


def test_the_largest_codes_and_weights_neither_saturate_nor_overflow(target):
    signs = torch.ones(4, 70_000)
    signs[1], signs[2, ::2], signs[3, 0] = -1, -1, -1
    weight = signs[[0, 1]]
    out, _ = on_both(target, signs[:2] * 255, weight)
    torch.testing.assert_close(out, 255 * signs[:2] @ weight.T, rtol=2e-5, atol=0)
    torch.testing.assert_close(*on_both(target, signs, signs), rtol=2e-5, atol=1e-2)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_broken_token_or_weight_comes_out_as_nan(target, value):
    x, weight = torch.ones(7, 600), torch.ones(20, 600)
    x[0, 0] = x[2, 300] = x[4, 599] = weight[3, 5] = value
    out, _ = on_both(target, x, weight)
    is_broken = ~x.isfinite().all(1, keepdim=True) | ~weight.isfinite().all(1)
    assert torch.equal(out.isnan(), is_broken)
    torch.testing.assert_close(out[~is_broken], torch.full_like(out, 600)[~is_broken])


def test_zeros_and_extreme_sizes(target):
    sizes = torch.tensor([0, 1e-40, 1e-25, 1e-4, 1e4, torch.finfo(target.dtype).max / 1e4])
    x, weight = sizes[:, None].expand(-1, 9).to(target.dtype), torch.ones(2, 9)
    weight[1] = 0
    out, _ = on_both(target, x.contiguous(), weight)
    torch.testing.assert_close(out, x.float() @ weight.T, rtol=1e-5, atol=1e-38)


def test_gelu_errs_far_less_than_a_step(target):
    x = target.put(torch.cat([torch.linspace(-6, 6, 1001), torch.tensor([-1e4, 1e4, torch.nan])]))
    one = Layer(target.kernels.prepare_int8(target.put(torch.ones(1, 1))))
    out = target.kernels.linear(x[:, None], one, 1, gelu=True, out_fp32=True)[:, 0]
    exact = torch.nn.functional.gelu(x.double())
    torch.testing.assert_close(out.double(), exact, rtol=1e-6, atol=4e-4, equal_nan=True)
    assert out[-3].abs() < 1e-6


def test_smoothing_tames_an_outlier(target):
    generator = torch.Generator().manual_seed(0)
    x, weight, sizes = *torch.randn(2, 20, 64, generator=generator), torch.ones(64)
    sizes[5] = 256
    exact = x @ weight.T
    rough, smooth = (on_both(target, x * sizes, weight / sizes, s)[0] for s in (None, sizes))
    assert (smooth - exact).norm() < 0.02 * exact.norm() < (rough - exact).norm() / 5


@pytest.mark.parametrize("layout", ["prepared", "misaligned"])
def test_linear_with_all_that_it_fuses(target, layout):
    check(in_int8(LinearCase(target, 210, 54, 75, fused=True, residual_rows=7, layout=layout)))


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "options"),
    [
        (210, 64, [64, 300], {}),
        (7, 600, [90], {"layout": "misaligned"}),
        (13, 54, [1, 47, 256, 257, 530], {"fused": False}),
        (13, 54, [47, 272], {"activation": "silu", "gated": True, "refit": True}),
    ],
)
def test_mlp(target, rows, width, hidden, options):
    check(in_int8(MlpCase(target, rows, width, hidden, **options)))


ATTENTION = {
    "plain": lambda target: AttentionCase(target, 2, 37, 54, [1, 4, 5], 64),
    "odd": lambda target: AttentionCase(target, 3, 20, 33, [2, 5], 7, layout="misaligned"),
    "refit": lambda target: AttentionCase(target, 2, 17, 54, [1, 3], 24, qk_norm=True, refit=True),
    "relative": lambda target: AttentionCase(target, 2, (3, 5), 54, [1, 2], 16, fused=False),
    "thin": lambda target: ThinCase(target, [1, 3], 16, 6),
    "windows": lambda target: WindowCase(target, 2, 5, 3, 1, 24, [1, 2], 12),
}


@pytest.mark.parametrize("kind", ATTENTION)
def test_attention(target, kind):
    case = in_int8(ATTENTION[kind](target))
    check(case)
    for heads, together in zip(case.heads, case.run(), strict=False):
        queries = None if kind == "windows" else 1
        alone = case.run([heads], images=slice(1, 2), queries=queries)[0]
        assert_same_bits(alone, together[1:2, :queries])


@pytest.mark.parametrize("which", [(True, False), (False, True)])
def test_int8_and_float_layers_mix(target, which):
    check(in_int8(MlpCase(target, 13, 54, [47, 72], refit=True), which))
    check(in_int8(ATTENTION["plain"](target), which))


@pytest.mark.parametrize("refit", [False, True])
def test_a_sibling_and_a_row_have_the_bits_of_a_call_of_their_own(target, refit):
    sizes = [63, 300] if refit else [1, 63, 128, 255, 256, 257, 258, 512, 770]
    case = in_int8(MlpCase(target, 200, 54, sizes, refit=refit))
    for hidden, together in zip(case.hidden, case.run(), strict=True):
        assert_same_bits(case.run([hidden], rows=slice(150, 151))[0], together[150:151])


def test_a_broken_channel_stays_out_of_narrower_siblings(target):
    case = in_int8(MlpCase(target, 9, 54, [45, 80]))
    clean = case.run()[0]
    case.w1[45] = torch.nan
    narrow, wide = case.run()
    assert_same_bits(narrow, clean)
    assert wide.isnan().all()


def test_a_broken_image_stays_broken_and_alone(target):
    case = in_int8(AttentionCase(target, 3, 17, 32, [2], 16))
    case.x[1, 4, 7], case.fused = torch.nan, False
    (out,) = case.run()
    assert out[1].isnan().all()
    assert out[::2].isfinite().all()


@pytest.mark.parametrize(
    ("weight", "smoothing", "message"),
    [
        (torch.ones(3), None, "a matrix of floats"),
        (torch.ones(2, 3), torch.ones(2), "3 inputs cannot have shape"),
        (torch.ones(2, 3), torch.tensor([1.0, 0, 1]), "positive and finite"),
        (torch.ones(2, 3), torch.tensor([1, torch.inf, 1]), "positive and finite"),
    ],
)
def test_what_cannot_be_quantised_is_refused(weight, smoothing, message):
    with pytest.raises(S4Error, match=message):
        Kernels().prepare_int8(weight, smoothing)


def test_a_weight_that_does_not_fit_is_refused(target):
    x, kernels = target.put(torch.ones(2, 200)), target.kernels
    small = kernels.prepare_int8(target.put(torch.ones(16, 16)))
    for inputs, outputs in ((200, 16), (16, 17)):
        with pytest.raises(S4Error, match="quantised too small"):
            kernels.linear(x[:, :inputs], Layer(small), outputs)
    with pytest.raises(S4Error, match="not quantised for these kernels"):
        kernels.linear(x, Layer(small.new_ones(30, 200)), 16)
