import pytest
import torch
import torch.nn.functional as F

from tests.ops.cases import BiasCase, Case
from tests.reference import assert_same_bits, assert_within_tolerance


@pytest.mark.parametrize("layout", ["prepared", "misaligned"])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (203, 54), (7, 384)])
def test_adding_a_bias_has_the_bits_of_pytorch(target, layout, rows, width):
    BiasCase(target, rows, width, layout=layout).check()


def test_gelu_meets_the_tolerance_whatever_else_is_in_the_call(target):
    case = Case(target, "misaligned")
    x = case.random(40, 5, 54, scale=3.0)
    whole = target.kernels.gelu(case.input(x))
    assert_within_tolerance(whole, lambda dtype: F.gelu(x.to(dtype)), target.dtype)
    assert_same_bits(target.kernels.gelu(target.put(x[21:22, :, 3:].clone())), whole[21:22, :, 3:])


def test_no_rows_give_an_empty_result(target):
    x = target.put(torch.ones(0, 5, 8))
    assert target.kernels.add_bias(x, target.put(torch.ones(8))).shape == x.shape
