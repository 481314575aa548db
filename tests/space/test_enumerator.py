"""The C++ enumerator against brute force."""

import math
import sys
from collections import Counter
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from s4ext import ViT, _space
from s4ext.errors import BudgetError, S4Error
from s4ext.space import Budget, SearchSpace, Subnet, count
from tests.space.layouts import Plain, Staged, distribution, fits, plain_space, size, staged_space

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@st.composite
def spaces(draw):
    def some(values, most):
        return draw(st.lists(st.sampled_from(values), min_size=1, max_size=most, unique=True))

    family = draw(st.sampled_from([Plain(), Staged()]))
    choices = {
        "embed_dim": some([2, 6, 8, 10, 14], 2),
        "depth": some([1, 2, 3] if family == Plain() else [1, 2], 2),
        "mlp_ratio": some([0.5, 1, 1.3, 2.1, 3], 3),
    }
    if family == Plain():
        choices["num_heads"] = some([1, 2, 4], 2)
    steps = draw(st.sampled_from([{}, {"embed_dim": 3}, {"mlp_ratio": 0.1}]))
    return SearchSpace(family, steps=steps, per_block=draw(st.booleans()), **choices)


@st.composite
def cases(draw):
    """Limits at or next to the sizes of real subnets, where an off-by-one shows."""
    space = draw(spaces())
    subnets = list(distribution(space))

    def limit(what):
        subnet = draw(st.sampled_from(subnets))
        return size(space.family, subnet, what) + draw(st.integers(-1, 1))

    low, high = sorted([limit("params"), limit("params")])
    limits = {"min_params": low, "params": high, "macs": limit("macs")}
    chosen = {name: value for name, value in limits.items() if draw(st.integers(0, 2))}
    return space, Budget(**chosen, rule=draw(st.sampled_from(["smallest", "center", "largest"])))


def fitting(space, budget):
    return {s: p for s, p in distribution(space).items() if fits(space.family, s, budget)}


@quick
@given(spaces())
def test_counts_and_listing_match_brute_force(space):
    subnets = space.all_subnets()
    assert Counter(subnets) == Counter(distribution(space).keys())
    assert space.num_subnets == len(subnets)
    for what in ("params", "macs"):
        expected = [size(space.family, subnet, what) for subnet in subnets]
        assert count(space.family, subnets, what).tolist() == expected
        assert count(space.family, list(subnets), what).tolist() == expected


@quick
@given(cases())
def test_share_and_fitting_subnets_match_brute_force(case):
    space, budget = case
    expected = fitting(space, budget)
    share = float(sum(expected.values()))
    assert space.share_within(budget) == pytest.approx(share, rel=1e-12, abs=0)
    assert Counter(space.all_subnets(budget)) == Counter(expected.keys())


@quick
@given(cases())
def test_draws_follow_the_exact_conditional_distribution(case):
    space, budget = case
    expected = fitting(space, budget)
    if not expected:
        with pytest.raises(BudgetError, match="no subnet"):
            space.sample(1, budget=budget)
        return
    draws = space.sample(60_000, seed=1, budget=budget)
    rows = np.ascontiguousarray(draws._genes).view(f"V{draws._genes.shape[1]}").ravel()
    _, firsts, counts = np.unique(rows, return_index=True, return_counts=True)
    observed = dict(zip(draws[firsts], counts, strict=True))
    assert observed.keys() == expected.keys()
    if len(expected) > 1:
        total = sum(expected.values())
        due = [float(expected[subnet] / total) * len(draws) for subnet in observed]
        assert stats.chisquare(counts, due).pvalue > 1e-4


@settings(quick, max_examples=30)
@given(cases())
def test_legal_neighbors_match_brute_force(case):
    space, budget = case
    upper = Budget(budget.params, budget.macs)
    expected = {}
    for direction in product((-1, 0, 1), repeat=len(space.dimensions)):
        moves = dict(zip(space.dimensions, direction, strict=True))
        if not any(direction) or any(moves[k] and len(v) == 1 for k, v in space.choices.items()):
            continue
        choices = {
            name: tuple(round(v + moves[name] * space.steps[name], 6) for v in own)
            for name, own in space.choices.items()
        }
        odd = space.family == Staged() and any(width % 2 for width in choices["embed_dim"])
        if odd or any(own[0] <= 0 for own in choices.values()):
            continue
        position = {"smallest": 0, "center": 0.5, "largest": 1}[budget.rule]
        anchor = {name: own[int((len(own) - 1) * position)] for name, own in choices.items()}
        for name in space.dimensions[2:]:
            anchor[name] = [anchor[name]] * space.family.blocks(anchor["depth"])
        moved = SearchSpace(space.family, per_block=space.per_block, **choices)
        if fits(space.family, Subnet(**anchor), upper) and (
            not budget.min_params or any(fits(space.family, s, budget) for s in distribution(moved))
        ):
            expected[direction] = choices
    assert {move: s.choices for move, s in space.neighbors(budget).items()} == expected


def test_a_budget_that_one_subnet_in_a_trillion_meets():
    space = plain_space(depth=[12, 13, 14])
    budget = Budget(params=size(space.family, space.smallest))
    assert space.share_within(budget) == pytest.approx(9.0**-13, rel=1e-12, abs=0)
    assert set(space.sample(100, budget=budget)) == {space.smallest}


def test_draws_stay_exact_where_a_double_underflows():
    depth, heads = 250, range(1, 41)
    space = plain_space(embed_dim=8, depth=depth, num_heads=heads, mlp_ratio=1)
    assert float(Fraction(depth + 1, len(heads) ** depth)) == 0
    one_more_head = Subnet(8, depth, [2] + [1] * (depth - 1), 1)
    budget = Budget(params=size(space.family, one_more_head))
    assert space.share_within(budget) == sys.float_info.min
    assert len(space.all_subnets(budget)) == depth + 1
    counts = Counter(space.sample(5000, budget=budget))
    assert len(counts) == depth + 1
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_share_of_a_space_with_more_subnets_than_64_bits_hold():
    space = plain_space(embed_dim=8, depth=100, num_heads=[1, 2], mlp_ratio=1)
    budget = Budget(params=size(space.family, Subnet(8, 100, [2] * 30 + [1] * 70, 1)))
    assert space.num_subnets == 2**100
    expected = sum(math.comb(100, k) for k in range(31)) / 2**100
    assert space.share_within(budget) == pytest.approx(expected, rel=1e-12, abs=0)


def test_a_budget_that_nothing_meets_names_the_smallest_size():
    space = staged_space()
    smallest = size(space.family, space.smallest)
    budget = Budget(params=smallest - 1)
    assert space.share_within(budget) == 0
    with pytest.raises(BudgetError, match=f"smallest has {smallest:,} parameters"):
        space.sample(1, budget=budget)


def test_draws_depend_only_on_the_seed():
    """The generator is SplitMix64, redone here in integers that no platform can change."""

    def mix(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    space = plain_space(embed_dim=[8, 16, 24, 32], depth=1, num_heads=1, mlp_ratio=1)
    # A subnet takes three numbers, and the first picks its width.
    states = ((mix(7) + (3 * i + 1) * 0x9E3779B97F4A7C15) % 2**64 for i in range(50))
    expected = [8 * (1 + (mix(state) >> 62)) for state in states]
    assert [subnet.embed_dim for subnet in space.sample(50, seed=7)] == expected
    assert space.sample(50, seed=7)[:20] == space.sample(20, seed=7) != space.sample(20, seed=8)


def test_a_table_past_the_limit_is_refused():
    ratios = [1 + math.sqrt(k) for k in range(128)]
    space = staged_space(embed_dim=100_000, depth=8, mlp_ratio=ratios)
    budget = Budget(params=size(space.family, space.center))
    with pytest.raises(BudgetError, match="too many different sizes"):
        space.share_within(budget)


def test_the_neighbours_of_a_wide_space_build_no_table(monkeypatch):
    steps = np.arange(15)
    choices = {"depth": 6 + steps, "num_heads": 2 + steps, "mlp_ratio": 1 + steps / 4}
    space = SearchSpace(ViT(head_dim=32), embed_dim=192 + 32 * steps, **choices)
    budget = Budget(params="22M")
    with monkeypatch.context() as patch:
        patch.setattr(_space, "shape", pytest.fail)
        assert len(space.neighbors(budget)) > 40
    drawn = count(space.family, space.sample(20_000), "params") <= budget.params
    assert space.share_within(budget) == pytest.approx(drawn.mean(), abs=0.012)


def test_sizes_that_would_overflow_are_refused():
    space = staged_space(embed_dim=2**20, depth=256, mlp_ratio=1024)
    with pytest.raises(S4Error, match="too large to count"):
        space.sample(1, budget=Budget(macs=1e18))
    with pytest.raises(S4Error, match="too large to count"):
        count(space.family, space.largest, "macs")
