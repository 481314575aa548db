"""Runs on a card, and in the interpreter through test_interpreter.py."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from s4ext.ops import triton_variants
from s4ext.ops.operands import Layer
from s4ext.ops.triton_variants import LARGE_MMA, LARGE_WGMMA, SMALL, Card
from tests.ops.cases import AttentionCase, Case, LinearCase, MlpCase, WindowCase, cast
from tests.reference import assert_same_bits, assert_within_tolerance

LAYOUTS = ["prepared", "plain", "misaligned"]


class SumsCase(Case):
    def __init__(self, target, rows, sizes, width, *, bias=True, residual=True, **case):
        super().__init__(target, **case)
        self.inner, self.sizes = self.random(rows, sizes[-1], shift=0.5), sizes
        self.weight, self.bias = self.random_layer(width, sizes[-1])
        self.bias = self.bias if bias else None
        self.residual = self.random(rows, width) if residual else None

    def check(self):
        residual = None if self.residual is None else self.input(self.residual)
        outs = self.target.kernels.partial_sums(
            self.input(self.inner),
            self.layer(self.weight, self.bias),
            self.sizes,
            len(self.weight),
            residual,
        )
        for size, out in zip(self.sizes, outs, strict=True):

            def expected(dtype, size=size):
                x, weight, bias, added = cast(
                    dtype, self.inner, self.weight, self.bias, self.residual
                )
                y = F.linear(x[:, :size], weight[:, :size], bias)
                return y if added is None else y + added

            assert_within_tolerance(out, expected, self.target.dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (5, 54, 216), (9, 756, 54), (131, 216, 72)]
)
def test_product_meets_the_tolerance(target, layout, rows, inputs, outputs):
    LinearCase(target, rows, inputs, outputs, layout=layout).check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("residual_rows", [None, 1, 17, 68])
def test_norm_bias_gelu_and_residual_are_fused(target, layout, residual_rows):
    LinearCase(target, 68, 56, 24, fused=True, residual_rows=residual_rows, layout=layout).check()


@pytest.mark.parametrize(
    ("card", "tile"),
    [(Card(True, 1), LARGE_WGMMA), (Card(False, 1), LARGE_MMA), (Card(True, 132), SMALL)],
    ids=["large-wgmma", "large-mma", "small"],
)
def test_each_tile_is_right_at_its_edges(target, monkeypatch, card, tile):
    monkeypatch.setattr(triton_variants, "card_of", lambda device: card)
    LinearCase(target, 135, 136, 136, fused=True, residual_rows=45, layout="plain").check()
    SumsCase(target, 135, [8, 72, 200], 200, layout="plain").check()
    assert [variant.tile for variant in target.kernels.variants[1:]] == [tile, tile]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "sizes", [[1], [64], [64, 64, 128], [54, 108], [8, 16, 24, 32], [*range(8, 80, 8)], [7, 8, 71]]
)
def test_siblings_are_written_as_the_sums_pass_them(target, layout, sizes):
    SumsCase(target, 19, sizes, 40, layout=layout).check()


@pytest.mark.parametrize(("bias", "residual"), [(False, False), (False, True), (True, False)])
def test_siblings_need_no_bias_or_residual(target, bias, residual):
    SumsCase(target, 19, [24, 48], 40, bias=bias, residual=residual).check()


@pytest.mark.parametrize("layout", ["prepared", "misaligned"])
def test_refitted_siblings_a_gate_and_normed_heads(target, layout):
    case = {"refit": True, "layout": layout}
    MlpCase(target, 9, 24, [8, 21], activation="silu", gated=True, **case).check()
    AttentionCase(target, 2, 5, 24, [1, 2], 8, qk_norm=True, **case).check()


def _large_mean(case):
    case.x = case.random(*case.x.shape, shift=100.0)


def _outlier_channels(case):
    case.x[:, 0], case.x[:, 200] = 3000, -900


def _outlier_that_the_norm_cancels(case):
    case.x[:, 5] = 2000
    gamma, beta = case.pre_norm
    case.bias, beta[:] = None, 0
    beta[5] = -gamma[5] * (len(gamma) - 1) ** 0.5


def _constant_rows(case):
    case.x[:] = torch.arange(len(case.x))[:, None] * 50 - 100


def _tiny_rows(case):
    case.x *= 1e-3


def _zero_and_tiny_norm_weights(case):
    case.pre_norm[0][::3], case.pre_norm[0][1::3] = 0, 1e-6


def _no_bias(case):
    case.bias = None


@pytest.mark.parametrize(
    "change",
    [
        _large_mean,
        _outlier_channels,
        _outlier_that_the_norm_cancels,
        _constant_rows,
        _tiny_rows,
        _zero_and_tiny_norm_weights,
        _no_bias,
    ],
)
def test_the_folded_norm_meets_the_tolerance_on_hard_rows(target, change):
    case = LinearCase(target, 16, 328, 16, fused=True)
    case.gelu = False
    change(case)
    case.check()


def test_a_row_of_nan_stays_nan_and_spoils_no_other(target):
    case = LinearCase(target, 9, 24, 16, fused=True)
    clean = case.run()
    case.x[8, 3] = torch.nan
    out = case.run()
    assert out[8].isnan().all()
    assert_same_bits(out[:8], clean[:8])


def test_fp32_output_keeps_the_sums(target):
    case = LinearCase(target, 7, 216, 10)
    out = case.run(out_fp32=True)
    assert out.dtype == torch.float32
    torch.testing.assert_close(out.cpu().double(), case.expected(torch.float64), rtol=0, atol=2e-5)


def test_gelu_is_the_exact_form(target):
    x = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([-1e4, -50, 50, 1e4])])[:, None]
    x, one = target.put(x), Layer(target.put(torch.ones(1, 1)))
    out = target.kernels.linear(x, one, 1, gelu=True, out_fp32=True)
    # The tanh form is off by 5e-4.
    torch.testing.assert_close(out.double(), F.gelu(x.double()), rtol=2e-7, atol=3e-7)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 0], lambda x: x[:, 1:], lambda x: x.mT, lambda x: x[:1, 0].expand(5, -1)],
    ids=["class token", "patches", "transposed", "expanded"],
)
def test_inputs_may_be_any_view(target, view):
    case = LinearCase(target, 3 * 16, 16, 8, fused=True)
    x = view(target.put(case.x).view(3, 16, 16))
    layer, norm = case.layer(case.weight, case.bias), case.norm(case.pre_norm)
    out = target.kernels.linear(x, layer, 8, norm=norm, gelu=True)
    case.x = x.cpu()
    assert_within_tolerance(out, case.expected, target.dtype)


def test_rows_may_lie_past_what_32_bits_count(target):
    if target.dtype == torch.float32:
        pytest.skip("would ask for 8 GiB")
    case = LinearCase(target, 260, 8, 8, fused=True, residual_rows=260)
    # Only the pages that are touched take up memory.
    wide = torch.empty(260, 2**23, dtype=target.dtype, device=target.device)
    x, residual = wide[:, :8].copy_(case.x), wide[:, 8:16].copy_(case.residual)
    layer, norm = case.layer(case.weight, case.bias), case.norm(case.pre_norm)
    out = target.kernels.linear(x, layer, 8, norm=norm, gelu=True, residual=residual)
    assert_within_tolerance(out, case.expected, target.dtype)
    (out,) = target.kernels.partial_sums(x, layer, [8], 8, residual)
    case.pre_norm, case.gelu = None, False
    assert_within_tolerance(out, case.expected, target.dtype)


def test_no_rows_give_no_rows(target):
    assert LinearCase(target, 0, 8, 5, fused=True).run().shape == (0, 5)
    x, layer = target.put(torch.ones(0, 8)), Layer(target.put(torch.ones(5, 8)))
    assert target.kernels.partial_sums(x, layer, [8], 5, None)[0].shape == (0, 5)


def test_whole_branches_meet_the_tolerance(target):
    MlpCase(target, 21, 54, [108, 135, 162]).check()
    AttentionCase(target, 2, 10, 40, [1, 2], 16).check()
    AttentionCase(target, 2, (2, 3), 40, [2], 8).check()
    WindowCase(target, 1, 4, 2, 1, 24, [1, 2], 8).check()


@settings(max_examples=6)
@given(data=st.data())
def test_random_shapes(target, data):
    step = data.draw(st.sampled_from([1, 2, 8]))
    sizes = st.integers(8 // step, 150 // step).map(lambda size: size * step)
    rows, layout = data.draw(st.integers(4, 70)), data.draw(st.sampled_from(LAYOUTS))
    inputs, outputs, fused = data.draw(st.tuples(sizes, sizes, st.booleans()))
    LinearCase(target, rows, inputs, outputs, fused=fused, layout=layout).check()
    siblings = sorted(data.draw(st.lists(sizes, min_size=1, max_size=6)))
    SumsCase(target, rows, siblings, outputs, layout=layout).check()
