import pytest
import torch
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


@pytest.mark.parametrize("queries", [slice(7, 8), slice(20, 63)])
def test_a_query_does_not_depend_on_the_others(target, queries):
    case = AttendCase(target, 2, 70, 49, 2, 28)
    assert_same_bits(case.run(queries=queries), case.run()[:, queries])


def test_sharp_attention_does_not_overflow(target):
    case = AttendCase(target, 2, 20, 49, 2, 16)
    case.q *= 128
    case.check()


def test_one_query_may_serve_every_image_and_keys_may_share_rows_with_values(target):
    case = AttendCase(target, 3, 1, 50, 2, 20)
    case.q = case.q[:1].repeat(3, 1, 1)
    k, v = target.put(torch.cat([case.k, case.v], -1)).chunk(2, -1)
    q = target.put(case.q[:1]).expand(3, -1, -1)
    assert_same_bits(target.kernels.attend(q, k, v, 20), case.run())


@settings(max_examples=12)
@given(data=st.data())
def test_random_shapes(target, data):
    queries, keys = data.draw(st.integers(1, 150)), data.draw(st.integers(1, 150))
    heads, head_dim = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 128))
    layout = data.draw(st.sampled_from(LAYOUTS))
    AttendCase(target, 2, queries, keys, heads, head_dim, layout=layout).check()
