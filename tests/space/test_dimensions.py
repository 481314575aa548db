"""Declared dimensions, choices for each block and named costs, against brute force."""

import json
import math
import pickle
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import pytest
from scipy import stats

from s4ext import Budget, BudgetError, Dimension, S4Error, SearchSpace, Subnet
from s4ext.space import Decision, Layout, count, steps_of
from s4ext.space.steps import resolved
from tests.space.layouts import Step, plain_space


@dataclass(frozen=True)
class Convs(Layout):
    """No standard dimension. Two stages: one of `repeats` blocks, and one of a single block."""

    dimensions = (
        Dimension("kernel", "stage", most=9),
        Dimension("width", "network"),
        Dimension("filters", least=0),
        Dimension("repeats", "network"),
    )
    costs = ("params", "macs", "latency")

    def layout(self, *, repeats, width):
        steps = [Step("stem", 3 * width, 7)]
        for stage, blocks in enumerate([range(1, 1 + repeats), [0]]):
            for block in blocks:
                steps.append(Decision("kernel", stage, partial(mixing, width, stage)))
                steps.append(Decision("filters", block, partial(filtering, width, stage)))
        return steps

    def cost(self, step, name):
        return latency(step) if name == "latency" else super().cost(step, name)


def mixing(width, stage, kernel):
    return Step("mix", width * kernel**2, 4 - 3 * stage)


def filtering(width, stage, filters):
    return Step("filter", filters and (2 * filters + 1) * width, 2 + 7 * stage)


def latency(step):
    """It does not even grow with the size."""
    return step.weights * 37 % 23


def costs_of(subnet):
    stages = [0] * subnet.repeats + [1]
    steps = [Step("stem", 3 * subnet.width, 7)]
    steps += [mixing(subnet.width, stage, subnet.kernel[stage]) for stage in stages]
    steps += [filtering(subnet.width, *each) for each in zip(stages, subnet.filters, strict=True)]
    sums = (sum(map(f, steps)) for f in (lambda s: s.params, lambda s: s.macs, latency))
    return dict(zip(Convs.costs, sums, strict=True))


def meets(subnet, limits):
    costs = costs_of(subnet)
    return all(
        costs[key[4:]] >= limit if key.startswith("min_") else costs[key] <= limit
        for key, limit in limits.items()
    )


def distribution(space):
    """{subnet: its probability when each decision is uniform}"""
    choices, result = space.choices, {}

    def rows(name, length):
        own = choices[name]
        if isinstance(own[0], tuple):
            return list(product(*own[: length - 1], own[-1]))
        return (
            list(product(own, repeat=length)) if space.per_block else [(v,) * length for v in own]
        )

    for width, repeats in product(choices["width"], choices["repeats"]):
        both = list(product(rows("kernel", 2), rows("filters", repeats + 1)))
        for kernel, filters in both:
            subnet = Subnet(width=width, repeats=repeats, kernel=kernel, filters=filters)
            result[subnet] = 1 / (len(both) * len(choices["width"]) * len(choices["repeats"]))
    return result


def random_case(seed):
    """A space, and limits at or next to the costs of its subnets, where an off-by-one shows."""
    rng = random.Random(seed)

    def some(values, most):
        return rng.sample(values, rng.randint(1, most))

    def choices(values, most, lists):
        if per_block and rng.random() < 0.7:
            return [some(values, most) for _ in range(lists)]
        return some(values, most)

    per_block, repeats = rng.random() < 0.85, some([1, 2], 2)
    space = SearchSpace(
        Convs(),
        width=some([2, 4, 5], 2),
        repeats=repeats,
        kernel=choices([1, 3, 5], 2, 2),
        filters=choices(range(7), 3, max(repeats) + 1),
        per_block=per_block,
    )
    subnets, limits = list(distribution(space)), {}
    for name in Convs.costs:
        low, high = sorted(costs_of(rng.choice(subnets))[name] + rng.randint(-1, 1) for _ in "ab")
        limits |= {name: max(high, 1)} if rng.random() < 0.6 else {}
        limits |= {f"min_{name}": max(low, 1)} if rng.random() < 0.25 else {}
    return space, limits, rng


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_lists_counts_and_shares_match_brute_force(first):
    for seed in range(first, first + 50):
        space, limits, _ = random_case(seed)
        chances, budget = distribution(space), Budget(**limits)
        everything = space.all_subnets()
        assert Counter(everything) == Counter(chances.keys()) and space.num_subnets == len(chances)
        for name in Convs.costs:
            expected = [costs_of(subnet)[name] for subnet in everything]
            assert count(space.family, everything, name).tolist() == expected
        fitting = {subnet: p for subnet, p in chances.items() if meets(subnet, limits)}
        assert Counter(space.all_subnets(budget)) == Counter(fitting.keys())
        assert set(everything[budget.allows(space.family, everything)]) == fitting.keys()
        assert space.share_within(budget) == pytest.approx(sum(fitting.values()), rel=1e-12, abs=0)


def test_draws_follow_the_exact_conditional_distribution():
    values = []
    for seed in range(40):
        space, limits, _ = random_case(seed)
        fitting = {s: p for s, p in distribution(space).items() if meets(s, limits)}
        if len(fitting) > 1:
            draws = space.sample(8000, seed, Budget(**limits))
            _, firsts, counts = np.unique(draws._genes, True, return_counts=True, axis=0)
            due = np.array([fitting[subnet] for subnet in draws[firsts]])
            assert len(due) == len(fitting)
            values.append(stats.chisquare(counts, due / due.sum() * len(draws)).pvalue)
    assert len(values) > 20 and min(values) > 1e-4


@pytest.mark.parametrize("kind", ["random", "ties", "forbidden", "wide", "linear"])
def test_cheapest_matches_brute_force(kind):
    for seed in range(80):
        space, limits, rng = random_case(seed)
        draw = {
            "random": lambda value, rng=rng: rng.gauss(0, 1),
            "ties": lambda value, rng=rng: rng.randrange(2),
            "forbidden": lambda value, rng=rng: rng.random() if rng.random() < 0.85 else math.inf,
            "wide": lambda value, rng=rng: 10 ** rng.uniform(-8, 4),
            "linear": lambda value: -value,
        }[kind]
        table = {key: draw(key[2]) for key in product(space.dimensions, [None, 0, 1, 2], range(7))}

        def total(subnet, table=table):
            return math.fsum(
                table[name, block, value]
                for name, own in subnet.to_dict().items()
                for block, value in (enumerate(own) if isinstance(own, list) else [(None, own)])
            )

        totals = sorted(total(subnet) for subnet in distribution(space) if meets(subnet, limits))
        wanted = rng.choice([1, 1, 3, 20])
        expected = [each for each in totals if each < math.inf][:wanted]
        solve = partial(space.cheapest, lambda *key, t=table: t[key], Budget(**limits), wanted)
        if not expected:
            with pytest.raises(BudgetError, match="no subnet"):
                solve()
            continue
        found = list(solve())
        assert len(set(found)) == len(found) and all(meets(subnet, limits) for subnet in found)
        assert list(map(total, found)) == pytest.approx(expected, rel=1e-13, abs=1e-14)


@pytest.mark.parametrize("refuses", [False, True])
def test_the_best_move_is_the_best_of_the_neighbours(refuses):
    def accept(space):
        return not refuses or sum(own[0] for own in space.axes.values()) % 3

    moved = 0
    for seed in range(40):
        space, limits, rng = random_case(seed)
        budget = Budget(**limits, rule=rng.choice(["smallest", "center", "largest"]))
        legal = [move for move, other in space.neighbors(budget).items() if accept(other)]
        for _ in range(3):
            gains = [rng.choice([0, 1, 1, 1]) * rng.gauss(0.5, 1) ** 3 for _ in space.axes]
            cosines = {move: np.dot(move, gains) / np.linalg.norm(move) for move in legal}
            best = max(cosines.values(), default=0)
            found = space.best_move(dict(zip(space.axes, gains, strict=True)), budget, accept)
            if best > 1e-9:
                moved += 1
                assert cosines[found] == pytest.approx(best, rel=1e-8)
            else:
                assert found is None
    assert moved > 40


def convs(**changes):
    choices = {"kernel": [3, 5], "width": [2, 4], "filters": [[0, 2], [1, 2, 3], 4], "repeats": 2}
    return SearchSpace(Convs(), **choices | changes)


def test_a_stage_has_one_value_for_all_its_blocks():
    subnet = Subnet(width=2, repeats=2, kernel=[3, 5], filters=1)
    assert steps_of(Convs(), subnet)[1::2] == (mixing(2, 0, 3), mixing(2, 0, 3), mixing(2, 1, 5))
    _, values = resolved(Convs(), subnet)
    assert list(values.values()) == [(3, 5), 2, (1, 1, 1), 2]
    assert Subnet(**values) == subnet == Subnet.from_dict(subnet.to_dict())
    assert subnet.depth is None and not hasattr(subnet, "kernels")


def test_blocks_with_their_own_choices_move_separately():
    space = convs(steps={"filters": 3, "filters.1": 2}, limits={"filters": 5})
    assert space.steps == {
        **{"kernel": 2, "width": 2},
        **{"filters.0": 3, "filters.1": 2, "filters.2": 0, "repeats": 0},
    }
    assert space.values["filters"] == (0, 1, 2, 3, 4)
    ends = [each.filters for each in (space.smallest, space.center, space.largest)]
    assert ends == [(0, 1, 4), (0, 2, 4), (2, 3, 4)]
    moved = space.shifted({"filters.0": 1})
    assert moved.choices["filters"] == ((3, 5), (1, 2, 3), (4,))
    assert moved.shifted({"filters.0": -1}) == space
    assert space.center in space and space.center not in moved
    assert moved.best_move({"filters.0": 9, "filters.1": 1}) == (0, 0, 0, 1, 0, 0)
    stored = SearchSpace.from_dict(Convs(), json.loads(json.dumps(space.to_dict())))
    assert space == stored == pickle.loads(pickle.dumps(space)) == eval(repr(space))


def test_with_choice_sets_every_block_of_the_axis_and_no_other():
    space = convs(repeats=[1, 2])
    start = space.smallest
    assert space.with_choice(start, "kernel", 5).to_dict() == start.to_dict() | {"kernel": [5, 5]}
    assert space.with_choice(start, "filters.0", 2).filters == (2, 4)
    assert space.with_choice(start, "filters.1", 3) == start
    assert space.with_choice(start, "repeats", 2).filters == (0, 2, 4)


def test_a_budget_takes_any_cost():
    budget = Budget("1k", latency=90, min_latency=10, min_macs="2k", energy=None)
    assert budget.limits == {"params": (0, 1000), "latency": (10, 90), "macs": (2000, 2**61)}
    assert budget == Budget(**budget.to_dict()) == eval(repr(budget)) != Budget("1k")
    with pytest.raises(BudgetError, match=r"smallest has [\d,]+ parameters and \d+ latency"):
        convs().sample(1, budget=Budget(latency=1))


def test_a_refusal_shifts_all_blocks_that_can_go():
    space = convs(width=2, kernel=3, filters=[[0, 2], [3, 4, 5], [2, 3]])
    fitting = Subnet(width=2, repeats=2, kernel=[3, 3], filters=[0, 3, 1])
    with pytest.raises(BudgetError, match=r"has filters=\[\[0, 2\], \[2, 3, 4\], \[1, 2\]\]"):
        space.check_legal(Budget(params=costs_of(fitting)["params"]))


def variant(**members):
    return dataclass(frozen=True)(type("Variant", (Convs,), members))()


def variant_space(**members):
    return SearchSpace(variant(**members), kernel=3, width=2, filters=1, repeats=[1, 2])


def backwards(self, width, repeats):
    return Convs.layout(self, width=width, repeats=3 - repeats)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Dimension("steps"), "cannot be called 'steps'"),
        (lambda: Dimension("a.b"), "cannot be called 'a.b'"),
        (lambda: Dimension("a", "layer"), "not 'layer'"),
        (lambda: Dimension("a", least=5, most=4), "least <= most"),
        (lambda: variant_space(dimensions=("kernel",)), "declare 'kernel' as a Dimension"),
        (lambda: variant_space(dimensions=("depth", "depth")), "depth twice"),
        (lambda: variant_space(layout=lambda self, **_: []), "must decide kernel"),
        (lambda: variant_space(layout=lambda self, **_: [Decision("width", 0, id)]), "'width'"),
        (lambda: variant_space(layout=backwards).sample(1), "largest layout does not"),
        (lambda: variant_space(cost=lambda *_: 0.5).sample(1), "whole number .* not 0.5"),
        (lambda: convs(kernel=[0, 3]), "kernel must be above 0 and at most 9, not 0"),
        (lambda: convs(filters=-1), "filters must be at least 0"),
        (lambda: convs(filters=[[1], [2]]), "2 lists .* 3 blocks"),
        (lambda: convs(kernel=[[1], [3], [5]]), "3 lists .* 2 stages"),
        (lambda: convs(width=[[2], [4]]), "whole network"),
        (lambda: convs(per_block=False), "per_block must be True"),
        (lambda: convs().shifted({"filters": 1}), "did you mean filters.2"),
        (lambda: convs().shifted({"filters.0": -1}), "at least 0"),
        (lambda: convs().with_choice(convs().center, "filters.0", 1), r"choices \[0, 2\]"),
        (lambda: convs().share_within(Budget(latence=5)), "did you mean latency"),
        (lambda: convs().is_legal(Budget(latence=5)), "did you mean latency"),
        (lambda: convs().best_move({"width": math.nan}), "finite"),
        (lambda: convs().cheapest(lambda *_: math.nan), "must be a number"),
        (lambda: convs().cheapest({}), "must be a function"),
        (lambda: plain_space(depth=9, num_heads=[[1, 2]] * 9).neighbors(), "use best_move"),
        (lambda: steps_of(Convs(), Subnet(width=2, repeats=2, kernel=[3] * 3, filters=1)), "2 st"),
        (lambda: steps_of(Convs(), Subnet(width=[2], repeats=2, kernel=3, filters=1)), "network"),
        (lambda: steps_of(Convs(), Subnet(width=2, repeats=2, kernel=0, filters=1)), "above 0"),
        (lambda: Budget(latency=5, min_latency=6), "min_latency=6 is above latency=5"),
        (lambda: Budget(1, 1, a=1, b=1, c=1), "at most 4 costs"),
    ],
)
def test_wrong_input_is_named(make, message):
    with pytest.raises(S4Error, match=message):
        make()
