import json
import pickle
from collections import Counter

import pytest

from s4ext.errors import BudgetError, S4Error
from s4ext.search import Evolution, evolve
from s4ext.space import Budget, Subnet
from tests.search.scorers import Recorder, linear
from tests.space.layouts import distribution, fits, plain_space, size, staged_space

LOOSE = Budget(params="1G")


def closeness_to(target):
    def score(subnet):
        shape = abs(subnet.embed_dim - target.embed_dim) + 4 * abs(subnet.depth - target.depth)
        blocks = sum(
            mine != theirs
            for name in ("num_heads", "mlp_ratio")
            for mine, theirs in zip(
                getattr(subnet, name) or (), getattr(target, name) or (), strict=False
            )
        )
        return -shape - blocks

    return lambda subnets: [score(subnet) for subnet in subnets]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("space", "target"),
    [
        (plain_space(), Subnet(48, 5, [2, 4, 3, 2, 4], [3, 2, 2.5, 3, 2])),
        (staged_space(depth=[6, 7, 8]), Subnet(12, 8, mlp_ratio=[2, 4, 3, 3, 2, 4, 4, 2, 3, 2])),
    ],
)
def test_finds_a_known_optimum_that_random_search_misses(space, target, seed):
    budget = Budget(params=size(space.family, target) * 1.05)
    result = evolve(space, budget, closeness_to(target), seed=seed)
    assert (result.best, result.score) == (target, 0)
    random = evolve(space, budget, closeness_to(target), seed=seed, method="random")
    assert random.score < 0 and len(random.history) == len(result.history)


def test_each_generation_is_one_call_on_new_subnets_that_fit():
    space = plain_space()
    params, macs = (size(space.family, space.center, what) for what in ("params", "macs"))
    budget = Budget(params=params, macs=macs * 0.95, min_params=params * 0.8)
    score, reported = Recorder(linear(embed_dim=1, depth=9, num_heads=5)), []
    result = evolve(space, budget, score, on_generation=reported.append)
    assert [len(call) for call in score.calls] == [50] * 20
    subnets = [subnet for call in score.calls for subnet in call]
    assert len(set(subnets)) == 1000
    assert all(subnet in space and fits(space.family, subnet, budget) for subnet in subnets)
    assert [(c.subnet, c.score, c.params) for c in result.history] == [
        (s, score.score([s])[0], size(space.family, s)) for s in subnets
    ]
    assert reported == list(result.generations)
    for generation in reported:
        so_far = result.history[: 50 * (generation.index + 1)]
        assert generation.best.score == max(candidate.score for candidate in so_far)


def test_a_small_space_is_scored_in_full():
    space = plain_space(per_block=False)
    budget = Budget(params=size(space.family, space.center))
    legal = [subnet for subnet in distribution(space) if fits(space.family, subnet, budget)]
    score = linear(embed_dim=0.1, depth=1.01, num_heads=0.7, mlp_ratio=0.33)
    result = evolve(space, budget, score, population=10)
    assert result.exhaustive and Counter(c.subnet for c in result.history) == Counter(legal)
    assert result.score == max(score(legal))


def test_generations_stay_full_when_the_untried_subnets_are_hard_to_draw():
    """Nearly all draws give the few shallow subnets: a deep one fits once in millions."""
    space = plain_space(embed_dim=32, depth=[1, 12], num_heads=[2, 3], mlp_ratio=[2, 2.5, 3])
    budget = Budget(params=size(space.family, Subnet(32, 12, [3, 3] + [2] * 10, 2)))
    result = evolve(space, budget, linear(depth=-1), generations=4, population=10)
    assert not result.exhaustive and len({c.subnet for c in result.history}) == 40


def test_a_tie_goes_to_the_smaller_subnet():
    space = plain_space(per_block=False)
    assert evolve(space, LOOSE, lambda subnets: [1] * len(subnets)).best == space.smallest


def test_the_pareto_front_is_what_nothing_dominates():
    result = evolve(plain_space(), LOOSE, linear(embed_dim=0.1, num_heads=1), generations=4)
    points = {(c.params, c.score) for c in result.history}
    expected = [
        p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)
    ]
    assert [(c.params, c.score) for c in result.pareto] == sorted(expected)
    assert result.pareto[-1] == result.winner


@pytest.mark.parametrize("per_block", [True, False])
def test_accept_is_asked_once_and_obeyed(per_block):
    asked = Counter()

    def accept(subnet):
        asked[subnet] += 1
        return subnet.depth < 5

    result = evolve(plain_space(per_block=per_block), LOOSE, linear(depth=1), accept=accept)
    assert result.best.depth == max(c.subnet.depth for c in result.history) == 4
    assert set(asked.values()) == {1}


@pytest.mark.parametrize("per_block", [True, False])
def test_limits_that_nothing_meets_end_the_search(per_block):
    space = plain_space(per_block=per_block)
    with pytest.raises(BudgetError, match="accept refused all"):
        evolve(space, LOOSE, pytest.fail, accept=lambda subnet: False)
    with pytest.raises(BudgetError, match=f"smallest has {size(space.family, space.smallest):,}"):
        evolve(space, Budget(params=100), pytest.fail)


def test_a_seed_repeats_and_the_result_can_be_stored():
    def search(seed):
        return evolve(plain_space(), LOOSE, linear(num_heads=1), 3, population=1, seed=seed)

    result = search(0)
    assert result == search(0) == pickle.loads(pickle.dumps(result)) != search(1)
    stored = result.to_dict()
    assert json.loads(json.dumps(stored, allow_nan=False)) == stored
    assert Subnet.from_dict(stored["best"]["subnet"]) == result.best


def test_ask_and_tell_in_any_order_and_across_a_pickle_equals_evolve():
    score, search = linear(num_heads=1, depth=0.3), Evolution(plain_space(), LOOSE, 3, 5, seed=4)
    reported = []
    while waiting := search.ask():
        assert search.ask() == waiting
        reported.append(search.tell(waiting[-1], score([waiting[-1]])[0]))
        search = pickle.loads(pickle.dumps(search))
    assert search.result == evolve(plain_space(), LOOSE, score, 3, 5, seed=4)
    assert reported == [x for each in search.result.generations for x in (*[None] * 4, each)]


def test_failed_subnets_are_dropped_even_if_a_whole_generation_fails():
    search = Evolution(plain_space(), LOOSE, 2, 3)
    assert search.tell(search.ask(), [None] * 3) is None
    with pytest.raises(S4Error, match="no result until"):
        _ = search.result
    subnets = search.ask()
    generation = search.tell(subnets, [-1, None, -2], subnet_images=7)
    assert (search.result.best, list(generation.dropped)) == (subnets[0], [subnets[1]])
    assert search.result.subnet_images == 7 and not search.ask()


def test_a_wrong_tell_is_named_and_records_nothing():
    search = Evolution(plain_space(), LOOSE, 1, 3)
    a, b, c = search.ask()
    search.tell(a, 1)
    for subnets, scores, message in [
        ([b, c], [1], "1 scores for 2 subnets"),
        ([b, c], [1, float("nan")], "is nan"),
        ([b, c], [1, "good"], "must return numbers"),
        ([b, a], [1, 1], "told its score already"),
        ([b, b], [1, 1], "told its score already"),
        ([b, plain_space().largest], [1, 1], "not among the subnets"),
        ([b, "c"], [1, 1], "not among the subnets"),
    ]:
        with pytest.raises(S4Error, match=message):
            search.tell(subnets, scores)
        assert list(search.ask()) == [b, c]


@pytest.mark.parametrize("method", ["evolution", "random", "trades"])
def test_start_subnets_are_scored_first_and_once(method):
    space = plain_space()
    start, score = [space.center, space.smallest], closeness_to(space.center)
    result = evolve(space, LOOSE, score, 2, 6, method=method, start=[*start, space.center])
    subnets = [candidate.subnet for candidate in result.history]
    assert subnets[:2] == start and len(set(subnets)) == 12 and result.best == space.center


def test_start_subnets_come_first_also_where_all_are_scored():
    space = plain_space(per_block=False)
    start = [space.largest, space.center]
    result = evolve(space, LOOSE, closeness_to(space.smallest), space.num_subnets, 3, start=start)
    subnets = [candidate.subnet for candidate in result.history]
    assert result.exhaustive and subnets[:2] == start
    assert Counter(subnets) == Counter(space.all_subnets())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generations": 0}, "generations .* not 0"),
        ({"population": 2.5}, "population .* not 2.5"),
        ({"parents": 0}, "parents .* not 0"),
        ({"method": "grid"}, "not 'grid'"),
        ({"start": Subnet(33, 3, 2, 2)}, "start must be a subnet of the space"),
        ({"start": plain_space().largest, "budget": Budget(20_000)}, "start subnet does not fit"),
        ({"racing": "no"}, "not 'no'"),
        ({"accept": 5}, "accept must be a function"),
        ({"score": lambda subnets: [float("inf")] * len(subnets)}, "is inf"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(S4Error, match=message):
        evolve(**{"space": plain_space(), "budget": LOOSE, "score": pytest.fail, **options})
