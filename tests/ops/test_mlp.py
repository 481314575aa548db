import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from s4ext.ops.operands import ACTIVATIONS, Layer
from tests import reference
from tests.ops.cases import MlpCase
from tests.reference import assert_same_bits

LAYOUTS = ["prepared", "plain", "misaligned"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "width", "hidden"),
    [(1, 54, [189]), (5, 216, [756]), (210, 64, [64, 160]), (13, 33, [1, 2, 47]), (7, 600, [90])],
)
def test_mlp_meets_the_tolerance(target, layout, rows, width, hidden):
    MlpCase(target, rows, width, hidden, layout=layout).check()


def test_norm_biases_and_residual_are_optional(target):
    MlpCase(target, 20, 54, [100, 189], fused=False).check()


@pytest.mark.parametrize("width", [54, 384, 600])
def test_each_sibling_has_the_bits_of_a_call_of_its_own(target, width):
    case = MlpCase(target, 9, width, [1, 7, 8, 63, 64, 65, 67, 100, 129, 131, 132, 189])
    for hidden, together in zip(case.hidden, case.run(), strict=True):
        assert_same_bits(case.run([hidden])[0], together)


@pytest.mark.parametrize("layout", ["prepared", "misaligned"])
@pytest.mark.parametrize(
    ("activation", "gated", "refit"),
    [
        ("gelu", False, True),
        ("gelu", True, False),
        ("gelu_tanh", False, False),
        ("quick_gelu", False, True),
        ("silu", True, True),
    ],
)
def test_other_activations_and_refitted_siblings(target, layout, activation, gated, refit):
    options = {"activation": activation, "gated": gated, "refit": refit, "layout": layout}
    case = MlpCase(target, 13, 54, [1, 16, 47, 72], **options)
    case.check()
    for hidden, together in zip(case.hidden, case.run(), strict=True):
        assert_same_bits(case.run([hidden], rows=slice(7, 8))[0], together[7:8])


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_are_exact_to_the_rounding_of_their_type(target, activation):
    largest = torch.finfo(target.dtype).max
    x = target.put(torch.cat([torch.linspace(-30, 30, 301), torch.tensor([-largest, largest])]))
    one = Layer(target.put(torch.ones(1, 1)))
    (out,) = target.kernels.mlp(x[:, None], one, one, [1], activation=activation)
    rounding = max(0.55 * torch.finfo(target.dtype).eps, 1e-5)
    exact = reference.ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(out[:, 0].double(), exact, rtol=rounding, atol=1e-7)


def test_a_broken_channel_stays_out_of_narrower_siblings(target):
    case = MlpCase(target, 9, 54, [45, 80])
    clean = case.run()[0]
    case.w1[45], case.w2[:, 45] = torch.nan, torch.inf
    narrow, wide = case.run()
    assert_same_bits(narrow, clean)
    assert wide.isnan().all()


def test_a_row_does_not_depend_on_the_others_or_on_the_layout(target):
    cases = [MlpCase(target, 420, 54, [189], layout=layout) for layout in LAYOUTS]
    (whole,) = cases[0].run()
    for case in cases:
        assert_same_bits(case.run(rows=slice(200, 201))[0], whole[200:201])


def test_hidden_gelu_is_exact_to_the_rounding_of_its_type(target):
    x = target.put(torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([-1e4, 1e4])])[:, None])
    one = Layer(target.put(torch.ones(1, 1)))
    (out,) = target.kernels.mlp(x, one, one, [1])
    rounding = max(torch.finfo(target.dtype).eps / 2, 1e-5)
    torch.testing.assert_close(out.double(), F.gelu(x.double()), rtol=rounding, atol=2e-5)


def test_gelu_falls_to_zero(target):
    one = Layer(target.put(torch.ones(1, 1)))
    (out,) = target.kernels.mlp(target.put(torch.tensor([[-10.0], [-1e4]])), one, one, [1])
    assert out.float().abs().max() < 1e-12


@settings(max_examples=10)
@given(data=st.data())
def test_random_shapes(target, data):
    rows, width = data.draw(st.integers(3, 70)), data.draw(st.integers(8, 140))
    hidden = sorted(data.draw(st.sets(st.integers(1, 200), min_size=1, max_size=3)))
    MlpCase(target, rows, width, hidden, layout=data.draw(st.sampled_from(LAYOUTS))).check()
