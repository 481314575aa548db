import json
import pickle

import numpy as np
import pytest
from scipy.stats import norm

from s4ext.errors import S4Error
from s4ext.search import explore
from s4ext.space import Budget
from tests.search.scorers import SharedWeights, Thresholds, linear
from tests.space.layouts import plain_space, size, staged_space

LOOSE = Budget(params="1G")


def run(space, budget, score, **options):
    return explore(space, budget, lambda _: score, **{"samples": 10, "survey": 0, **options})


def test_follows_the_gradient_for_all_iterations():
    space, fitted, reported = plain_space(depth=[5, 6, 7]), [], []

    def fit(current):
        fitted.append(current)
        return linear(embed_dim=1 / 16, depth=-0.9, num_heads=0.1)

    result = explore(space, LOOSE, fit, on_iteration=reported.append)
    assert [it.direction for it in result.iterations] == [(1, -1, 0, 0)] * 3
    assert fitted == [it.space for it in result.iterations]
    assert fitted == [space.shifted((k, -k, 0, 0)) for k in range(3)]
    assert (result.space, result.stop_reason) == (space.shifted((3, -3, 0, 0)), "iterations")
    assert reported == list(result.iterations)
    assert reported[0].cosine == pytest.approx(1.9 / np.sqrt(2 * 1.82))
    assert reported[0].confidence == 1 and not reported[0].blocked


def test_a_binding_budget_trades_one_dimension_for_another():
    space = plain_space(num_heads=3, mlp_ratio=2)
    budget = exactly_the_center(space.shifted((1, -1, 0, 0)))
    first = run(space, budget, linear(embed_dim=0.1, depth=0.01)).iterations[0]
    assert (first.preferred, first.direction) == ((1, 0, 0, 0), (1, -1, 0, 0))
    assert first.blocked == ((0, 1, 0, 0), (1, 0, 0, 0), (1, 1, 0, 0))
    assert first.to_dict()["reason"] == (
        "Moved embed_dim up and depth down, because the score gains most from raising embed_dim; "
        "the budget does not allow embed_dim up."
    )


@pytest.mark.parametrize("space", [plain_space(), staged_space()])
def test_stays_legal_when_size_always_pays(space):
    limit = size(space.family, space.center) * 2
    result = run(space, Budget(limit), lambda s: [size(space.family, x) for x in s], iterations=10)
    centers = [
        size(space.family, s.center) for s in (*(i.space for i in result.iterations), result.space)
    ]
    assert centers[0] < max(centers) <= limit


def test_a_tie_goes_to_the_smaller_space():
    space = plain_space(num_heads=3, mlp_ratio=2)
    wider, deeper = (
        size(space.family, space.shifted({k: 1}).center) for k in ("embed_dim", "depth")
    )
    assert deeper < wider
    first = run(space, Budget(params=wider), linear(embed_dim=0.1 / 16, depth=0.1)).iterations[0]
    assert (first.preferred, first.direction) == ((1, 1, 0, 0), (0, 1, 0, 0))


def only_depth(choices):
    return plain_space(embed_dim=32, depth=choices, num_heads=2, mlp_ratio=2)


def exactly_the_center(space):
    return Budget(params=size(space.family, space.center))


def test_stops_on_a_flat_score():
    space = plain_space(embed_dim=[30, 37, 58], mlp_ratio=[1.1, 1.7, 3])
    result = run(space, LOOSE, lambda subnets: [0.1] * len(subnets))
    assert (result.stop_reason, result.space) == ("zero_gradient", space)
    assert [it.direction for it in result.iterations] == [None]


def test_stops_when_every_legal_move_loses():
    space = only_depth([3, 4, 5])
    result = run(space, exactly_the_center(space), linear(depth=1))
    assert (result.stop_reason, result.iterations[0].cosine) == ("no_ascent", -1)
    assert result.iterations[0].reason.startswith("Stopped, because no allowed move")


def test_stops_when_the_best_legal_move_gains_nothing():
    space = plain_space(embed_dim=32, depth=[3, 4, 5], num_heads=[2, 3, 4], mlp_ratio=2)
    result = run(space, exactly_the_center(space), linear(depth=1))
    assert (result.stop_reason, result.iterations[0].cosine) == ("no_ascent", 0)


def test_stops_when_no_neighbor_is_legal():
    space = only_depth([1, 2, 3])
    result = run(space, exactly_the_center(space), linear(depth=-1))
    assert (result.stop_reason, result.iterations[0].blocked) == (
        "no_legal_neighbor",
        ((0, 1, 0, 0),),
    )


def test_stops_rather_than_step_back_over_the_optimum():
    def peak(subnets):
        return [-((subnet.depth - 5.7) ** 2) for subnet in subnets]

    result = run(only_depth([3, 4, 5]), LOOSE, peak, iterations=9)
    assert (result.stop_reason, result.space) == ("revisit", only_depth([5, 6, 7]))
    assert [it.direction for it in result.iterations] == [(0, 1, 0, 0), (0, 1, 0, 0), None]


def test_confidence_is_the_chance_that_the_sign_is_right():
    """With one free dimension the direction is the gradient's sign, so the normal law applies."""
    space = plain_space(embed_dim=32, num_heads=[2, 3, 4], depth=6, mlp_ratio=2)
    confidences, expected = [], []
    for seed in range(12):
        scorer = Thresholds(lambda subnet: 0.5 + 0.005 * subnet.num_heads[0], 800, seed)
        first = run(space, LOOSE, scorer, samples=40, iterations=1, seed=seed).iterations[0]
        confidences.append(first.confidence)
        expected.append(
            norm.cdf(abs(first.gradient["num_heads"]) / first.standard_error["num_heads"])
        )
    assert min(confidences) < 0.7 and max(confidences) > 0.85
    assert confidences == pytest.approx(expected, abs=0.06)


def test_surveys_share_one_slice_and_change_nothing_else():
    def rerun(**options):
        scorer = SharedWeights(3000, seed=0)
        return run(plain_space(), LOOSE, scorer, iterations=2, **options), scorer

    result, scorer = rerun(survey=300)
    (subnets, indices), (_, later) = [call for call in scorer.calls if len(call[0]) == 300]
    assert (
        np.array_equal(indices, later) and len(indices) == result.iterations[0].survey.images == 300
    )
    assert result.iterations[0].survey.scores == tuple(
        scorer.marks(s)[indices].mean() for s in subnets
    )
    assert rerun(survey=300)[0] == result != rerun(survey=300, seed=1)[0]
    without = rerun(survey=0)[0].iterations
    assert [it.gradient for it in without] == [it.gradient for it in result.iterations]
    assert without[0].survey is None
    assert result.subnet_images == scorer.work


def test_the_result_can_be_stored():
    result = run(only_depth([3, 4, 5]), LOOSE, linear(depth=-1), survey=5)
    assert pickle.loads(pickle.dumps(result)) == result
    stored = result.to_dict()
    assert json.loads(json.dumps(stored, allow_nan=False)) == stored
    first, _, last = stored["iterations"]
    assert first["space"]["depth"] == [3, 4, 5] and stored["space"]["depth"] == [1, 2, 3]
    assert (first["gradient"]["depth"], first["direction"]["depth"]) == (-1, -1)
    assert (last["direction"], last["stop_reason"]) == (None, "no_ascent")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": Budget(params=1000)}, "not legal"),
        ({"budget": 30e6}, "expected a Budget"),
        ({"space": None}, "expected a SearchSpace"),
        ({"method": "s5"}, "not 's5'"),
        ({"samples": 1}, "samples .* not 1"),
        ({"iterations": -1}, "iterations .* not -1"),
        ({"survey": 0.5}, "survey .* not 0.5"),
        ({"seed": None}, "seed .* not None"),
        ({"estimator": "paper", "space": plain_space(depth=[2, 3])}, r"depth=\[2, 3\] has no pair"),
    ],
)
def test_wrong_arguments_are_refused_before_any_training(options, message):
    with pytest.raises(S4Error, match=message):
        explore(**{"space": plain_space(), "budget": LOOSE, "fit": pytest.fail, **options})
