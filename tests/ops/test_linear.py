import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from s4ext.ops.operands import Layer
from tests.ops.cases import LinearCase
from tests.reference import assert_same_bits

LAYOUTS = ["prepared", "plain", "misaligned"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 1, 1), (5, 54, 216), (37, 216, 756), (9, 756, 54), (401, 49, 80), (130, 64, 129)],
)
def test_product_meets_the_tolerance(target, layout, rows, inputs, outputs):
    LinearCase(target, rows, inputs, outputs, layout=layout).check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("residual_rows", [None, 1, 17, 238])
def test_norm_bias_gelu_and_residual_are_fused(target, layout, residual_rows):
    LinearCase(target, 238, 54, 75, fused=True, residual_rows=residual_rows, layout=layout).check()


def test_fp32_output_keeps_the_accumulator(target):
    case = LinearCase(target, 7, 216, 10)
    out = case.run(out_fp32=True)
    assert out.dtype == torch.float32
    torch.testing.assert_close(out.cpu().double(), case.expected(torch.float64), rtol=0, atol=2e-5)


def test_gelu_is_the_exact_form(target):
    x = torch.cat([torch.linspace(-9, 9, 2001), torch.tensor([-1e4, -50, 50, 1e4])])[:, None]
    x = target.put(x)
    one = Layer(target.put(torch.ones(1, 1)))
    out = target.kernels.linear(x, one, 1, gelu=True, out_fp32=True)
    # The tanh form is off by 5e-4.
    torch.testing.assert_close(out.double(), F.gelu(x.double()), rtol=1e-5, atol=2e-5)


def test_a_row_does_not_depend_on_the_others_or_on_the_layout(target):
    cases = [LinearCase(target, 300, 54, 70, fused=True, layout=layout) for layout in LAYOUTS]
    whole = cases[0].run()
    for case in cases:
        assert_same_bits(case.run(rows=slice(131, 134)), whole[131:134])


def test_no_rows_give_no_rows(target):
    assert LinearCase(target, 0, 8, 5).run().shape == (0, 5)


@settings(max_examples=12)
@given(data=st.data())
def test_random_shapes(target, data):
    shape = data.draw(st.tuples(st.integers(1, 70), st.integers(8, 150), st.integers(1, 150)))
    layout, fused = data.draw(st.sampled_from(LAYOUTS)), data.draw(st.booleans())
    LinearCase(target, *shape, fused=fused and shape[0] * shape[2] > 30, layout=layout).check()
