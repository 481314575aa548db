import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.cases import AttendCase, AttentionCase, WindowCase
from tests.reference import assert_same_bits

LAYOUTS = ["prepared", "plain", "misaligned"]


@pytest.mark.parametrize(
    ("images", "tokens", "width", "heads", "head_dim"),
    [
        (1, 1, 54, [1], 16),
        (1, 5, 216, [3, 4], 64),
        (30, 17, 48, [2, 3, 4], 16),
        (2, 65, 54, [2], 128),
        (1, 197, 64, [1], 64),
        (1, 577, 54, [1], 32),
        (3, 50, 33, [1, 2, 5], 7),
        (2, 16, 40, [3], 1),
        (2, 64, 40, [2], 100),
    ],
)
def test_attention_meets_the_tolerance(target, images, tokens, width, heads, head_dim):
    AttentionCase(target, images, tokens, width, heads, head_dim).check()


@pytest.mark.parametrize(
    ("grid", "head_dim"),
    [
        ((1, 1), 16),
        ((2, 2), 64),
        ((3, 5), 7),
        ((7, 7), 128),
        ((14, 14), 64),
        ((24, 24), 16),
        ((2, 40), 32),
        ((70, 1), 16),
    ],
)
def test_relative_positions_meet_the_tolerance(target, grid, head_dim):
    images = 1 if grid[0] > 10 else 3
    AttentionCase(target, images, grid, 54, [1, 2], head_dim, fused=False).check()


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("tokens", [21, (4, 5)])
def test_the_layout_does_not_change_a_bit(target, layout, tokens):
    prepared, other = (
        AttentionCase(target, 3, tokens, 54, [2, 3], 24, layout=each).run()
        for each in ("prepared", layout)
    )
    assert_same_bits(torch.stack(other), torch.stack(prepared))


@pytest.mark.parametrize("tokens", [70, (6, 6)])
def test_sharp_attention_does_not_overflow(target, tokens):
    case = AttentionCase(target, 2, tokens, 32, [2], 16, fused=False)
    case.x *= 16
    case.check()


@pytest.mark.parametrize("head_dim", [7, 64])
@pytest.mark.parametrize("tokens", [17, (4, 4)])
def test_each_sibling_has_the_bits_of_a_call_of_its_own(target, tokens, head_dim):
    case = AttentionCase(target, 2, tokens, 54, [1, 2, 3, 5], head_dim)
    for heads, together in zip(case.heads, case.run(), strict=True):
        assert_same_bits(case.run([heads])[0], together)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("tokens", [65, (8, 8)])
def test_leading_queries_have_the_bits_of_the_full_result(target, tokens, queries):
    case = AttentionCase(target, 7, tokens, 54, [1, 2], 24, layout="plain")
    assert_same_bits(
        torch.stack(case.run(queries=queries)), torch.stack(case.run())[:, :, :queries]
    )


@pytest.mark.parametrize("tokens", [17, (4, 4)])
def test_an_image_does_not_depend_on_the_others(target, tokens):
    case = AttentionCase(target, 50, tokens, 32, [2], 16)
    case.x[[30, 32]] = torch.nan
    (whole,) = case.run()
    assert_same_bits(case.run(images=slice(31, 32))[0], whole[31:32])
    assert whole[30].isnan().all()


@pytest.mark.parametrize(("tokens", "head_dim"), [(17, 7), (17, 64), ((3, 3), 20)])
@pytest.mark.parametrize(("qk_norm", "refit"), [(True, False), (False, True)])
def test_normed_heads_and_refitted_siblings(target, tokens, head_dim, qk_norm, refit):
    options = {
        "qk_norm": qk_norm,
        "refit": refit,
        "layout": "misaligned" if head_dim == 7 else "prepared",
    }
    case = AttentionCase(target, 2, tokens, 54, [1, 3], head_dim, **options)
    case.check()
    for heads, together in zip(case.heads, case.run(), strict=True):
        assert_same_bits(case.run([heads], images=slice(1, 2), queries=1)[0], together[1:, :1])


def test_refitted_siblings_in_windows(target):
    WindowCase(target, 2, 5, 3, 1, 24, [1, 2], 12, refit=True).check()


def test_all_images_may_share_one_query(target):
    """As in attention pooling."""
    case = AttendCase(target, 3, 1, 17, 2, 16)
    case.q = case.q[:1].repeat(3, 1, 1)
    q, k, v = target.put(case.q[:1]).expand(3, -1, -1), case.input(case.k), case.input(case.v)
    assert_same_bits(target.kernels.attend(q, k, v, 16), case.run())


@settings(max_examples=10)
@given(data=st.data())
def test_random_shapes(target, data):
    tokens = data.draw(st.integers(2, 80) | st.tuples(st.integers(1, 4), st.integers(1, 20)))
    images, width = data.draw(st.integers(1, 3)), data.draw(st.integers(16, 70))
    heads = sorted(data.draw(st.sets(st.integers(1, 3), min_size=1)))
    head_dim, layout = data.draw(st.integers(1, 128)), data.draw(st.sampled_from(LAYOUTS))
    AttentionCase(target, images, tokens, width, heads, head_dim, layout=layout).check()
