"""S3, backtracking and the fixed space beside S4, and moves that a caller rules out."""

import json
from statistics import fmean

import numpy as np
import pytest

from s4ext.errors import BudgetError, S4Error
from s4ext.search import evolve, explore
from s4ext.space import Budget
from tests.search.scorers import Recorder, linear
from tests.search.test_explore import LOOSE, exactly_the_center, only_depth, run
from tests.space.layouts import fits, plain_space, size, staged_space


def rewarding_size(space):
    return lambda subnets: [size(space.family, subnet) / 1e5 for subnet in subnets]


@pytest.mark.parametrize("space", [plain_space(), staged_space()], ids=["plain", "staged"])
def test_when_size_always_pays_s3_leaves_backtracking_returns_and_s4_stays(space):
    budget = Budget(params=size(space.family, space.center) * 1.4)
    score = rewarding_size(space)
    s3, back, s4 = (
        run(space, budget, score, method=method, samples=60)
        for method in ("s3", "s3-backtrack", "s4")
    )
    path = [space.shifted([k] * len(space.dimensions)) for k in range(4)]
    assert [fits(space.family, s.smallest, budget) for s in path] == [True, True, False, False]

    assert [it.space for it in s3.iterations] == path[:3]
    assert [it.share_within > 0 for it in s3.iterations] == [True, True, False]
    assert (s3.space, s3.fits, s3.backtracks) == (path[3], False, 0)
    with pytest.raises(BudgetError, match="no subnet"):
        evolve(s3.space, budget, score)

    assert back.iterations == s3.iterations
    assert (back.reached, back.space, back.fits, back.backtracks) == (path[3], path[1], True, 2)

    visited = [*(it.space for it in s4.iterations), s4.space]
    assert s4.fits and all(fits(space.family, s.center, budget) for s in visited)
    for result in (s3, back):
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()


def test_a_stop_outside_the_budget_is_no_step_to_take_back():
    def up_to_six(subnets):
        return [min(subnet.depth, 6) / 100 for subnet in subnets]

    space = only_depth([3, 4, 5])
    result = run(space, exactly_the_center(space), up_to_six, method="s3-backtrack", iterations=9)
    assert (result.stop_reason, result.reached) == ("below_threshold", only_depth([6, 7, 8]))
    assert (result.space, result.backtracks) == (only_depth([4, 5, 6]), 2)


def test_s3_moves_each_dimension_that_passes_the_threshold():
    score = linear(embed_dim=0.002 / 16, depth=-0.0006, num_heads=0.0004)
    result = run(plain_space(), LOOSE, score, method="s3-backtrack", iterations=1)
    first = result.iterations[0]
    assert list(first.gradient.values()) == pytest.approx([0.002, -0.0006, 0.0004, 0], abs=1e-12)
    assert (first.direction, first.confidence, result.backtracks) == ((1, -1, 0, 0), 1, 0)
    strict = run(plain_space(), LOOSE, score, method="s3", threshold=0.001)
    assert strict.iterations[0].direction == (1, 0, 0, 0)


def test_a_dimension_at_its_floor_does_not_hold_the_others_back():
    score = linear(embed_dim=0.001, depth=-0.1)
    first = run(plain_space(depth=[1, 2]), LOOSE, score, method="s3").iterations[0]
    assert (first.preferred, first.direction) == ((1, -1, 0, 0), (1, 0, 0, 0))
    assert run(only_depth([1, 2]), LOOSE, score, method="s3").stop_reason == "no_legal_neighbor"


@pytest.mark.parametrize(("samples", "top"), [(60, 10), (600, 50)])
def test_the_slope_is_a_line_through_the_mean_and_the_best(samples, top):
    """Width spreads the scores without moving their mean much, so only the top term sees it."""
    space = plain_space(embed_dim=[16, 32, 64], depth=12)

    def spread(subnet):
        return subnet.embed_dim * (fmean(subnet.num_heads) - 3) / 100

    score = Recorder(lambda subnets: list(map(spread, subnets)))
    first = run(space, LOOSE, score, method="s3", samples=samples, iterations=1).iterations[0]
    (scored,) = score.calls
    assert len(set(scored)) == len(scored)
    groups = np.sort(np.reshape(list(map(spread, scored[: 3 * samples])), (3, samples)))
    et = (groups.mean(axis=1) + groups[:, -top:].mean(axis=1)) / 2
    assert first.gradient["embed_dim"] == pytest.approx(np.polyfit([1, 2, 4], et, 1)[0])


def test_s3_scores_within_the_budget_and_leaves_out_a_choice_that_cannot_fit():
    space = plain_space(embed_dim=[32, 48, 256])
    budget, score = exactly_the_center(space), Recorder(linear(embed_dim=0.001))
    first = run(space, budget, score, method="s3", iterations=1, samples=30).iterations[0]
    assert all(fits(space.family, subnet, budget) for subnet in score.calls[0])
    assert first.gradient["embed_dim"] == pytest.approx(0.016)


def test_the_standard_error_of_s3_is_its_spread_over_seeds():
    space = plain_space(depth=[3, 4], num_heads=2, mlp_ratio=[1, 2, 3])
    options = {"method": "s3", "iterations": 1, "samples": 30}
    firsts = [
        run(space, LOOSE, rewarding_size(space), seed=seed, **options).iterations[0]
        for seed in range(20)
    ]
    spread = np.std([first.gradient["embed_dim"] for first in firsts], ddof=1)
    assert fmean(f.standard_error["embed_dim"] for f in firsts) == pytest.approx(spread, rel=0.4)


def test_fixed_trains_nothing():
    result = explore(plain_space(), LOOSE, pytest.fail, method="fixed")
    assert (result.space, result.iterations, result.stop_reason) == (plain_space(), (), "fixed")


def deeper_than_six(space):
    return "too deep" if space.largest.depth > 6 else None


@pytest.mark.parametrize("method", ["s4", "s3"])
def test_moves_that_are_ruled_out_are_recorded_and_not_taken(method):
    space = plain_space(num_heads=2, mlp_ratio=2)
    score = linear(embed_dim=0.01 / 16, depth=0.01)
    result = run(space, LOOSE, score, method=method, iterations=2, rule_out=deeper_than_six)
    first, second = result.iterations
    assert (first.direction, first.ruled_out) == ((1, 1, 0, 0), {})
    assert (second.preferred, second.direction) == ((1, 1, 0, 0), (1, 0, 0, 0))
    assert second.ruled_out == {(width, 1, 0, 0): "too deep" for width in (-1, 0, 1)}
    assert second.to_dict()["ruled_out"][0]["direction"]["depth"] == 1
    assert second.reason.endswith("; embed_dim up and depth up is ruled out: too deep.")


@pytest.mark.parametrize("method", ["s4", "s3"])
def test_the_limits_of_a_space_are_recorded_too(method):
    space = plain_space(embed_dim=32, num_heads=2, mlp_ratio=2, limits={"depth": 5})
    (first,) = run(space, LOOSE, linear(depth=0.01), method=method).iterations
    assert (first.preferred, first.direction, first.blocked) == ((0, 1, 0, 0), None, ())
    assert first.ruled_out == {(0, 1, 0, 0): "depth 6 is past the space's limit of 5"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": -1}, "threshold .* not -1"),
        ({"threshold": float("nan")}, "threshold .* not nan"),
        ({"rule_out": "deep"}, "rule_out must be a function"),
        ({"rule_out": deeper_than_six}, "start space is ruled out: too deep"),
    ],
)
def test_wrong_arguments_are_refused_before_any_training(options, message):
    with pytest.raises(S4Error, match=message):
        explore(only_depth([6, 7]), LOOSE, pytest.fail, method="s3", **options)
