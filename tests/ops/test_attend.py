import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.cases import AttendCase
from tests.reference import assert_same_bits

LAYOUTS = ["prepared", "plain", "misaligned"]


@pytest.mark.parametrize("layout", ["prepared", "misaligned"])
@pytest.mark.parametrize(
    ("images", "queries", "keys", "heads", "head_dim"),
    [
        (2, 784, 49, 1, 32),
        (1, 196, 196, 4, 27),
        (9, 1, 257, 6, 32),
        (3, 64, 1, 2, 8),
        (1, 5, 577, 1, 128),
    ],
)
def test_attend_meets_the_tolerance(target, layout, images, queries, keys, heads, head_dim):
    AttendCase(target, images, queries, keys, heads, head_dim, layout=layout).check()


def test_an_image_does_not_depend_on_the_others_or_on_the_layout(target):
    cases = [AttendCase(target, 5, 70, 49, 2, 24, layout=layout) for layout in LAYOUTS]
    whole = cases[0].run()
    for case in cases:
        assert_same_bits(case.run(images=slice(3, 4)), whole[3:4])


@settings(max_examples=12)
@given(data=st.data())
def test_random_shapes(target, data):
    queries, keys = data.draw(st.integers(1, 150)), data.draw(st.integers(1, 150))
    heads, head_dim = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 128))
    layout = data.draw(st.sampled_from(LAYOUTS))
    AttendCase(target, 2, queries, keys, heads, head_dim, layout=layout).check()
