import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.cases import WindowCase
from tests.reference import assert_same_bits

LAYOUTS = ["prepared", "plain", "misaligned"]


@pytest.mark.parametrize("layout", ["prepared", "misaligned"])
@pytest.mark.parametrize(
    ("images", "side", "size", "shift", "width", "heads", "head_dim"),
    [
        (2, 14, 7, 0, 96, 3, 32),
        (2, 14, 7, 3, 96, 3, 32),
        (3, 8, 7, 3, 54, 3, 18),
        (1, 7, 7, 3, 168, 6, 28),
        (1, 16, 7, 0, 24, 3, 8),
        (5, 4, 4, 0, 144, 2, 72),
        (3, 1, 1, 0, 40, 4, 10),
        (1, 13, 12, 6, 32, 1, 128),
        (1, 28, 14, 7, 16, 1, 32),
    ],
)
def test_windows_meet_the_tolerance(
    target, layout, images, side, size, shift, width, heads, head_dim
):
    WindowCase(target, images, side, size, shift, width, [heads], head_dim, layout=layout).check()


def test_an_image_does_not_depend_on_the_others_or_on_the_siblings(target):
    case = WindowCase(target, 7, 9, 7, 3, 54, [2, 3], 18)
    case.x[[3, 5]] = torch.nan
    assert_same_bits(case.run([2], images=slice(4, 5))[0], case.run()[0][4:5])


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_the_layout_does_not_change_a_bit(target, layout):
    prepared, other = (
        WindowCase(target, 2, 9, 4, 2, 54, [2, 3], 18, layout=each).run()
        for each in ("prepared", layout)
    )
    assert_same_bits(torch.stack(other), torch.stack(prepared))


def test_the_mask_is_a_finite_term_that_a_bias_can_outweigh(target):
    case = WindowCase(target, 2, 8, 4, 2, 32, [2], 16, fused=False)
    case.bias[:, :, -1] += 128
    case.check()


def test_an_infinite_bias_may_rule_out_the_first_keys(target):
    case = WindowCase(target, 1, 5, 5, 0, 16, [1], 16)
    case.bias[:, :, :16] = -torch.inf
    case.check()


@settings(max_examples=12)
@given(data=st.data())
def test_random_shapes(target, data):
    size = data.draw(st.integers(1, 9))
    side, shift = data.draw(st.integers(size, 15)), data.draw(st.integers(0, size - 1))
    width, head_dim = data.draw(st.integers(8, 40)), data.draw(st.integers(4, 40))
    options = {"layout": data.draw(st.sampled_from(LAYOUTS)), "fused": data.draw(st.booleans())}
    WindowCase(target, 2, side, size, shift, width, [2], head_dim, **options).check()
