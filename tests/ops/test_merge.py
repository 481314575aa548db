"""Merging, and the operators that weigh tokens by their sizes or hand on their keys."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from s4ext.ops.blas import BLAS
from s4ext.ops.matching import Matching
from tests import targets, tome
from tests.ops.cases import AttentionCase, Case, MergeCase, SizedAttendCase, cast, normalised
from tests.reference import assert_same_bits, assert_within_tolerance

LAYOUTS = ["prepared", "plain", "misaligned"]


@pytest.fixture(params=[*targets.ALL, pytest.param(None, id="torch")])
def target(request):
    if request.param is None:
        yield targets.Target("torch", torch.float32, BLAS)
    else:
        with targets.open_target(*request.param) as opened:
            yield opened


@settings(max_examples=8)
@given(data=st.data())
def test_random_merges_follow_the_paper(target, data):
    prefix, patches = data.draw(st.integers(0, 5)), data.draw(st.integers(2, 70))
    count = data.draw(st.sampled_from([1, max(patches // 5, 1), patches // 2]))
    width, head_dim = data.draw(st.integers(1, 40)), data.draw(st.integers(3, 128))
    options = {"sized": data.draw(st.booleans()), "layout": data.draw(st.sampled_from(LAYOUTS))}
    MergeCase(target, 2, prefix + patches, width, head_dim, prefix, count, **options).check()


def test_a_merge_does_not_depend_on_other_images_or_on_the_layout(target):
    cases = [MergeCase(target, 3, 50, 24, 64, 1, 13, layout=layout) for layout in LAYOUTS]
    cases[0].check()
    for case in cases:
        assert_same_bits(case.run(images=slice(2, 3)), cases[0].run()[2:])


@pytest.mark.parametrize("directions", [0, 1, 3])
def test_the_earlier_token_wins_a_tie(target, directions):
    """Keys lie along a few axes, or are zeros, so every cosine is exactly 0 or 1."""
    case = MergeCase(target, 2, 44, 8, 8, 2, 9)
    axes = torch.randint(max(directions, 1), (2, 44), generator=case.generator)
    case.keys = F.one_hot(axes, 8).to(target.dtype) * bool(directions)
    case.check(least_gap=0)


def test_keys_that_are_not_finite_lose_no_token(target):
    case = MergeCase(target, 3, 22, 8, 8, 1, 10)
    case.keys[0], case.keys[1, 3:9, 0] = torch.nan, torch.inf
    out = case.run().cpu()
    assert out.isfinite().all()
    assert torch.equal(out[..., -1].float().sum(1), case.sizes.float().sum(1))


def test_attend_counts_a_key_as_many_as_its_size(target):
    SizedAttendCase(target, 2, 3, 83, 2, 20, layout="misaligned").check()


@pytest.mark.parametrize("normed", [False, True])
def test_a_mean_counts_a_row_as_many_as_its_size(target, normed):
    case = Case(target, "misaligned")
    x, sizes = case.random(3, 37, 21), case.random_sizes(3, 37)
    norm = case.random_norm(21) if normed else None

    def expected(dtype):
        images = zip(normalised(x.to(dtype), norm), sizes.long(), strict=True)
        return torch.stack([rows.repeat_interleave(own, 0).mean(0) for rows, own in images])

    mean = target.kernels.norm(case.input(x), case.norm(norm), token_sizes=case.input(sizes))
    assert_within_tolerance(mean, expected, target.dtype)


@pytest.mark.parametrize(("head_dim", "qk_norm"), [(16, False), (12, True)])
def test_attention_weighs_by_size_and_gives_each_sibling_its_keys(target, head_dim, qk_norm):
    case = AttentionCase(target, 3, 21, 24, [1, 3], head_dim, qk_norm=qk_norm)
    sizes = case.random_sizes(3, 21)

    def expected(heads, dtype):
        x, w_qkv, b_qkv, w_out, b_out = cast(dtype, case.x, *case.sliced(heads))
        qkv = F.linear(normalised(x, case.pre_norm), w_qkv, b_qkv)
        q, k, v = qkv.unflatten(-1, (heads, 3, head_dim)).permute(3, 0, 2, 1, 4)
        q, k = map(normalised, (q, k), case.qk_norm or [None] * 2)
        return x + F.linear(tome.attend(q, k, v, sizes.to(dtype)), w_out, b_out), k.mean(1)

    outs = case.run(token_sizes=case.input(sizes), mean_keys=True)
    for out, (heads, part) in zip(outs, [(1, 0), (3, 0), (1, 1), (3, 1)], strict=True):
        assert_within_tolerance(out, lambda t, h=heads, p=part: expected(h, t)[p], target.dtype)
    first = case.run([3], queries=1, token_sizes=case.input(sizes))[0]
    assert_within_tolerance(first, lambda dtype: expected(3, dtype)[0][:, :1], target.dtype)
    if target.kind != "torch":
        alone = case.run([1], slice(2, 3), token_sizes=case.input(sizes[2:]), mean_keys=True)
        assert_same_bits(alone[0], outs[0][2:])
        assert_same_bits(alone[1], outs[2][2:])
        assert_same_bits(first, outs[1][:, :1])


def test_a_matching_says_where_each_token_goes_and_has_gradients():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 13, 3, dtype=torch.float64, generator=generator, requires_grad=True)
    matching = Matching.of(x, 2, 4)
    members = F.one_hot(matching.places).double().mT
    means, sizes = matching.merged(x, None)
    assert torch.equal(sizes, members.sum(-1))
    torch.testing.assert_close(means, members @ x / sizes[..., None])
    assert torch.autograd.gradcheck(lambda x: matching.merged(x, None)[0], x)


def test_autocast_does_not_round_the_cosines():
    keys = 1 + 0.05 * torch.randn(2, 50, 16, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu"):
        lowered = Matching.of(keys, 1, 12)
    assert torch.equal(lowered.places, Matching.of(keys, 1, 12).places)
