import pytest
import torch

from tests.ops.cases import Case, normalised
from tests.reference import assert_same_bits, assert_within_tolerance


@pytest.mark.parametrize("layout", ["prepared", "misaligned"])
@pytest.mark.parametrize(
    ("groups", "rows", "width"),
    [(1, 1, 1), (203, 1, 54), (9, 1, 1100), (3, 4, 216), (2, 576, 54), (5, 196, 64)],
)
def test_norm_and_mean_meet_the_tolerance(target, layout, groups, rows, width):
    case = Case(target, layout)
    x, norm = case.random(groups, rows + 1, width, shift=1.0), case.random_norm(width)
    out = target.kernels.norm(case.input(x)[:, 1:], case.norm(norm))
    assert_within_tolerance(
        out, lambda dtype: normalised(x[:, 1:].to(dtype), norm).mean(1), target.dtype
    )


@pytest.mark.parametrize(("groups", "rows", "width"), [(9, 1, 54), (3, 49, 216), (2, 7, 2100)])
def test_with_no_norm_it_is_the_plain_mean(target, groups, rows, width):
    case = Case(target, "misaligned")
    x = case.random(groups, rows + 1, width, shift=1.0)
    out = target.kernels.norm(case.input(x)[:, 1:], None)
    assert_within_tolerance(out, lambda dtype: x[:, 1:].to(dtype).mean(1), target.dtype)
    assert_same_bits(target.kernels.norm(target.put(x[1:2, 1:]), None), out[1:2])


def test_a_large_mean_does_not_swamp_the_variance(target):
    case = Case(target)
    x, norm = case.random(8, 1, 216, shift=100.0), case.random_norm(216)
    out = target.kernels.norm(case.input(x), case.norm(norm))
    assert_within_tolerance(out, lambda dtype: normalised(x[:, 0].to(dtype), norm), target.dtype)


@pytest.mark.parametrize("width", [54, 448])
def test_a_row_of_equal_values_gives_the_bias(target, width):
    case = Case(target)
    x = torch.linspace(1, 13000, 500)[:, None, None].repeat(1, 1, width).to(target.dtype)
    norm = case.random_norm(width)
    out = target.kernels.norm(case.input(x), case.norm(norm))
    assert torch.equal(out.cpu(), norm[1].expand(500, -1))


@pytest.mark.parametrize("rows", [1, 16])
def test_a_group_does_not_depend_on_the_others(target, rows):
    case = Case(target)
    x, norm = case.input(case.random(40, rows, 54)), case.norm(case.random_norm(54))
    assert_same_bits(target.kernels.norm(x[21:22], norm), target.kernels.norm(x, norm)[21:22])
